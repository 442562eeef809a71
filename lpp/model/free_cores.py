"""Keeps a step to the cores that other processes leave."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_WINDOW_S = 0.1  # the system counts time in hundredths of a second, so less would be mostly noise
_TOLERATED = 0.45  # of a core; a neighbour that takes more stalls a thread for longer than it helps


class FreeCores:
    """A step's threads meet hundreds of times. If one of them shares its core, the rest wait."""

    def __init__(self) -> None:
        process = psutil.Process()
        self._cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
        self._last, self._free = self._sample(), torch.get_num_threads()

    @contextmanager
    def only(self) -> Iterator[None]:
        if time.monotonic() - self._last[0] > _WINDOW_S:
            (began, had), (now, have) = self._last, self._sample()
            self._last = now, have
            self._free = max(1, int((have - had) / (now - began) + _TOLERATED))
        if self._free >= (most := torch.get_num_threads()):
            yield
            return
        torch.set_num_threads(self._free)
        try:
            yield
        finally:
            torch.set_num_threads(most)

    def _sample(self) -> tuple[float, float]:
        """The time, and the seconds for which our cores have been ours for the taking."""
        times = psutil.cpu_times(percpu=True)
        own = [times[core] for core in self._cores or range(len(times)) if core < len(times)]
        idle = sum(t.idle + getattr(t, "iowait", 0) + getattr(t, "steal", 0) for t in own)
        return time.monotonic(), idle + time.process_time()
