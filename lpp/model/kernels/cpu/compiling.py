"""Compiles the CPU kernels with Numba, and keeps them in a cache that mends itself."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserWideCacheLocator
from numba.core.ccallback import CFunc

from lpp.model import batch
from lpp.settings import cache_dir, digest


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


@cache
def _sources() -> str:
    """With the constants that they take from elsewhere."""
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(batch.__file__)]
    return digest([file.read_text() for file in files])


class _Locator(UserWideCacheLocator):
    """In `NUMBA_CACHE_DIR` if that is set. Numba would otherwise write into the package."""

    def get_cache_path(self) -> str:
        folder = numba.config.CACHE_DIR or _private_folder()
        return str(Path(folder) / self.get_suitable_cache_subpath(self._py_file))

    def get_source_stamp(self) -> str:
        """Numba looks only at a kernel's own file, and not at those that it calls."""
        return _sources()


class _Files(CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class _Cache(FunctionCache):
    _impl_class = _Files

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except Exception:  # a damaged entry; with the index emptied, it is compiled and saved anew
            self.flush()
            return None


inlined = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True)


def parallel(function: Any) -> Any:
    """For Python to call. It is free of the GIL."""
    dispatcher = numba.njit(nogil=True, parallel=True, error_model="numpy")(function)
    dispatcher._cache = _Cache(function)  # what `cache=True` does, with our class
    return dispatcher


def c_function(function: Any, arguments: tuple[Any, ...]) -> Any:
    """For compiled code to call at its `address`."""
    compiled: Any = CFunc(function, (arguments, numba.void), {}, {"error_model": "numpy"})
    compiled._cache = _Cache(function)
    compiled.compile()
    return compiled
