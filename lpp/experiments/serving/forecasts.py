"""A predictor's forecasts for routing, and `+exp=routing_errors`, which tabulates their errors."""

import logging
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from lpp.cluster.errors import ErrorTable
from lpp.data.records import Query
from lpp.engine import Work
from lpp.errors import UserError
from lpp.experiments.experiment import Experiment
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.store import Store
from lpp.perception import Predictor
from lpp.perception.oracle import Oracle
from lpp.reporting.tables import Column, Table
from lpp.scheduling import Forecast
from lpp.settings import digest, settings

log = logging.getLogger(__name__)


def recorded_lengths(run: Run, queries: Sequence[Query]) -> list[int]:
    """Of the greedy responses."""
    return [min(max(1, query.lengths[0]), run.max_tokens) for query in queries]


def forecasts(
    run: Run, wanted: Predictor, queries: Sequence[Query]
) -> tuple[list[Forecast], float]:
    """One for each query, and the forward passes that one takes. They are made once and cached."""
    if isinstance(wanted, Oracle):
        raise UserError("predictor: true lengths are for the routers whose names end in _oracle")
    prompts = [query.prompt for query in queries]
    store, key = Store("forecasts"), digest(run.predictors.version(wanted), prompts)
    if not (stored := store.get([key]).get(key)):
        log.info("Predicting %d lengths with %s", len(prompts), wanted.name)
        predictor = run.predictors.ready(wanted)
        predictor.work = Work()
        made = predictor.predict(prompts)
        stored = {"each": list(map(_packed, made)), "samples": predictor.work.samples}
        store.put(key, stored)
    each = [_unpacked(*packed) for packed in stored["each"]]
    return each, max(1, stored["samples"] / len(prompts))


def _packed(forecast: Forecast) -> list[object]:
    curve = [part for part in (forecast.edges, forecast.cdf) if part is not None]
    return [forecast.length, *(part.round(5).tolist() for part in curve)]


def _unpacked(length: int, *curve: list[float]) -> Forecast:
    return Forecast(length, np.array(curve[0]), np.array(curve[1])) if curve else Forecast(length)


@settings
class Errors(Experiment):
    """Writes `<out>/errors.json`, for the workloads that have no text."""

    def plan(self, plan: Plan) -> None:
        plan.label(plan.run.data.scheduled)
        plan.predict(plan.config.predictor)
        plan.other.append(f"tabulate the errors of {plan.config.predictor.name}")

    def run(self, run: Run) -> None:
        predictor, queries = run.config.predictor, run.sampler.label(run.data.scheduled)
        predicted = [forecast.quantile(0.5) for forecast in forecasts(run, predictor, queries)[0]]
        actual = recorded_lengths(run, queries)
        ErrorTable.fit(predictor.name, predicted, actual).write(run.out / "errors.json")
        error = fmean(abs(a - b) for a, b in zip(predicted, actual, strict=True))
        row = {"name": predictor.name, "n": len(queries), "error": error}
        columns = [
            Column("name", "Predictor"),
            Column("n", "Prompts"),
            Column("error", "Error", ".1f"),
        ]
        run.report(Table("errors", f"Wrote {run.out / 'errors.json'}", columns, [row]))
