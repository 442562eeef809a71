"""The paper's Tables 1 and 2: can an untuned model tell how long its answer will be?"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Literal

from lpp.data.records import Prompt
from lpp.engine import Engine, ModelSpec
from lpp.engine.hub import revision
from lpp.experiments.run import Run
from lpp.perception.metrics import accuracy
from lpp.perception.pia import PerceptionInAdvance
from lpp.perception.po import PerceptionOnly
from lpp.perception.prompting import ask, encode
from lpp.reporting.layouts import ADVANCE, TITLES
from lpp.reporting.tables import Row, Table
from lpp.scheduling import Forecast, SamplingParams
from lpp.settings import Count, settings

UNITS: tuple[Literal["words", "tokens"], ...] = ("words", "tokens")


@settings
class AdvanceStudy:
    """Each model is scored against its own greedy answers."""

    models: list[str]
    limit: Count | None = 175  # prompts; the paper's seed tasks are this many

    def tables(self, run: Run) -> list[Table]:
        config = run.config
        data = replace(config.data, name="seed_tasks") if config.data.is_paper else config.data
        prompts = [query.prompt for query in run.eval_queries(data=data)[: self.limit]]
        rows: list[Row] = []
        for name in dict.fromkeys(self.models):
            model = config.model if name == config.model.name else ModelSpec(name=name)
            engine = run.engine if model is config.model else Engine(model, config.engine)
            measure = partial(_study, engine, prompts, config.max_tokens)
            measured = run.measured(("advance", model, revision(model), prompts), measure)
            setting = {"model": name, "data": f"{len(prompts)} prompts of {data.title}"}
            rows += [row | run.setting("live") | setting for row in measured]
            engine.unload()
        note = "A prompt is scored where there is both a usable number and an answer."
        first = [row for row in rows if (row["method"], row["unit"]) == ("pia", "words")]
        return [
            Table("pia_by_model", TITLES["table1"], ADVANCE, first, note),
            Table("pia_against_po", TITLES["table2"], ADVANCE, rows, note),
        ]


def _study(engine: Engine, prompts: Sequence[Prompt], limit: int) -> list[Row]:
    tokenizer, model = engine.tokenizer, engine.model.name.rpartition("/")[2]
    plain, _ = ask(
        engine, [encode(p, tokenizer) for p in prompts], SamplingParams(max_tokens=limit)
    )
    sizes: dict[str, Callable[[str], int]] = {
        "words": lambda text: len(text.split()),
        "tokens": lambda text: len(tokenizer.encode_text(text)),
    }
    rows = []
    for unit in UNITS:
        pia, po, size = PerceptionInAdvance(unit=unit), PerceptionOnly(unit=unit), sizes[unit]
        pia.bind(engine, limit)
        po.bind(engine, limit)
        estimates, answers = zip(*map(pia.parse, pia.replies(prompts, limit)), strict=True)
        with_pia, without = list(map(size, answers)), list(map(size, plain))
        both = [(a, b) for a, b in zip(with_pia, without, strict=True) if a and b]
        rows.append(
            _row("pia", unit, model, estimates, with_pia, limit)
            | {"length_ratio": sum(a for a, _ in both) / sum(b for _, b in both) if both else None}
        )
        rows.append(_row("po", unit, model, po.estimates(prompts), without, limit))
    return rows


def _row(
    method: str,
    unit: str,
    model: str,
    estimates: Sequence[float | None],
    lengths: Sequence[int],
    limit: int,
) -> Row:
    forecasts = [Forecast.point(estimate, limit) for estimate in estimates]
    pairs = [(f.length, n) for f, n in zip(forecasts, lengths, strict=True) if f.usable and n]
    return {
        "name": f"{method}, {unit}, {model}",
        "method": method,
        "unit": unit,
        **(accuracy(*zip(*pairs, strict=True)) if pairs else {"n": 0}),
        "unusable": fmean(not forecast.usable for forecast in forecasts),
        "no_answer": fmean(not length for length in lengths),
    }
