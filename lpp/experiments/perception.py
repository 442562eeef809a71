"""`eval_perception.py`: score predictors against the longest of four real responses."""

import time
from dataclasses import field
from functools import partial

from lpp.data.records import Query
from lpp.experiments.advance import AdvanceStudy
from lpp.experiments.config import AnyPredictor, Experiment
from lpp.experiments.run import Run
from lpp.experiments.scheduling import Bench, Case
from lpp.perception import Predictor
from lpp.perception.metrics import accuracy, coverage
from lpp.perception.oracle import Oracle
from lpp.perception.po import PerceptionOnly
from lpp.reporting import published
from lpp.reporting.tables import ACCURACY, Column, Row, Table
from lpp.scheduling import SequenceScheduling, Vanilla
from lpp.settings import settings

AUTHORS_ROWS = 1008  # the validation rows that the paper's script scores
LEVELS = [round(0.05 * i, 2) for i in range(1, 20)]

_COLUMNS = [
    Column("name", "Predictor"),
    Column("n", "Prompts", "d"),
    *ACCURACY,
    Column("error_interval", "Error, 95%", ".0f"),
    Column("kendall_tau", "Kendall tau", ".2f"),
    Column("underestimated", "Under", ".0%"),
    Column("unusable", "No number", ".0%"),
    *(Column(f"coverage_{q}", f"In q{q}", ".1%") for q in (50, 80, 90)),
    Column("ms_per_query", "ms/query", ".2f"),
    Column("train_s", "Train s", ".0f"),
    Column("published_error", "Published error"),
    Column("published_acc50", "Published Acc-50", ".0%"),
    Column("published_acc100", "Published Acc-100", ".0%"),
]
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
            self.advance.run(run)
        config = run.config
        predictors = self.predictors or {config.predictor.name: config.predictor}
        queries = run.sampler.label(run.eval_queries())
        scores = {}
        for name, predictor in predictors.items():
            inputs = (predictor, run.predictor_version(predictor), queries)
            measure = partial(_score, run, predictor, queries)
            scores[name] = run.measured(inputs, measure, real=predictor.reads_with_model)

        longest = [max(query.lengths) for query in queries]
        rows = [
            {"name": name, **accuracy(score["predicted"], longest), **score["row"]}
            for name, score in scores.items()
        ]
        if config.data.is_paper:
            rows = [row | published.PERCEPTION.get(row["name"], {}) for row in rows]
            for name, score in scores.items() if len(queries) > AUTHORS_ROWS else ():
                first = accuracy(score["predicted"][:AUTHORS_ROWS], longest[:AUTHORS_ROWS])
                rows.append({"name": f"{name}_first_{AUTHORS_ROWS}", **first})
        title = f"Perceiving the lengths of {run.lengths_model}: the paper's Table 3 (live)"
        run.report(
            Table("perception", title, _COLUMNS, rows, _NOT_LIKE if config.data.is_paper else "")
        )
        _draw(run, scores, queries)
        if self.schedule:
            _schedule(run, predictors)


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


def _draw(run: Run, scores: dict[str, Row], queries: list[Query]) -> None:
    from lpp.reporting import perception_figures as figures

    lengths, limit = [query.lengths for query in queries], run.config.max_tokens
    predicted = {name: score["predicted"] for name, score in scores.items()}
    figures.predicted_against_actual(
        predicted, list(map(max, lengths)), limit, run.out / "predicted.png"
    )
    figures.spread(lengths, run.out / "spread.png")
    if covered := {name: score["covered"] for name, score in scores.items() if score["covered"]}:
        figures.calibration(LEVELS, covered, run.out / "calibration.png")


def _schedule(run: Run, predictors: dict[str, Predictor]) -> None:
    config = run.config
    backend = config.backend or ("simulate" if config.scale.simulate_sweeps else None)
    cases = [Case("vanilla", Vanilla())]
    for name, predictor in (predictors | {"oracle": Oracle()}).items():
        # As in the authors' repository: an untuned model's guess is no place to cut a batch.
        trusted = not isinstance(predictor, PerceptionOnly)
        cases.append(Case(name, SequenceScheduling(fcr=trusted, vbs=trusted), predictor))
    Bench(run, backend, Vanilla()).report(
        "predictors", "Scheduling by predictor: the paper's Table 4", cases
    )
