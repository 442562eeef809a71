"""Keeps Python's cycle collector out of the way."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS = 200_000  # between collections; the default is 700


@contextmanager
def seldom_collected() -> Iterator[None]:
    """Importing torch and simulating both make millions of objects and next to no cycles."""
    if (before := gc.get_threshold())[0] >= _ALLOCATIONS:  # another call will restore it
        yield
        return
    gc.set_threshold(_ALLOCATIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def whole_process() -> Iterator[None]:
    """For an entry point, which can also spare its exit a last walk over every object."""
    atexit.register(_before_exit)
    with seldom_collected():
        yield


def _before_exit() -> None:
    if "triton" in sys.modules:  # it prints a page about leaks unless its objects are collected
        gc.unfreeze()
    else:
        gc.freeze()
