"""How many compute threads a CPU gets, and which Python thread has them."""

import ctypes
import os
from contextlib import suppress
from functools import cache

_SOFT_PAUSE = 1


@cache
def fit_threads() -> None:
    """To the affinity and a container's quota, unless the user has chosen. torch sees the host."""
    if "OMP_NUM_THREADS" not in os.environ:
        import torch
        from joblib import cpu_count

        torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))


def release_threads() -> None:
    """End the OpenMP threads that this thread has started. They start again when it needs them.

    Each thread that computes gets a team of its own. With more threads alive than there are cores,
    OpenMP sleeps between kernels, which more than doubles the time of a small step.
    """
    with suppress(AttributeError, OSError, TypeError):  # this process has no OpenMP
        ctypes.CDLL(None).omp_pause_resource_all(_SOFT_PAUSE)
