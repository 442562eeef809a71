"""`bench_schedule.py` with no experiment: the configured policy against vanilla batches."""

from lpp.experiments.config import Experiment
from lpp.experiments.run import Run
from lpp.experiments.scheduling import Bench, Case
from lpp.scheduling import Vanilla
from lpp.settings import settings


@settings
class Comparison(Experiment):
    def run(self, run: Run) -> None:
        config = run.config
        cases = [
            Case("vanilla", Vanilla()),
            Case(config.policy_name, config.policy, config.predictor),
        ]
        run.report(Bench(run, config.backend, Vanilla()).table("scheduling", "Scheduling", cases))
