"""Real replicas as Ray actors, one engine for each GPU or share of the cores."""

import copy
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from lpp.cluster.local_ray import connect
from lpp.cluster.marginal import MarginalCost
from lpp.cluster.profile import MistralA6000
from lpp.cluster.router import Report, Router
from lpp.cluster.worker import Facts, Update, Worker
from lpp.engine import EngineSpec, ModelSpec
from lpp.engine.spec import BackendName
from lpp.errors import UserError
from lpp.scheduling import Policy, Request

log = logging.getLogger(__name__)

# Full batches sent ahead to each replica. The rest are placed as room appears, so that a slow
# replica takes fewer.
_BATCHES_AHEAD = 4
_FREE_POLLS = 80


class Replicas:
    """Stands in for an `Engine` where its jobs are run. `close` frees the devices."""

    def __init__(
        self, model: ModelSpec, spec: EngineSpec, count: int, router: Router | None = None
    ) -> None:
        if spec.device not in ("auto", "cpu", "cuda"):
            raise UserError(f"with replicas, the device is auto, cpu or cuda, not {spec.device!r}")
        self.ray, self.count, self.router = connect(), count, router or MarginalCost()
        self.user: object = None  # the run that the replicas are now serving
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
        first = next(iter(self.facts.values()))
        self.eos, self.paged, self.rows = first.eos, first.paged, first.rows

    def job(
        self,
        policy: Policy,
        backend: BackendName = "live",
        lengths: Mapping[int, int] | None = None,
    ) -> "SharedJob":
        return SharedJob(self, policy, backend, lengths)

    def result(self, replica: int, call: Any) -> Any:
        """What a call to `replica` returned, or None if it has died or failed."""
        try:
            return self.ray.get(call)
        except self.ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), UserError):
                raise cause from None  # it would be the same on any replica
            reason = " ".join(repr(cause).split())[:200] if cause else "its process ended"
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


@dataclass
class SharedJob:
    """A `Job` whose requests a router spreads over the replicas."""

    replicas: Replicas
    policy: Policy
    backend: BackendName
    lengths: Mapping[int, int] | None

    def run(self, requests: Iterable[Request], window: int | None = None) -> Iterator[Request]:
        """Yield each request as it finishes, holding at most `window` unanswered ones."""
        replicas, source, token = self.replicas, iter(requests), object()
        ahead = _BATCHES_AHEAD * replicas.rows * replicas.count
        window = min(window or ahead, ahead)
        self._begin(token, [])
        try:
            while True:
                while fresh := list(islice(source, window - len(self._router.flights))):
                    for request in fresh:
                        if request.tokens and not request.error:
                            self._place([request])
                        else:
                            request.error = request.error or "the prompt is empty"
                            request.finish_reason = "error"
                            yield request
                if not self._router.flights:
                    return
                if replicas.user is not token:  # another job ran while this one was suspended
                    self._begin(token, [f.request for f in self._router.flights.values()])
                yield from self._exchange()
        finally:
            if replicas.user is token and replicas.ray.is_initialized():
                for actor in replicas.actors.values():
                    actor.end.remote()

    def _begin(self, token: object, unanswered: list[Request]) -> None:
        replicas = self.replicas
        if not replicas.actors:
            raise UserError("the replicas are closed, or have all died")
        replicas.user = token
        for replica, actor in list(replicas.actors.items()):
            replicas.result(replica, actor.begin.remote(self.policy, self.backend, self.lengths))
        self._router = copy.copy(replicas.router)
        kv_tokens = min(facts.kv_tokens for facts in replicas.facts.values())
        self._router.start(replicas.count, kv_tokens, MistralA6000())
        self._router.alive = list(replicas.actors)
        self._unsent: dict[int, list[Request]] = defaultdict(list)
        self._calls: dict[int, Any] = {}
        self._place(unanswered)

    def _place(self, requests: list[Request]) -> None:
        for request in requests:
            self._unsent[self._router.route(request, time.monotonic())].append(request)

    def _exchange(self) -> list[Request]:
        """Send what is placed, and wait for the next replica to answer."""
        replicas, router, calls = self.replicas, self._router, self._calls
        for replica, actor in replicas.actors.items():
            if replica not in calls and router.outstanding[replica]:
                calls[replica] = actor.exchange.remote(self._unsent.pop(replica, []))
        ready, _ = replicas.ray.wait(list(calls.values()))
        replica = next(replica for replica, call in calls.items() if call in ready)
        update: Update | None = replicas.result(replica, calls.pop(replica))
        if update is None:
            # The replica had copies, so these start afresh, and make the same draws.
            self._place(router.remove(replica, time.monotonic()))
            return []
        lengths = [(request.id, request.length) for request in update.finished]
        now = time.monotonic()
        router.observe(Report(replica, now, update.steps, update.free, update.started, lengths))
        return update.finished
