"""`+exp=ablation`: the paper's scheduling tables, with continuous batching beside them."""

from dataclasses import replace

from lpp.experiments.config import AnyPredictor, Experiment
from lpp.experiments.run import Run
from lpp.experiments.scheduling import Bench, Case
from lpp.perception import Predictor
from lpp.perception.oracle import Oracle
from lpp.scheduling import Continuous, LengthAware, SequenceScheduling, Vanilla
from lpp.settings import Count, settings

# The paper's Table 5: binning, FCR, VBS. It has no row with VBS but not FCR.
SWITCHES = [
    (binning, fcr, vbs)
    for binning in (False, True)
    for fcr, vbs in ((False, False), (True, False), (True, True))
]


@settings
class Ablation(Experiment):
    probe: AnyPredictor  # what the lpp policy schedules on
    group_sizes: list[Count]

    def run(self, run: Run) -> None:
        config = run.config
        paper = (
            config.policy if isinstance(config.policy, SequenceScheduling) else SequenceScheduling()
        )
        predictor, vanilla = config.predictor, Vanilla(batch_size=paper.batch_size)
        lpp = config.policy if isinstance(config.policy, LengthAware) else LengthAware()
        # predictor=oracle asks for a run that trains nothing and reads with no model.
        probe = predictor if isinstance(predictor, Oracle) else self.probe
        headline = [
            Case("vanilla", vanilla),
            Case("paper", paper, predictor),
            Case("continuous", Continuous()),
            Case("lpp", lpp, probe),
        ]
        if config.policy_name not in [case.name for case in headline]:
            headline.append(Case(config.policy_name, config.policy, predictor))
        bench = Bench(run, config.backend, vanilla)
        bench.report("headline", "Policies", headline, "Speeds include the time to predict.")

        if config.backend is None and config.scale.simulate_sweeps:
            bench = Bench(run, "simulate", vanilla)
            again = [replace(case, name=f"{case.name}_simulated") for case in headline]
            bench.report("headline_simulated", "Policies", again)
        targets = [
            Case("oracle", paper, Oracle()),
            *(Case(f"{t}_target", paper, replace(predictor, target=t)) for t in ("mean", "max")),
        ]
        bench.report("targets", f"What {predictor.name} predicts: the paper's Table 4", targets)
        switches = [_switched(paper, predictor, *switch) for switch in SWITCHES]
        bench.report("switches", "Binning, FCR and VBS: the paper's Table 5", switches)
        groups = [
            Case(f"group_{size}", replace(paper, group_size=size), predictor, {"group_size": size})
            for size in self.group_sizes
            if size < 2 * len(bench.queries) or size == min(self.group_sizes)
        ]
        bench.report("groups", "Group size", groups)
        sources = {"none": None, probe.name: probe, "oracle": Oracle()}
        added = [Case(f"lpp_{name}", lpp, source) for name, source in sources.items()]
        bench.report("lpp", "What a predictor adds to lpp", added)


def _switched(
    paper: SequenceScheduling, predictor: Predictor, binning: bool, fcr: bool, vbs: bool
) -> Case:
    switches = {"binning": binning, "fcr": fcr, "vbs": vbs}
    if not binning and hasattr(predictor, "cell"):
        # Trained on rounded targets, it would do the binning by itself.
        predictor = replace(predictor, cell=1)  # type: ignore[call-arg]
    name = "+".join(["sorted", *(key for key, on in switches.items() if on)])
    return Case(name, replace(paper, binning=binning, fcr=fcr, vbs=vbs), predictor, switches)
