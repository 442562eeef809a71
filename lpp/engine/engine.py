"""A model and its tokenizer, loaded on first use, and the jobs that run on them."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from lpp.engine.backends import Backend, Live, Replay, Simulate
from lpp.engine.job import Job, Memory
from lpp.engine.spec import BackendName, EngineSpec, ModelSpec
from lpp.engine.tokenizer import Tokenizer
from lpp.errors import UserError
from lpp.garbage import seldom_collected
from lpp.scheduling import Limits, Policy, Vanilla

if TYPE_CHECKING:
    from lpp.engine.runner import Runner


def suited(policy: Policy, paged: bool) -> Policy:
    """A padded batch cannot take in new rows, so a model that is not paged gets static ones."""
    return policy if paged else Vanilla()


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

    @cached_property
    def eos(self) -> set[int]:
        """Every token that ends a response."""
        return self.runner.eos | self.tokenizer.eos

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

    def job(
        self,
        policy: Policy,
        backend: BackendName = "live",
        lengths: Mapping[int, int] | None = None,
    ) -> Job:
        """`lengths` gives `replay` and `simulate` the response length for each request id."""
        if backend != "live" and lengths is None:
            raise UserError(f"the {backend} backend needs a recorded length for each prompt")
        if backend == "simulate":
            if not (cost := self.spec.cost):
                raise UserError("the simulate backend needs a cost model")
            memory = Memory(self.spec.kv_tokens or cost.kv_tokens)
            return Job(policy, Simulate(cost, lengths or {}), self._limits(Limits()), memory)

        runner = self.runner
        real: Backend
        if backend == "replay":
            real = Replay(runner.forward, lengths or {})
        else:
            real = Live(runner.forward, self.eos, self.tokenizer)
        limits = self._limits(runner.limits)
        sizes = runner.context, runner.vocab_size, runner.shared_context
        return Job(policy, real, limits, runner.memory, *sizes)

    def _limits(self, default: Limits) -> Limits:
        return Limits(
            self.spec.max_rows or default.rows, self.spec.max_step_tokens or default.tokens
        )
