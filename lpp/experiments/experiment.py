"""The interface of an experiment."""

from abc import ABC, abstractmethod

from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.settings import Count, settings


class Experiment(ABC):
    """A subclass's fields are its settings, under the key `experiment`."""

    @abstractmethod
    def plan(self, plan: Plan) -> None:
        """Tell `plan` all that `run` will need, without doing any of it."""

    @abstractmethod
    def run(self, run: Run) -> None:
        """Measure, and hand the rows to `run.report`."""


@settings
class Timed(Experiment):
    repeats: Count = 1  # of each timing
