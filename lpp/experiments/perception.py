"""`eval_perception.py`: score predictors against the longest of four real responses."""

import time
from dataclasses import field
from functools import partial
from statistics import fmean

from lpp.data.records import Query
from lpp.experiments.advance import AdvanceStudy
from lpp.experiments.cases import Cases
from lpp.experiments.config import AnyPredictor, Experiment
from lpp.experiments.run import Run
from lpp.experiments.scheduling import Bench, sweep_backend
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
    "Published figures read prompts with Vicuna-7B itself. lora answers with a length rounded up "
    "to its cell, as in the paper, where the other trained predictors answer with a median."
)


@settings
class Perception(Experiment):
    predictors: dict[str, AnyPredictor] = field(default_factory=dict)  # or just `predictor=`
    advance: AdvanceStudy | None = None  # the paper's Tables 1 and 2
    schedule: bool = False  # the paper's Table 4

    def run(self, run: Run) -> None:
        if self.advance:
            run.report(*self.advance.tables(run))
        config = run.config
        predictors = self.predictors or {config.predictor.name: config.predictor}
        rows, charts = scores(run, predictors)
        if config.data.is_paper:
            rows = published.beside(rows, published.PERCEPTION)
        note = _NOT_LIKE if config.data.is_paper else ""
        run.report(Table("perception", TITLES["table3"], PERCEPTION, rows, note), *charts)
        if self.schedule:
            cases = Cases(config, config.predictor, config.predictor)
            real = {name: p for name, p in predictors.items() if name != "oracle"}
            every = [cases.vanilla, *cases.by_predictor(real), *cases.oracles()]
            bench = Bench(run, sweep_backend(config), cases.vanilla.policy)
            run.report(bench.table("predictors", TITLES["table4"], every))


def scores(run: Run, predictors: dict[str, Predictor]) -> tuple[list[Row], list[Chart]]:
    queries, scored = run.sampler.label(run.eval_queries()), {}
    for name, predictor in predictors.items():
        inputs = (predictor, run.predictor_version(predictor), queries)
        measure = partial(_score, run, predictor, queries)
        scored[name] = run.measured(inputs, measure, real=predictor.reads_with_model)

    config, longest = run.config, [max(query.lengths) for query in queries]
    data = f"{config.data.title}, with the lengths of {run.lengths_model}"
    setting = run.setting("live") | {"model": None, "data": data}
    rows, first_rows = [], []
    for name, score in scored.items():
        predictor, predicted = predictors[name], score["predicted"]
        own = setting
        if predictor.reads_with_model:
            own = setting | {"model": predictor.reader_spec(config.model).name}
        rows.append({"name": name, **accuracy(predicted, longest), **score["row"], **own})
        if config.data.is_paper and len(queries) > AUTHORS_ROWS:
            first = accuracy(predicted[:AUTHORS_ROWS], longest[:AUTHORS_ROWS])
            first_rows.append({"name": f"{name}_first_{AUTHORS_ROWS}", **first, **own})
    return rows + first_rows, _charts(scored, queries, config.max_tokens, setting)


def _score(run: Run, settings: Predictor, queries: list[Query]) -> Row:
    predictor = run.predictor(settings)
    if isinstance(predictor, Oracle):
        predictor.reveal(queries, [max(query.lengths) for query in queries])
    predictor.warm_up()
    began = time.perf_counter()
    forecasts = predictor.predict([query.prompt for query in queries])
    row = {
        "ms_per_query": 1e3 * (time.perf_counter() - began) / len(queries),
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
