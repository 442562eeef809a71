"""One real replica: a core that steps on a thread, while its Ray actor talks to the driver."""

import os
from dataclasses import replace
from typing import NamedTuple

from lpp.engine import Capacity, Delta, Engine, EngineSpec, ModelSpec
from lpp.engine.shared import Channel, SharedCore
from lpp.engine.spec import BackendName
from lpp.scheduling import Policy, Request

_WAIT_S = 0.02  # the longest that an exchange waits for a delta, and so that a new request waits


class Facts(NamedTuple):
    paged: bool
    capacity: Capacity
    pid: int


class Update(NamedTuple):
    steps: int
    free: int
    deltas: list[Delta]
    finished: dict[int, Request]


class Worker:
    def __init__(self, model: ModelSpec, spec: EngineSpec, threads: int) -> None:
        # Read when torch and Numba are first imported, which is after this.
        os.environ["OMP_NUM_THREADS"] = os.environ["NUMBA_NUM_THREADS"] = str(threads)
        self._engine = Engine(model, spec)
        self._shared: SharedCore | None = None

    def load(self, sharing: int) -> Facts:
        """`sharing` replicas divide the same memory between them."""
        self._capacity = self._engine.capacity()
        if not self._engine.spec.kv_tokens:
            self._capacity = replace(self._capacity, kv_tokens=self._capacity.kv_tokens // sharing)
        return Facts(self._engine.paged, self._capacity, os.getpid())

    def begin(self, policy: Policy, backend: BackendName, text: bool) -> None:
        """Drop the core that is running, and start another."""
        if self._shared:
            self._shared.close()
        self._core = self._engine.core(policy, backend, text=text, capacity=self._capacity)
        self._shared, self._requests = SharedCore(self._core), dict[int, Request]()
        self._channel = Channel(self._shared, attended=False)

    def exchange(self, added: list[tuple[Request, int | None]], aborted: list[int]) -> Update:
        """Take new requests and aborts, and say what has happened since the last exchange."""
        for request, length in added:
            self._requests[request.id] = request
            self._channel.add(request, length)
        for id in aborted:
            self._channel.abort(id)
        deltas, pool = self._channel.step(_WAIT_S), self._core.pool
        finished = {d.id: self._requests.pop(d.id) for d in deltas if d.finish_reason}
        return Update(self._core.work.steps, pool.free * pool.block_size, deltas, finished)
