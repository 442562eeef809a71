"""`+exp=fidelity`: each policy at its best, replayed, beside what simulation expects of it."""

from dataclasses import replace

from lpp.experiments.config import AnyPredictor, Experiment
from lpp.experiments.run import Run
from lpp.experiments.scheduling import Bench, Case
from lpp.reporting import layouts
from lpp.reporting.tables import Column, Table
from lpp.scheduling import Continuous, LengthAware, SequenceScheduling, Vanilla
from lpp.settings import Count, settings


@settings
class Fidelity(Experiment):
    probe: AnyPredictor
    batch_sizes: list[Count]  # the paper's policy is replayed at the one that simulates fastest

    def run(self, run: Run) -> None:
        replayed = Bench(run, "replay", Vanilla())
        simulated = Bench(run, "simulate", Vanilla()).on(replayed.queries)
        cases = [Case("vanilla", Vanilla())]
        for name, predictor in (("paper", run.config.predictor), ("paper_probe", self.probe)):
            sweep = [
                Case(
                    f"{name}_{size}",
                    SequenceScheduling(batch_size=size),
                    predictor,
                    {"batch_size": size},
                )
                for size in self.batch_sizes
            ]
            table = simulated.table(f"{name}_batches", f"Batch size, with {predictor.name}", sweep)
            run.report(table)
            speeds = [row["samples_per_s"] for row in table.rows]
            cases.append(replace(sweep[speeds.index(max(speeds))], name=name))
        cases += [Case("continuous", Continuous()), Case("lpp", LengthAware(), self.probe)]

        rows = replayed.rows(cases)
        for row, expected in zip(rows, simulated.rows(cases), strict=True):
            row["simulated_time_ratio"] = row["samples_per_s"] / expected["samples_per_s"]
        ratio = Column("simulated_time_ratio", "Simulated over replayed time", ".2f")
        run.report(Table("fidelity", "Policies at their best", [*layouts.SCHEDULING, ratio], rows))
