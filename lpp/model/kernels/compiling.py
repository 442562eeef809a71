"""Compiles the CPU kernels with Numba, and keeps them in a cache that mends itself."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import (
    CompileResultCacheImpl,
    FunctionCache,
    UserProvidedCacheLocator,
    UserWideCacheLocator,
)

from lpp.settings import cache_dir


@cache
def _private_folder() -> str:
    """The cache holds machine code that lpp will run, so no other user may write to it."""
    folder = cache_dir() / "kernels"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not hasattr(os, "getuid") or folder.stat().st_uid == os.getuid():
            folder.chmod(0o700)
            return str(folder)
    except OSError:
        pass
    scratch = tempfile.mkdtemp(prefix="lpp-kernels-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return scratch


class _PrivateLocator(UserWideCacheLocator):
    def get_cache_path(self) -> str:
        return str(Path(_private_folder()) / self.get_suitable_cache_subpath(self._py_file))


class _Files(CompileResultCacheImpl):
    """In `NUMBA_CACHE_DIR` if that is set. Numba would otherwise write into the package."""

    _locator_classes = (UserProvidedCacheLocator, _PrivateLocator)


class _Cache(FunctionCache):
    _impl_class = _Files

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except Exception:  # a damaged entry; with the index emptied, it is compiled and saved anew
            self.flush()
            return None


def kernel(**options: Any) -> Callable[[Any], Any]:
    """`numba.njit`, cached and free of the GIL."""

    def compiled(function: Any) -> Any:
        dispatcher = numba.njit(nogil=True, **options)(function)
        dispatcher._cache = _Cache(function)  # what `cache=True` does, with our class
        return dispatcher

    return compiled
