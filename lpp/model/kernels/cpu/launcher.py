"""Runs kernels at once, or records them to be run later."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lpp.model.kernels.cpu.program import Argument, Program, start_threads

_HUGE_PAGE = 2 << 20


def aligned_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """On huge pages where the system offers them, which it commits only as they are used."""
    size = math.prod(shape) * dtype.itemsize
    slack = _HUGE_PAGE if size >= _HUGE_PAGE // 8 else 64
    memory = np.empty(size + 2 * slack, np.uint8)  # NumPy asks for huge pages from 4 MiB on
    start = -memory.ctypes.data % slack
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


class Launcher:
    def __init__(self) -> None:
        start_threads()
        self._program: Program | None = None
        self._buffers: list[Tensor] = []
        self._taken = 0

    def __call__(
        self, kernel: Callable[..., None], rows: int, *arguments: Argument, scratch: int = 0
    ) -> None:
        program = self._program or Program()
        program.add(kernel, *arguments, scratch=scratch)
        if not self._program:
            program.run(rows)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if not self._program:
            return torch.empty(shape, dtype=dtype)
        if self._taken == len(self._buffers):
            self._buffers.append(aligned_empty(shape, dtype))
        self._taken += 1
        assert self._buffers[self._taken - 1].shape == shape
        return self._buffers[self._taken - 1]

    @contextmanager
    def recording(self) -> Iterator[Program]:
        self._program = Program()
        try:
            yield self._program
        finally:
            self._program, self._buffers, self._taken = None, [], 0

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """Buffers taken in here are handed out again, while they are still in the CPU's cache."""
        taken = self._taken
        yield
        self._taken = taken
