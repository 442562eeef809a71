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
        every = range(psutil.cpu_count() or 1)
        self._cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else every
        self._last, self._free = self._sample(), torch.get_num_threads()

    @contextmanager
    def only(self) -> Iterator[None]:
        if time.monotonic() - self._last[0] > _WINDOW_S:
            (began, before), (now, used) = self._last, self._sample()
            taken, self._last = (used - before) / (now - began), (now, used)
            self._free = max(1, int(len(self._cores) - taken + _TOLERATED))
        if self._free >= (most := torch.get_num_threads()):
            yield
            return
        torch.set_num_threads(self._free)
        try:
            yield
        finally:
            torch.set_num_threads(most)

    def _sample(self) -> tuple[float, float]:
        """The time, and the seconds that other processes have spent on our cores."""
        times = psutil.cpu_times(percpu=True)
        own = (times[core] for core in self._cores if core < len(times))
        busy = sum(t.user + t.system + getattr(t, "nice", 0) for t in own)
        return time.monotonic(), busy - time.process_time()
