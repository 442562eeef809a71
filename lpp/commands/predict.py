"""`lpp predict`: estimate the length of each prompt's answer."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from lpp.commands.file_job import FileJob, Result, Rows, extended
from lpp.commands.output import checksum
from lpp.engine import Engine
from lpp.errors import one_line
from lpp.perception import Predictor, load_predictor
from lpp.perception.saved import read_manifest
from lpp.scheduling import Forecast
from lpp.settings import digest

_CHUNK = 256  # rows predicted at a time


def run(args: Namespace) -> int:
    manifest = read_manifest(args.predictor)
    job = FileJob(args)
    # The output may lie in the predictor's folder, and is no part of it.
    files = (path for path in args.predictor.rglob("*") if path.suffix in (".json", ".safetensors"))
    settings = {"command": "predict", "predictor": digest(sorted(map(checksum, files)))}
    engine = Engine(replace(manifest.model, trust_remote_code=args.trust_remote_code))
    return job.run(
        settings,
        lambda rows: _predict(load_predictor(args.predictor, engine), rows),
        {"unusable": f"with no usable prediction (given as the limit, {manifest.limit})"},
    )


def _predict(predictor: Predictor, rows: Rows) -> Iterator[Result]:
    predictor.warm_up()  # so that a model that cannot load is not taken for a fault of each row
    while chunk := list(islice(rows, _CHUNK)):
        made = iter(predictor.predict_each([row.prompt for _, row in chunk if not row.error]))
        for index, row in chunk:
            forecast, error = None if row.error else next(made), row.error
            added: dict[str, Any] = {"predicted_length": None}
            if isinstance(forecast, Forecast):
                added["predicted_length"] = int(forecast.length)
                added |= {} if forecast.usable else {"prediction_usable": False}
            elif forecast:
                error = one_line(forecast)
            tags = ["unusable"] if "prediction_usable" in added else []
            yield Result(index, row, extended(row, added, error), error, tags)
