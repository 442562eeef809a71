"""The rows of the scheduling tables."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from lpp.experiments.config import Config
from lpp.experiments.scheduling.bench import Case
from lpp.perception import Predictor
from lpp.perception.lora_paper import PaperLora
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
_BATCHES = 4  # of prompts, where what a predictor adds to continuous batching is measured


class Cases:
    """Rows with the configured policy's settings. `probe` is what the lpp policy schedules on.

    With `no_model`, other predictors stand in for those that would read with the model.
    """

    def __init__(
        self, config: Config, probe: Predictor | None = None, no_model: bool = False
    ) -> None:
        policy, self._config = config.policy, config
        self._no_model = no_model or config.simulates_vicuna
        self.paper = policy if isinstance(policy, SequenceScheduling) else SequenceScheduling()
        self.lpp = policy if isinstance(policy, LengthAware) else LengthAware()
        size = self.paper.batch_size
        self.vanilla = Case(
            "vanilla", policy if type(policy) is Vanilla else Vanilla(batch_size=size)
        )

        self.predictor = config.predictor
        if not self._can_run(self.predictor):
            self.predictor = self._stand_in(self.predictor)
        # predictor=oracle asks for a run that reads with no model.
        self._no_reading = isinstance(self.predictor, Oracle)
        self.probe = self.predictor if self._no_reading or not probe else probe
        if not self._can_run(self.probe):
            reader = self.predictor.reader
            # TF-IDF is priced as a shared probe would be: a token for each prompt.
            self.probe = replace(self.probe, reader=reader) if reader else _tfidf("tfidf.Tfidf")

    def _can_run(self, predictor: Predictor) -> bool:
        needs_model = predictor.reads_with_model and not (predictor.reader or predictor.saved)
        return not (self._no_model and needs_model)

    def _stand_in(self, predictor: Predictor) -> Predictor:
        proxy = self._config.data.proxy
        if proxy and not isinstance(predictor, PaperLora):
            return replace(predictor, reader=proxy)
        return _tfidf("stand_in.StandIn")

    def beside(self, predictors: Mapping[str, Predictor]) -> dict[str, Predictor]:
        """Those that can run, and are not the main predictor over again."""
        return {
            name: p
            for name, p in predictors.items()
            if p != self.predictor and self._can_run(p)
            if not (self._no_reading and p.reads_with_model)
        }

    def with_own(self, others: Mapping[str, Predictor]) -> dict[str, Predictor]:
        """`others`, the main predictor and the probe, each once and under a name of its own."""
        named = dict(others)
        for predictor, role in ((self.predictor, "main"), (self.probe, "for_lpp")):
            if named.setdefault(predictor.name, predictor) != predictor:
                named[f"{predictor.name}_{role}"] = predictor
        return named

    def policies(self) -> list[Case]:
        policy = self._config.policy
        cases = [
            self.vanilla,
            Case("paper", self.paper, self.predictor),
            Case("continuous", policy if type(policy) is Continuous else Continuous()),
            Case("lpp", self.lpp, self.probe),
        ]
        if not any(case.policy is policy for case in cases):
            cases.append(Case(self._config.policy_name, policy, self.predictor))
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
        own = self.predictor
        aimed = {
            t: replace(own, target=t) for t in _TARGETS if own.can_vary("target") or t == own.target
        }
        return [
            Case(f"{target}_target", self.paper, predictor) for target, predictor in aimed.items()
        ]

    def switches(self) -> list[Case]:
        cases = []
        for switches in _SWITCHES:
            predictor = self.predictor
            if not switches["binning"] and predictor.can_vary("cell"):
                # With rounded estimates, it would do the binning by itself.
                predictor = replace(predictor, cell=1)  # type: ignore[call-arg]
            name = "+".join(["sorted", *(key for key, on in switches.items() if on)])
            cases.append(Case(name, replace(self.paper, **switches), predictor, switches))
        return cases

    def groups(self, sizes: Sequence[int], prompts: int) -> list[Case]:
        """Of the sizes that can differ on so many prompts."""
        return [
            Case(f"group_{n}", replace(self.paper, group_size=n), self.predictor, {"group_size": n})
            for n in sorted(sizes)
            if n < 2 * prompts or n == min(sizes)
        ]

    def after_continuous(self, others: Mapping[str, Predictor], prompts: int) -> list[Case]:
        """If all the prompts fitted in one batch, there would be no order to choose."""
        sources = {"none": None, **self.with_own(others), "oracle": Oracle()}
        cases = [Case(f"lpp_{name}", self.lpp, source) for name, source in sources.items()]
        rows = max(1, prompts // _BATCHES)
        return [replace(c, max_rows=rows) for c in (Case("arrival_order", Continuous()), *cases)]


def _tfidf(kind: str) -> Predictor:
    """By name, because scikit-learn is slow to import."""
    return pkgutil.resolve_name(f"lpp.perception.{kind}")()
