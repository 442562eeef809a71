"""`bench_schedule.py` with no experiment: the configured policy against vanilla batches."""

from collections.abc import Iterator

from lpp.experiments.run import Run
from lpp.experiments.scheduling.bench import Bench, Case
from lpp.experiments.scheduling.cases import Cases
from lpp.experiments.scheduling.tables import Part, Tables
from lpp.scheduling import Vanilla
from lpp.settings import settings


@settings
class Comparison(Tables):
    def parts(self, run: Run) -> Iterator[Part]:
        config = run.config
        own = Case(config.policy_name, config.policy, Cases(config).predictor)
        bench = Bench(run, config.backend, Vanilla(), self.repeats)
        yield Part(bench, "scheduling", "Scheduling", [Case("vanilla", Vanilla()), own])
