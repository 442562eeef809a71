"""The paper's Tables 1 and 2: can an untuned model tell how long its answer will be?"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Literal

from lpp.data.datasets import Data
from lpp.data.records import Prompt
from lpp.engine import Engine, ModelSpec
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.model.hub import revision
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

    def plan(self, plan: Plan) -> None:
        plan.read_prompts()
        plan.read("engine.kv_tokens", "engine.max_rows", "engine.max_step_tokens")
        for model in self._models(plan.run):
            plan.load(model)
        count = len(self._prompts(self._data(plan.run)))
        plan.other.append(f"ask {', '.join(self.models)} for the lengths of {count} answers")

    def _models(self, run: Run) -> list[ModelSpec]:
        own = run.config.model
        return [own if n == own.name else ModelSpec(name=n) for n in dict.fromkeys(self.models)]

    def _data(self, run: Run) -> Data:
        spec = run.config.data
        return Data(replace(spec, name="seed_tasks")) if spec.is_paper else run.data

    def _prompts(self, data: Data) -> list[Prompt]:
        return [query.prompt for query in data.eval[: self.limit]]

    def tables(self, run: Run) -> list[Table]:
        prompts = self._prompts(data := self._data(run))
        rows: list[Row] = []
        for model in self._models(run):
            engine = run.engine if model is run.config.model else Engine(model, run.config.engine)
            measure = partial(_study, run, engine, prompts)
            measured = run.measured(("advance", model, revision(model), prompts), measure)
            setting = {"model": model.name, "data": f"{len(prompts)} prompts of {data.spec.title}"}
            rows += [row | run.setting("live") | setting for row in measured]
        note = "A prompt is scored where there is both a usable number and an answer."
        first = [row for row in rows if (row["method"], row["unit"]) == ("pia", "words")]
        return [
            Table("pia_by_model", TITLES["table1"], ADVANCE, first, note),
            Table("pia_against_po", TITLES["table2"], ADVANCE, rows, note),
        ]


def _study(run: Run, engine: Engine, prompts: Sequence[Prompt]) -> list[Row]:
    if engine is run.engine:
        return _asked(engine, prompts, run.max_tokens)
    run.engine.unload()  # a GPU has room for one KV cache
    rows = _asked(engine, prompts, run.max_tokens)
    engine.unload()
    return rows


def _asked(engine: Engine, prompts: Sequence[Prompt], limit: int) -> list[Row]:
    tokenizer, model = engine.tokenizer, engine.model.name.rpartition("/")[2]
    plain, _ = ask(
        engine.core(), [encode(p, tokenizer) for p in prompts], SamplingParams(max_tokens=limit)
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
        estimates, answers = zip(
            *map(pia.parse, pia.replies(engine.core(), prompts, limit)), strict=True
        )
        with_pia, without = list(map(size, answers)), list(map(size, plain))
        both = [(a, b) for a, b in zip(with_pia, without, strict=True) if a and b]
        rows.append(
            _row("pia", unit, model, estimates, with_pia, limit)
            | {"length_ratio": sum(a for a, _ in both) / sum(b for _, b in both) if both else None}
        )
        rows.append(_row("po", unit, model, po.estimates(prompts), without, limit))
    return [row | engine.facts() for row in rows]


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
