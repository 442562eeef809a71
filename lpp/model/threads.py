"""Hands a CPU's compute threads from one Python thread to another."""

import ctypes
from contextlib import suppress

_SOFT_PAUSE = 1


def release_threads() -> None:
    """End the OpenMP threads that this thread has started. They start again when it needs them.

    Each thread that computes gets a team of its own. With more threads alive than there are cores,
    OpenMP sleeps between kernels, which more than doubles the time of a small step.
    """
    with suppress(AttributeError, OSError, TypeError):  # this process has no OpenMP
        ctypes.CDLL(None).omp_pause_resource_all(_SOFT_PAUSE)
