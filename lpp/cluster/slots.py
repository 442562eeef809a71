"""Servers with a fixed number of slots behind the dispatcher, on a simulated clock."""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

import numpy as np

from lpp.cluster.dispatcher import ORDERS, ROUTERS, Dispatcher, text_tokens
from lpp.cluster.metrics import Floats
from lpp.data.records import Messages
from lpp.perception.learner import Learner
from lpp.scheduling import Forecast, Request


class Job(NamedTuple):
    chat: Messages
    prompt_tokens: int
    limit: int
    length: int  # only the servers and an oracle may read this, and the learner once it has ended
    cut: bool


class Speed(NamedTuple):
    token_s: float  # for an answer that runs alone
    shared_s: float = 0.0  # more, for each other that runs beside it
    prompt_s: float = 0.0

    def pace(self, running: int) -> float:
        return self.token_s + self.shared_s * (running - 1)

    def tokens(self, job: Job, slots: int) -> float:
        """Its whole work, as generated tokens."""
        return job.length + job.prompt_tokens * self.prompt_s / self.pace(slots)

    @classmethod
    def fit(cls, jobs: Sequence[Job], began: Floats, ended: Floats, server: Floats) -> "Speed":
        """From when each ran, and where. It is right only if the servers queued none themselves."""
        from scipy.optimize import nnls

        others = np.zeros(len(jobs))
        for own in (server == each for each in np.unique(server)):
            times = np.concatenate([began[own], ended[own]])
            order = times.argsort(kind="stable")
            running = np.repeat([1, -1], own.sum())[order].cumsum()
            busy = np.append(0, (running[:-1] * np.diff(times[order])).cumsum())
            spent = np.diff(np.interp([began[own], ended[own]], times[order], busy), axis=0)[0]
            others[own] = np.maximum(0, spent / np.maximum(1e-9, ended[own] - began[own]) - 1)
        length, size = np.array([(job.length, job.prompt_tokens) for job in jobs], float).T
        terms = np.array([length, length * others, size]).T
        token_s, *rest = nnls(terms / length[:, None] ** 0.5, (ended - began) / length**0.5)[
            0
        ].tolist()
        return cls(max(1e-7, token_s), *rest)


class Servers(NamedTuple):
    replicas: int
    slots: int
    speed: Speed

    def capacity(self, jobs: Sequence[Job]) -> float:
        """In requests a second, with every slot busy."""
        tokens = sum(self.speed.tokens(job, self.slots) for job in jobs) / len(jobs)
        return self.replicas * self.slots / (tokens * self.speed.pace(self.slots))

    def serve(
        self, jobs: Sequence[Job], times: Sequence[float], order: str,
        forecast: Callable[[int], Forecast | None] = lambda _: None, learner: Learner | None = None,
    ) -> tuple[Floats, Floats]:  # fmt: skip
        """When each job begins and ends. `forecast` is asked as one arrives, by its place."""
        dispatcher = Dispatcher(ORDERS[order], ROUTERS["lpp"], [self.slots] * self.replicas)
        servers, (began, ended) = (
            [_Server(self.speed) for _ in range(self.replicas)],
            np.zeros((2, len(jobs))),
        )
        arrived = 0
        while True:
            first = min(servers, key=_Server.next_end)
            if arrived < len(jobs) and (now := times[arrived]) < first.next_end():
                job = jobs[arrived]
                request = Request(
                    arrived, text_tokens(job.chat), job.limit, forecast=forecast(arrived)
                )
                dispatcher.add(request, now)
                arrived += 1
            elif (now := first.next_end()) < inf:
                request = first.end(now)
                ended[request.id], job = now, jobs[request.id]
                dispatcher.finished(request, job.length, now)
                if learner:
                    learner.ended(request.id, job.length, job.cut)
                    while learner.learn_one():
                        pass
            else:
                return began, ended
            for server, request in dispatcher.dispatch(now):
                began[request.id] = now
                dispatcher.started(request, now)
                servers[server].begin(request, self.speed.tokens(jobs[request.id], self.slots), now)
                if learner:
                    learner.began(request.id)


class _Server:
    """All of its answers get a token in each step, so one count of steps serves for them all."""

    def __init__(self, speed: Speed) -> None:
        self._speed, self._steps, self._time = speed, 0.0, 0.0
        self._running: list[tuple[float, int, Request]] = []  # by the step at which each ends

    def begin(self, request: Request, tokens: float, now: float) -> None:
        self._advance(now)
        heappush(self._running, (self._steps + tokens, request.id, request))

    def next_end(self) -> float:
        if not self._running:
            return inf
        return self._time + (self._running[0][0] - self._steps) * self._speed.pace(
            len(self._running)
        )

    def end(self, now: float) -> Request:
        self._advance(now)
        return heappop(self._running)[2]

    def _advance(self, now: float) -> None:
        if self._running:
            self._steps += (now - self._time) / self._speed.pace(len(self._running))
        self._time = now
