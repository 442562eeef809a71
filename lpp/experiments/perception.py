"""`eval_perception.py`: score predictors against the longest of four real responses."""

import time
from dataclasses import field

from lpp.data.records import Query
from lpp.experiments.config import AnyPredictor, Experiment
from lpp.experiments.run import Run
from lpp.perception import Predictor
from lpp.perception.metrics import accuracy
from lpp.perception.oracle import Oracle
from lpp.reporting.tables import Column, Row, Table
from lpp.settings import settings

COLUMNS = [
    Column("name", "Predictor"),
    Column("error", "Error", ".1f"),
    Column("acc50", "Acc-50", ".1%"),
    Column("acc100", "Acc-100", ".1%"),
    Column("kendall_tau", "Kendall tau", ".2f"),
]


@settings
class Perception(Experiment):
    predictors: dict[str, AnyPredictor] = field(default_factory=dict)

    def run(self, run: Run) -> None:
        predictors = self.predictors or {run.config.predictor.name: run.config.predictor}
        queries = run.sampler.label(run.eval_queries())
        rows = [{"name": name, **_score(run, p, queries)} for name, p in predictors.items()]
        run.report(
            Table("perception", f"Length perception on {len(queries)} prompts", COLUMNS, rows)
        )


def _score(run: Run, settings: Predictor, queries: list[Query]) -> Row:
    predictor, longest = run.predictor(settings), [max(query.lengths) for query in queries]
    if isinstance(predictor, Oracle):
        predictor.reveal(queries, longest)
    predictor.warm_up()
    began = time.perf_counter()
    forecasts = predictor.predict([query.prompt for query in queries])
    seconds = time.perf_counter() - began
    return accuracy([f.length for f in forecasts], longest) | {
        "ms_per_query": 1e3 * seconds / len(queries)
    }
