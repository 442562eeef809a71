"""The OpenMP threads that compute a step on a CPU."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

_SOFT_PAUSE = 1
_WINDOW_S = 0.1  # the system counts time in hundredths of a second, so less would be mostly noise
_TOLERATED = 0.45  # of a core; a neighbour that takes more stalls a thread for longer than it helps


def release_threads() -> None:
    """End the OpenMP threads that this thread has started. They start again when it needs them.

    Each thread that computes gets a team of its own. With more threads alive than there are cores,
    OpenMP sleeps between kernels, which more than doubles the time of a small step.
    """
    if openmp := _openmp():
        openmp.omp_pause_resource_all(_SOFT_PAUSE)


class FreeCores:
    """Keeps a step to the cores that other processes leave.

    A step's threads meet hundreds of times. If one of them shares its core, all the rest wait.
    """

    def __init__(self) -> None:
        self._openmp, process = _openmp(), psutil.Process()
        self._cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
        self._last, self._free = self._sample(), psutil.cpu_count() or 1

    @contextmanager
    def only(self) -> Iterator[None]:
        if not self._openmp or (most := self._openmp.omp_get_max_threads()) == 1:
            yield
            return
        if time.monotonic() - self._last[0] > _WINDOW_S:
            (began, had), (now, have) = self._last, self._sample()
            self._last, self._free = (
                (now, have),
                max(1, int((have - had) / (now - began) + _TOLERATED)),
            )
        self._openmp.omp_set_num_threads(min(most, self._free))
        try:
            yield
        finally:
            self._openmp.omp_set_num_threads(most)

    def _sample(self) -> tuple[float, float]:
        """The time, and the seconds for which our cores have been idle or ours."""
        times = psutil.cpu_times(percpu=True)
        own = [times[core] for core in self._cores or range(len(times)) if core < len(times)]
        idle = sum(t.idle + getattr(t, "iowait", 0) + getattr(t, "steal", 0) + t.nice for t in own)
        return time.monotonic(), idle + time.process_time()


def _openmp() -> Any:
    """The library that torch has loaded, if any."""
    with suppress(AttributeError, OSError, TypeError):
        if (library := ctypes.CDLL(None)).omp_pause_resource_all:
            return library
