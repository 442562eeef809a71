"""One real replica: an engine whose job runs on a thread, while its actor talks to the driver."""

import os
import queue
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from lpp.engine import Engine, EngineSpec, Job, ModelSpec
from lpp.engine.spec import BackendName
from lpp.scheduling import Policy, Request

_WAIT_S = 0.05  # the longest that an exchange waits for a response to finish


class Facts(NamedTuple):
    eos: set[int]
    paged: bool
    kv_tokens: int
    rows: int
    pid: int


class Update(NamedTuple):
    steps: int
    free: int
    started: list[int]
    finished: list[Request]


class _Closed(Exception):
    """Ends a job from inside its source of requests."""


class _Inbox:
    """A job's source, which may run dry and fill again. It blocks while the job has no work."""

    def __init__(self) -> None:
        self.requests = queue.SimpleQueue[Request | None]()
        self.unanswered = 0

    def __iter__(self) -> "_Inbox":
        return self

    def __next__(self) -> Request:
        if self.unanswered and self.requests.empty():
            raise StopIteration
        if (request := self.requests.get()) is None:
            raise _Closed
        self.unanswered += 1
        return request


class Worker:
    def __init__(self, model: ModelSpec, spec: EngineSpec, threads: int) -> None:
        # Read when torch and Numba are first imported, which is after this.
        os.environ["OMP_NUM_THREADS"] = os.environ["NUMBA_NUM_THREADS"] = str(threads)
        self._engine, self._inbox = Engine(model, spec), _Inbox()
        self._thread = ThreadPoolExecutor(1)

    def load(self, sharing: int) -> Facts:
        """`sharing` replicas divide the same memory between them."""
        engine = self._engine
        runner = self._thread.submit(lambda: engine.runner).result()
        if not engine.spec.kv_tokens:
            runner.memory.tokens //= sharing
        rows = engine.spec.max_rows or runner.limits.rows
        return Facts(engine.eos, runner.paged, runner.memory.tokens, rows, os.getpid())

    def begin(
        self, policy: Policy, backend: BackendName, lengths: Mapping[int, int] | None
    ) -> None:
        """Drop the job that is running, and start another."""
        self.end()
        self._job = self._engine.job(policy, backend, lengths)
        self._inbox, self._finished = _Inbox(), queue.SimpleQueue[Request]()
        self._unstarted: dict[int, Request] = {}
        self._serving = self._thread.submit(_serve, self._job, self._inbox, self._finished)

    def end(self) -> None:
        self._inbox.requests.put(None)

    def exchange(self, requests: list[Request]) -> Update:
        """Take new requests, and say what has happened since the last exchange."""
        for request in requests:
            self._unstarted[request.id] = request
            self._inbox.requests.put(request)
        finished = []
        with suppress(queue.Empty):
            finished.append(self._finished.get(timeout=_WAIT_S))
            while True:
                finished.append(self._finished.get_nowait())
        if self._serving.done():
            self._serving.result()  # raises what stopped it
        started = [id for id, request in self._unstarted.items() if request.generated]
        for id in [*started, *(request.id for request in finished)]:
            self._unstarted.pop(id, None)
        loop, free = self._job.memory.user, self._job.memory.tokens
        if loop:
            free = loop.policy.pool.free * loop.policy.pool.block_size
        return Update(self._job.work.steps, free, started, finished)


def _serve(job: Job, inbox: _Inbox, finished: queue.SimpleQueue[Request]) -> None:
    with suppress(_Closed):
        for request in job.run(inbox):
            inbox.unanswered -= 1
            finished.put(request)
