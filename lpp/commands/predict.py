"""`lpp predict`: estimate the length of each prompt's answer."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from lpp.commands.file_job import FileJob, Result, Rows, checksum, extended
from lpp.engine import Engine
from lpp.perception import Predictor, load_predictor
from lpp.perception.saved import read_manifest
from lpp.settings import digest

_CHUNK = 256  # rows predicted at a time


def run(args: Namespace) -> int:
    manifest = read_manifest(args.predictor)
    job = FileJob(args.input, args.output, args.column)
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
    while chunk := list(islice(rows, _CHUNK)):
        prompts = [row.prompt for _, row in chunk if not row.error]
        forecasts = iter(predictor.predict(prompts) if prompts else [])
        for index, row in chunk:
            forecast = None if row.error else next(forecasts)
            added = {"predicted_length": forecast and int(forecast.length)}
            tags = []
            if forecast and not forecast.usable:
                added["prediction_usable"], tags = False, ["unusable"]
            yield Result(index, row, extended(row, added, row.error), row.error, tags)
