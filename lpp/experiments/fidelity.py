"""`+exp=fidelity`: each policy at its best, replayed, beside what simulation expects of it."""

from dataclasses import replace

from lpp.experiments.config import AnyPredictor, Experiment
from lpp.experiments.run import Run
from lpp.experiments.scheduling import COLUMNS, Bench, Case
from lpp.reporting.tables import Column, Table
from lpp.scheduling import Continuous, LengthAware, SequenceScheduling, Vanilla
from lpp.settings import Count, settings


@settings
class Fidelity(Experiment):
    probe: AnyPredictor
    batch_sizes: list[Count]  # the paper's policy is replayed at the one that simulates fastest

    def run(self, run: Run) -> None:
        replayed, simulated = Bench(run, "replay", Vanilla()), Bench(run, "simulate", Vanilla())
        simulated.queries = replayed.queries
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
            simulated.report(f"{name}_batches", f"Batch size, with {predictor.name}", sweep)
            best = max(sweep, key=lambda case: simulated.row(case)["samples_per_s"])
            cases.append(replace(best, name=name))
        cases += [Case("continuous", Continuous()), Case("lpp", LengthAware(), self.probe)]

        rows = [replayed.row(case) for case in cases]
        for row, case in zip(rows, cases, strict=True):
            row["simulated_time_ratio"] = (
                row["samples_per_s"] / simulated.row(case)["samples_per_s"]
            )
        ratio = Column("simulated_time_ratio", "Simulated over replayed time", ".2f")
        columns = [Column("name", "Name"), Column("batch_size", "Batch size"), *COLUMNS, ratio]
        run.report(
            Table("fidelity", f"Policies at their best ({replayed.describe()})", columns, rows)
        )
