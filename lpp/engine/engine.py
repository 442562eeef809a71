"""A model and its tokenizer, loaded on first use, and the cores that run on them."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from lpp.engine.backends import Backend, Live, Replay, Simulate
from lpp.engine.capacity import Capacity
from lpp.engine.core import Core
from lpp.engine.forecaster import Forecaster
from lpp.engine.spec import BackendName, EngineSpec
from lpp.errors import UserError
from lpp.gc_tuning import seldom_collected
from lpp.model.spec import ModelSpec
from lpp.model.tokenizer import Tokenizer
from lpp.scheduling import Continuous, Limits, Policy, Vanilla

if TYPE_CHECKING:
    from lpp.engine.runner import Runner


def default_policy(paged: bool, continuous: Policy | None = None) -> Policy:
    """A padded batch cannot take in new rows, so a model that is not paged gets static ones."""
    return (continuous or Continuous()) if paged else Vanilla()


class Engine:
    def __init__(self, model: ModelSpec, spec: EngineSpec | None = None) -> None:
        self.model = model
        self.spec = spec or EngineSpec()

    @cached_property
    @seldom_collected()
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model)

    @cached_property
    @seldom_collected()
    def runner(self) -> "Runner":
        from lpp.engine.runner import Runner

        return Runner(self.model, self.spec)

    @property
    def paged(self) -> bool:
        return self.runner.paged

    def facts(self) -> dict[str, str]:
        """How the model really runs, which is known only once it is loaded."""
        return {"path": self.runner.path_name, "dtype": self.runner.dtype_name}

    def unload(self) -> None:
        """Free the model's memory, as before training. It loads again when it is next used."""
        if runner := self.__dict__.pop("runner", None):
            runner.close()

    def capacity(self, backend: BackendName = "live") -> Capacity:
        if backend != "simulate":
            return self.runner.capacity
        if not (cost := self.spec.cost):
            raise UserError("the simulate backend needs a cost model")
        return self.spec.applied_to(Capacity(cost.kv_tokens, Limits(), cost.idle_tokens))

    def core(
        self,
        policy: Policy | None = None,
        backend: BackendName = "live",
        forecaster: Forecaster | None = None,
        *,
        text: bool = False,
        capacity: Capacity | None = None,
        watch: Callable[[Backend], Backend] = lambda same: same,
    ) -> Core:
        """A core with an empty cache. It takes the engine's KV memory from any earlier one.

        text: a replayed response gets its text too, as a live one always does.
        capacity: less than the engine's own.
        watch: makes a backend around the core's.
        """
        capacity = capacity or self.capacity(backend)
        policy = policy or default_policy(backend == "simulate" or self.paged)
        if backend == "simulate":
            assert self.spec.cost
            return Core(policy, watch(Simulate(self.spec.cost)), capacity, None, forecaster)
        from lpp.engine.full_sampler import FullSampler

        sampler = FullSampler(lambda: self.tokenizer, lambda: self._eos, self.runner.vocab_size)
        forward = self.runner.executor(sampler).forward
        real = Live(forward, self._eos) if backend == "live" else Replay(forward)
        tokenizer = self.tokenizer if text or backend == "live" else None
        return Core(policy, watch(real), capacity, tokenizer, forecaster)

    def side_core(self) -> Core:
        """A live core for a predictor's own passes, which leaves the other's KV alone."""
        side = self.runner.side_executor()
        backend = Live(side.forward, self._eos)
        return Core(default_policy(self.paged), backend, side.capacity, self.tokenizer)

    @property
    def _eos(self) -> set[int]:
        return self.runner.eos | self.tokenizer.eos
