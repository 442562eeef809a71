"""A job watched step by step: what each request was doing, and how long the steps took."""

from collections import defaultdict

from lpp.engine import Work
from lpp.engine.backends import Backend, Watcher
from lpp.scheduling import Request, Step


class Recorder(Watcher):
    """`watch` gives it its backend, and is what `Bench.serve` takes."""

    def __init__(self) -> None:
        # By request: what its tokens were, and when they began and ended.
        self.spans: dict[int, list[tuple[str, float, float]]] = defaultdict(list)
        self.step_seconds: dict[int, list[float]] = defaultdict(list)  # by position
        self._generated: dict[int, int] = {}
        self._ended: float | None = None

    def watch(self, backend: Backend) -> "Recorder":
        self.backend = backend
        return self

    def run(self, step: Step, until: float) -> tuple[list[int], Work]:
        step.horizon = 1  # or simulation would take many steps as one
        # From the end of the last step, so that the core's own time counts and leaves no gaps.
        began = self.now() if self._ended is None else self._ended
        result = self.backend.run(step, until)
        self._ended = self.now()
        if position := step.requests[0].generated:
            self.step_seconds[position].append(self._ended - began)
        for request in step.requests:
            self._note(request, began, self._ended)
        return result

    def _note(self, request: Request, began: float, ended: float) -> None:
        spans = self.spans[request.id]
        if request.generated < self._generated.get(request.id, 0):  # it was started again
            spans[:] = [("discarded", start, end) for _, start, end in spans]
        self._generated[request.id] = request.generated
        kind = "wasted" if request.finish_reason else "useful"
        if spans and spans[-1][0] == kind and spans[-1][2] == began:
            began = spans.pop()[1]
        spans.append((kind, began, ended))
