"""Experiments that are no more than tables of scheduled rows."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lpp.experiments.experiment import Timed
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.scheduling.bench import Bench, Case
from lpp.settings import settings


class Part(NamedTuple):
    bench: Bench
    name: str
    title: str
    cases: Sequence[Case]
    note: str = ""


@settings
class Tables(Timed):
    @abstractmethod
    def parts(self, run: Run) -> Iterator[Part]:
        """The tables, with nothing measured yet."""

    def plan(self, plan: Plan) -> None:
        for part in self.parts(plan.run):
            part.bench.plan(plan, part.cases)

    def run(self, run: Run) -> None:
        for bench, name, title, cases, note in self.parts(run):
            run.report(bench.table(name, title, cases, note))
