"""`eval_perception.py`: score predictors against the longest of four real responses."""

import time
from dataclasses import field
from functools import partial
from statistics import fmean, median

from lpp.data.records import Query
from lpp.experiments.config import AnyPredictor
from lpp.experiments.experiment import Timed
from lpp.experiments.perception.advance import AdvanceStudy
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.scheduling.bench import Bench, Case, sweep_backend
from lpp.experiments.scheduling.cases import Cases
from lpp.perception import Predictor
from lpp.perception.metrics import accuracy, coverage
from lpp.perception.oracle import Oracle
from lpp.reporting import published
from lpp.reporting.layouts import PERCEPTION, TITLES
from lpp.reporting.results import Chart
from lpp.reporting.tables import Row, Table, caption
from lpp.settings import settings

AUTHORS_ROWS = 1008  # the validation rows that the paper's script scores
_POINTS = 2000  # in a scatter plot
LEVELS = [round(0.05 * i, 2) for i in range(1, 20)]

_NOT_LIKE = (
    "Published figures read prompts with Vicuna-7B itself. lora_paper answers with a length "
    "rounded up to its cell, as in the paper, where the others answer with a median."
)


@settings
class Perception(Timed):
    predictors: dict[str, AnyPredictor] = field(default_factory=dict)  # or just `predictor=`
    advance: AdvanceStudy | None = None  # the paper's Tables 1 and 2
    schedule: bool = False  # the paper's Table 4

    def plan(self, plan: Plan) -> None:
        if self.advance:
            self.advance.plan(plan)
        plan_scores(plan, self._scored(plan.run))
        if self.predictors:
            plan.reads["predictor"] = False  # even where one of them is the same
        if self.schedule:
            bench, cases = self._scheduled(plan.run)
            bench.plan(plan, cases)

    def run(self, run: Run) -> None:
        if self.advance:
            run.report(*self.advance.tables(run))
        rows, charts = scores(run, self._scored(run), self.repeats)
        if is_paper := run.config.data.is_paper:
            cells = published.PERCEPTION
            rows = published.beside(rows, cells | {"lora": cells["lora_paper"]})
        note = _NOT_LIKE if is_paper else ""
        run.report(Table("perception", TITLES["table3"], PERCEPTION, rows, note), *charts)
        if self.schedule:
            bench, cases = self._scheduled(run)
            run.report(bench.table("predictors", TITLES["table4"], cases))

    def _scored(self, run: Run) -> dict[str, Predictor]:
        return self.predictors or {run.config.predictor.name: run.config.predictor}

    def _scheduled(self, run: Run) -> tuple[Bench, list[Case]]:
        cases = Cases(run.config)
        real = {name: p for name, p in self._scored(run).items() if name != "oracle"}
        bench = Bench(run, sweep_backend(run.config), cases.vanilla.policy, self.repeats)
        return bench, [cases.vanilla, *cases.by_predictor(real), *cases.oracles()]


def plan_scores(plan: Plan, predictors: dict[str, Predictor]) -> None:
    plan.label(plan.run.data.eval)
    for predictor in predictors.values():
        plan.predict(predictor)
    plan.other.append(f"score {', '.join(predictors)} on {len(plan.run.data.eval):,} prompts")


def scores(
    run: Run, predictors: dict[str, Predictor], repeats: int
) -> tuple[list[Row], list[Chart]]:
    queries, scored, own = run.sampler.label(run.data.eval), {}, {}
    for name, predictor in predictors.items():
        own[name] = _reading(run, predictor)
        inputs = (predictor, run.predictors.version(predictor), own[name], queries, repeats)
        measure = partial(_score, run, predictor, queries, repeats)
        scored[name] = run.measured(inputs, measure, real=predictor.reads_with_model)

    config, longest = run.config, [max(query.lengths) for query in queries]
    data = f"{config.data.title}, with the lengths of {run.lengths_model}"
    setting = run.setting("live") | {"model": None, "data": data}
    rows, first_rows = [], []
    for name, score in scored.items():
        predicted, labels = score["predicted"], setting | own[name]
        rows.append({"name": name, **accuracy(predicted, longest), **score["row"], **labels})
        if origin := run.predictors.origin(predictors[name]):  # its time was not this machine's
            rows[-1] |= {"train_s": None, "trained": origin}
        if config.data.is_paper and len(queries) > AUTHORS_ROWS:
            first = accuracy(predicted[:AUTHORS_ROWS], longest[:AUTHORS_ROWS])
            first_rows.append({"name": f"{name}_first_{AUTHORS_ROWS}", **first, **labels})
    return rows + first_rows, _charts(scored, queries, run.max_tokens, setting)


def _reading(run: Run, predictor: Predictor) -> Row:
    """The model that it reads with, and how that runs."""
    if not (reader := run.predictors.reader(predictor)):
        return {}
    return {"model": reader.name, **run.predictors.ready(predictor).engine.facts()}


def _score(run: Run, settings: Predictor, queries: list[Query], repeats: int) -> Row:
    predictor, times = run.predictors.ready(settings), []
    if isinstance(predictor, Oracle):
        predictor.reveal(queries, [max(query.lengths) for query in queries])
    predictor.warm_up()
    for _ in range(repeats):
        began = time.perf_counter()
        forecasts = predictor.predict([query.prompt for query in queries])
        times.append(1e3 * (time.perf_counter() - began) / len(queries))
    row = {
        "ms_per_query": median(times),
        **({"ms_per_query_range": [min(times), max(times)]} if repeats > 1 else {}),
        "train_s": predictor.train_s if predictor.learns else None,
        "unusable": sum(not forecast.usable for forecast in forecasts) / len(queries),
    }
    covered = None
    if all(forecast.longest_cdf is not None for forecast in forecasts):
        covered = coverage(forecasts, [query.lengths for query in queries], predictor.limit, LEVELS)
        row |= {f"coverage_{q}": covered[LEVELS.index(q / 100)] for q in (50, 80, 90)}
    return {
        "row": row,
        "predicted": [forecast.length for forecast in forecasts],
        "covered": covered,
    }


def _charts(scored: dict[str, Row], queries: list[Query], limit: int, setting: Row) -> list[Chart]:
    shown, note = [query.lengths for query in queries[:_POINTS]], caption(setting)
    if len(queries) > _POINTS:
        note += f" The first {_POINTS:,} prompts are drawn."
    estimates = {name: score["predicted"][:_POINTS] for name, score in scored.items()}
    against = {"estimates": estimates, "actual": list(map(max, shown)), "limit": limit}
    spread = {"means": list(map(fmean, shown)), "ranges": [max(n) - min(n) for n in shown]}
    charts = [
        Chart("predicted", "Predicted against real length", against, note),
        Chart("spread", "How far responses to one prompt differ", spread, note),
    ]
    if covered := {name: score["covered"] for name, score in scored.items() if score["covered"]}:
        data = {"levels": LEVELS, "covered": covered}
        charts.append(Chart("calibration", "Calibration of quantiles", data, caption(setting)))
    return charts
