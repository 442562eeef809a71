"""CUDA graphs for decode steps, whose kernels are too short to launch one by one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpp.model.batch import Batch, index_arrays
from lpp.model.kernels.plain import Kernels
from lpp.model.paged import PagedModel
from lpp.scheduling import Request, Step
from lpp.scheduling.blocks import BLOCK_SIZE

MAX_ROWS = 1024
MAX_BLOCKS = 1 << 18  # in all of a step's block tables together


class DecodeInputs:
    """Decode batches that always lie at the same addresses, as a graph needs."""

    def __init__(self, device: torch.device) -> None:
        self._buffer = torch.zeros(6 * MAX_ROWS + MAX_BLOCKS + 1, dtype=torch.int64, device=device)
        self._rows = torch.arange(MAX_ROWS, device=device)

    def fill(self, step: Step, rows: int, scratch: int) -> Batch:
        """`step` padded to `rows`. A padding row is one token alone in the `scratch` block."""
        tokens, positions, slots, tables, tiles, _, _ = index_arrays(step, 1)
        real = len(tokens)
        columns = np.zeros((3, rows), np.int64)
        columns[:, :real] = tokens, positions, slots
        columns[2, real:] = scratch * BLOCK_SIZE
        padding = np.array([(row, 1, len(tables)) for row in range(real, rows)], np.int64)
        host = np.concatenate([columns.ravel(), tiles.ravel(), padding.ravel(), tables, [scratch]])
        self._buffer[: len(host)].copy_(torch.from_numpy(host))

        on_device = self._buffer[: 3 * rows].view(3, rows)
        return Batch(
            tokens=on_device[0],
            positions=on_device[1],
            slots=on_device[2],
            tiles=self._buffer[3 * rows : 6 * rows].view(rows, 3),
            tables=self._buffer[6 * rows :],
            copies=self._buffer[:0].view(0, 2),
            last=self._rows[:rows],
        )


class GraphedModel(PagedModel):
    """Holds a graph for each padded batch size."""

    def __init__(self, model: Any, kernels: Kernels, kv_tokens: int) -> None:
        super().__init__(model, kernels, kv_tokens)
        self._inputs = DecodeInputs(self.device)
        self.resize(kv_tokens)

    def resize(self, kv_tokens: int) -> None:
        super().resize(kv_tokens)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._memory = torch.cuda.graph_pool_handle()

    @torch.inference_mode()
    def prepare(self, rows: int) -> None:
        idle = Request(0, [0], 1, blocks=[self.cache.scratch])
        # The largest first, so that the others fit in the memory that it took.
        for size in sorted({_padded(n) for n in range(1, min(rows, MAX_ROWS) + 1)}, reverse=True):
            self._replay(Step([idle], [1]), size)

    def __call__(self, step: Step) -> Tensor:
        real = len(step.requests)
        if (
            step.copies
            or real > MAX_ROWS
            or any(r.pending > 1 or not r.generated for r in step.requests)
            or sum(len(request.blocks) for request in step.requests) > MAX_BLOCKS
        ):
            return super().__call__(step)
        return self._replay(step, _padded(real))[:real]

    def _replay(self, step: Step, rows: int) -> Tensor:
        batch = self._inputs.fill(step, rows, self.cache.scratch)
        if rows not in self._graphs:
            self.forward(batch)  # compiles the kernels and allocates the cache, outside the graph
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._memory):
                logits = self.forward(batch)
            self._graphs[rows] = graph, logits
        graph, logits = self._graphs[rows]
        graph.replay()
        return logits


def _padded(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 32) * 32
