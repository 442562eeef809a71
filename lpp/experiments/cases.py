"""The rows of the scheduling tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from lpp.experiments.config import Config
from lpp.experiments.scheduling import Case
from lpp.perception import Predictor
from lpp.perception.oracle import Oracle
from lpp.perception.po import PerceptionOnly
from lpp.scheduling import Continuous, LengthAware, SequenceScheduling, Vanilla

_TARGETS: tuple[Literal["mean", "max"], ...] = ("mean", "max")
# The paper's Table 5: binning, FCR, VBS. It has no row with VBS but not FCR.
_SWITCHES = [
    {"binning": binning, "fcr": fcr, "vbs": vbs}
    for binning in (False, True)
    for fcr, vbs in ((False, False), (True, False), (True, True))
]


class Cases:
    """Rows with the configured policy's settings. `probe` is what the lpp policy schedules on."""

    def __init__(self, config: Config, predictor: Predictor, probe: Predictor) -> None:
        policy, self._config, self._predictor = config.policy, config, predictor
        self.paper = policy if isinstance(policy, SequenceScheduling) else SequenceScheduling()
        self.lpp = policy if isinstance(policy, LengthAware) else LengthAware()
        size = policy.batch_size if type(policy) is Vanilla else self.paper.batch_size
        self.vanilla = Case("vanilla", Vanilla(batch_size=size))
        # predictor=oracle asks for a run that trains nothing and reads with no model.
        self.probe = predictor if isinstance(predictor, Oracle) else probe

    def policies(self) -> list[Case]:
        cases = [
            self.vanilla,
            Case("paper", self.paper, self._predictor),
            Case("continuous", Continuous()),
            Case("lpp", self.lpp, self.probe),
        ]
        if (name := self._config.policy_name) not in [case.name for case in cases]:
            cases.append(Case(name, self._config.policy, self._predictor))
        return cases

    def oracles(self) -> list[Case]:
        """Knowing the very response, or, as in the paper, the longest of four."""
        return [
            Case("oracle", self.paper, Oracle()),
            Case("oracle_max", self.paper, Oracle(target="max")),
        ]

    def by_predictor(self, predictors: Mapping[str, Predictor]) -> list[Case]:
        # As in the authors' repository: an untuned model's guess is no place to cut a batch.
        wary = replace(self.paper, fcr=False, vbs=False)
        return [
            Case(name, wary if isinstance(predictor, PerceptionOnly) else self.paper, predictor)
            for name, predictor in predictors.items()
        ]

    def targets(self) -> list[Case]:
        aimed = {f"{t}_target": replace(self._predictor, target=t) for t in _TARGETS}
        return [Case(name, self.paper, predictor) for name, predictor in aimed.items()]

    def switches(self) -> list[Case]:
        cases = []
        for switches in _SWITCHES:
            predictor = self._predictor
            if not switches["binning"] and hasattr(predictor, "cell"):
                # Trained on rounded targets, it would do the binning by itself.
                predictor = replace(predictor, cell=1)  # type: ignore[call-arg]
            name = "+".join(["sorted", *(key for key, on in switches.items() if on)])
            cases.append(Case(name, replace(self.paper, **switches), predictor, switches))
        return cases

    def groups(self, sizes: Sequence[int], prompts: int) -> list[Case]:
        """Of the sizes that can differ on so many prompts."""
        return [
            Case(
                f"group_{n}", replace(self.paper, group_size=n), self._predictor, {"group_size": n}
            )
            for n in sorted(sizes)
            if n < 2 * prompts or n == min(sizes)
        ]

    def lpp_by_predictor(self) -> list[Case]:
        sources = {"none": None, self.probe.name: self.probe, "oracle": Oracle()}
        return [Case(f"lpp_{name}", self.lpp, source) for name, source in sources.items()]
