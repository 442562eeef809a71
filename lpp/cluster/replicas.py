"""Real replicas as Ray actors, one engine for each GPU or share of the cores."""

import logging
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from lpp.cluster.dispatcher import Dispatcher
from lpp.cluster.local_ray import connect
from lpp.cluster.marginal import MarginalCost
from lpp.cluster.router import Report, Router
from lpp.cluster.worker import Facts, Update, Worker
from lpp.engine import Delta, EngineSpec, ModelSpec
from lpp.engine.engine import default_policy
from lpp.engine.forecaster import Forecaster
from lpp.engine.spec import BackendName
from lpp.errors import UserError
from lpp.scheduling import ArrivalOrder, Continuous, Policy, Request
from lpp.scheduling.request import FinishReason

log = logging.getLogger(__name__)

# Full batches sent ahead to each replica. The rest are placed as room appears, so that a slow
# replica takes fewer.
_BATCHES_AHEAD = 4
_FREE_POLLS = 80
_OUTCOME = (
    "finish_reason",
    "length",
    "error",
    "short_of_memory",
    "recomputed",
    "cached",
    "prompt_logprobs",
)


class Replicas:
    """Stands in for an `Engine` as a maker of cores. `close` frees the devices."""

    def __init__(
        self, model: ModelSpec, spec: EngineSpec, count: int, router: Router | None = None
    ) -> None:
        if spec.device not in ("auto", "cpu", "cuda"):
            raise UserError(f"with replicas, the device is auto, cpu or cuda, not {spec.device!r}")
        self.ray, self.count, self.router = connect(), count, router or MarginalCost()
        self._core: ReplicasCore | None = None
        cores, gpus = self._share(spec.device)
        self._await_free("GPU" if gpus else "CPU", count * (gpus or cores))
        if model.is_folder:  # an actor has its own working directory
            model = replace(model, name=str(Path(model.name).resolve()))
        spec = replace(spec, device="cuda" if gpus else "cpu")
        actor = self.ray.remote(num_cpus=cores, num_gpus=gpus)(Worker)
        self.actors = {i: actor.remote(model, spec, max(1, int(cores))) for i in range(count)}
        log.info("Loading %s on %d replicas", model.name, count)
        loading = {i: a.load.remote(1 if gpus else count) for i, a in self.actors.items()}
        answers = {i: self.result(i, call) for i, call in loading.items()}
        self.facts: dict[int, Facts] = {i: facts for i, facts in answers.items() if facts}
        least = min(self.facts.values(), key=lambda facts: facts.capacity.kv_tokens)
        self.paged, self.capacity = least.paged, least.capacity

    def core(
        self,
        policy: Policy | None = None,
        backend: BackendName = "live",
        forecaster: Forecaster | None = None,
        *,
        text: bool = False,
    ) -> "ReplicasCore":
        """As `Engine.core`. It takes the replicas from any earlier one."""
        if self._core:
            self._core.close()
        policy = policy or default_policy(self.paged)
        self._core = ReplicasCore(self, policy, backend, text, forecaster or Forecaster())
        return self._core

    def result(self, replica: int, call: Any) -> Any:
        """What a call to `replica` returned, or None if it has died or failed."""
        try:
            return self.ray.get(call)
        except self.ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), UserError):
                raise cause from None  # it would be the same on any replica
            reason = " ".join(repr(cause).split())[:200] if cause else "its process ended"
            if replica not in self.actors:
                raise UserError("the replicas are closed") from None
            self.ray.kill(self.actors.pop(replica))
            if not self.actors:
                raise UserError(f"every replica has died; the last because {reason}") from error
            log.warning("Replica %d has died (%s); the others take its requests", replica, reason)
            return None

    def close(self) -> None:
        while self.actors:
            self.ray.kill(self.actors.popitem()[1])

    def _await_free(self, resource: str, amount: float) -> None:
        """Ray would wait for ever. Replicas that were just closed take a moment to let go."""
        for _ in range(_FREE_POLLS):
            if self.ray.available_resources().get(resource, 0) >= amount - 1e-6:
                return
            time.sleep(0.25)
        raise UserError(
            f"the replicas need {amount:g} {resource}s, which other work on Ray is holding; "
            "close an earlier LLM's with llm.server.close()"
        )

    def _share(self, device: str) -> tuple[float, int]:
        """The cores and GPUs of one replica."""
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        on_gpu = device == "cuda" or (device == "auto" and gpus > 0)
        if on_gpu and gpus < self.count:
            raise UserError(
                f"{self.count} replicas need a GPU each, and there are {gpus}; "
                "ask for fewer, or set the device to cpu"
            )
        if on_gpu:
            return 0, 1
        cores = [node["CPU"] for node in nodes if node.get("CPU")]
        if not cores:
            raise UserError("the Ray cluster has no cores for replicas")
        share = min(cores) / -(-self.count // len(cores))
        return int(share) or int(100 * share) / 100, 0


class ReplicasCore:
    """A core whose requests a dispatcher spreads over the replicas' own."""

    now = staticmethod(time.monotonic)

    def __init__(
        self, replicas: Replicas, policy: Policy, backend: BackendName, text: bool,
        forecaster: Forecaster,
    ) -> None:  # fmt: skip
        self._replicas, self._forecaster, self._begin = (
            replicas,
            forecaster,
            (policy, backend, text),
        )
        self._order = policy.order if isinstance(policy, Continuous) else ArrivalOrder()
        self.capacity, self._closed = replicas.capacity, False
        self.clear()

    def clear(self) -> None:
        replicas = self._replicas
        slots = [_BATCHES_AHEAD * replicas.capacity.limits.rows] * replicas.count
        self._dispatcher = Dispatcher(
            self._order, replicas.router, slots, replicas.capacity.kv_tokens
        )
        for replica in set(range(replicas.count)) - set(replicas.actors):
            self._dispatcher.lose(replica, self.now())
        self._requests: dict[int, tuple[Request, int | None]] = {}
        self._arrived: dict[Request, None] = {}
        self._aborted: set[int] = set()  # in flight
        self._deltas: list[Delta] = []
        self._unsent: dict[int, list[tuple[Request, int | None]]] = defaultdict(list)
        self._calls: dict[int, Any] = {}
        if replicas.ray.is_initialized() and not self._closed:
            self._calls = {i: a.begin.remote(*self._begin) for i, a in replicas.actors.items()}

    def add(self, request: Request, length: int | None = None) -> None:
        request.arrival_time = request.arrival_time or self.now()
        self._requests[request.id] = request, length
        if error := request.error or self._replicas.capacity.fit(request):
            self._end(request, "error", error)
        else:
            self._arrived[request] = None

    def abort(self, id: int) -> None:
        if id in self._dispatcher.router.flights:
            self._aborted.add(id)
        elif id in self._requests:
            if (request := self._requests[id][0]) in self._arrived:
                del self._arrived[request]
            else:
                self._dispatcher.withdraw(request)
            self._end(request, "abort")

    def step(self) -> list[Delta]:
        """Send what there is room for, and wait for the next replica to answer."""
        if self._closed or not self._replicas.actors:
            raise UserError("the replicas are closed, or have all died")
        arrived, self._arrived = list(self._arrived), {}
        self._forecaster.annotate(arrived)
        for request in arrived:
            self._dispatcher.add(request, self.now())
        if self._requests and not self._deltas:
            self._send()
            self._receive()
        deltas, self._deltas = self._deltas, []
        return deltas

    def close(self) -> None:
        self._closed = True

    def _send(self) -> None:
        router = self._dispatcher.router
        for replica, request in self._dispatcher.dispatch(self.now()):
            self._unsent[replica].append(self._requests[request.id])
        for replica, actor in self._replicas.actors.items():
            if replica not in self._calls and router.outstanding[replica]:
                aborted = [id for id in self._aborted if router.flights[id].replica == replica]
                self._calls[replica] = actor.exchange.remote(self._unsent.pop(replica, []), aborted)

    def _receive(self) -> None:
        ready, _ = self._replicas.ray.wait(list(self._calls.values()))
        replica = next(replica for replica, call in self._calls.items() if call in ready)
        call, flights = self._calls.pop(replica), self._dispatcher.router.flights
        update: Update | None = self._replicas.result(replica, call)
        if replica not in self._replicas.actors:
            # They go on from the tokens that have been streamed, and make the same draws.
            self._dispatcher.lose(replica, self.now())
            aborted, self._aborted = self._aborted, set()
            for id in aborted:
                self.abort(id)
        elif update:
            started = {delta.id for delta in update.deltas if flights[delta.id].first_token is None}
            for delta in update.deltas:
                self._apply(delta, update.finished[delta.id] if delta.finish_reason else None)
            lengths = [(id, request.length) for id, request in update.finished.items()]
            self._dispatcher.observe(
                Report(replica, self.now(), update.steps, update.free, list(started), lengths)
            )

    def _apply(self, delta: Delta, finished: Request | None) -> None:
        """Bring our own copy of a request up to date with its replica's."""
        request = self._requests[delta.id][0]
        request.tokens += delta.token_ids
        request.text += delta.text
        request.logprobs += delta.logprobs
        if request.first_token_time is None and (not finished or finished.length):
            request.first_token_time = self.now()
        if finished:
            for name in _OUTCOME:
                setattr(request, name, getattr(finished, name))
            self._forget(request)
        self._deltas.append(delta)

    def _end(self, request: Request, reason: FinishReason, error: str | None = None) -> None:
        request.finish(reason, error)
        self._forget(request)
        self._deltas.append(Delta(request.id, finish_reason=reason))

    def _forget(self, request: Request) -> None:
        request.finish_time = self.now()
        del self._requests[request.id]
        self._aborted.discard(request.id)
