"""`+exp=fidelity`: each policy at its best, replayed, beside what simulation expects of it."""

from dataclasses import replace

from lpp.experiments.config import AnyPredictor
from lpp.experiments.experiment import Timed
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.scheduling.bench import Bench, Case
from lpp.reporting import layouts
from lpp.reporting.tables import Column, Table
from lpp.scheduling import Continuous, LengthAware, SequenceScheduling, Vanilla
from lpp.settings import Count, settings


@settings
class Fidelity(Timed):
    probe: AnyPredictor
    batch_sizes: list[Count]  # the paper's policy is replayed at the one that simulates fastest

    def plan(self, plan: Plan) -> None:
        replayed, simulated = self._benches(plan.run)
        sweeps = self._sweeps(plan.run).values()
        simulated.plan(plan, [case for sweep in sweeps for case in sweep])
        replayed.plan(plan, [*(sweep[0] for sweep in sweeps), *self._continuous()])
        plan.reads["backend"] = False  # it always takes both

    def _benches(self, run: Run) -> tuple[Bench, Bench]:
        replayed = Bench(run, "replay", Vanilla(), self.repeats)
        return replayed, Bench(run, "simulate", Vanilla(), self.repeats).on(replayed.prompts)

    def _sweeps(self, run: Run) -> dict[str, list[Case]]:
        return {
            name: [
                Case(f"{name}_{n}", SequenceScheduling(batch_size=n), predictor, {"batch_size": n})
                for n in self.batch_sizes
            ]
            for name, predictor in (("paper", run.config.predictor), ("paper_probe", self.probe))
        }

    def _continuous(self) -> list[Case]:
        return [Case("continuous", Continuous()), Case("lpp", LengthAware(), self.probe)]

    def run(self, run: Run) -> None:
        replayed, simulated = self._benches(run)
        cases = [Case("vanilla", Vanilla())]
        for name, sweep in self._sweeps(run).items():
            table = simulated.table(f"{name}_batches", f"Batch size, for {name}", sweep)
            run.report(table)
            speeds = [row["samples_per_s"] for row in table.rows]
            cases.append(replace(sweep[speeds.index(max(speeds))], name=name))
        cases += self._continuous()

        rows = replayed.rows(cases)
        for row, expected in zip(rows, simulated.rows(cases), strict=True):
            row["simulated_time_ratio"] = row["samples_per_s"] / expected["samples_per_s"]
        ratio = Column("simulated_time_ratio", "Simulated over replayed time", ".2f")
        run.report(Table("fidelity", "Policies at their best", [*layouts.SCHEDULING, ratio], rows))
