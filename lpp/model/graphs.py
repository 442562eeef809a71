"""CUDA graphs for decode steps, whose kernels are too short to launch one by one."""

from typing import Any

import torch
from torch import Tensor

from lpp.model.batch import Batch, index_lists
from lpp.model.kernels.plain import Kernels
from lpp.model.paged import PagedModel
from lpp.scheduling import Request, Step
from lpp.scheduling.blocks import BLOCK_SIZE

MAX_ROWS = 1024
MAX_BLOCKS = 1 << 18  # in all of a step's block tables together


class DecodeInputs:
    """Decode batches that always lie at the same addresses, as a graph needs."""

    def __init__(self, device: torch.device) -> None:
        self._buffer = torch.zeros(7 * MAX_ROWS + MAX_BLOCKS + 1, dtype=torch.int64, device=device)

    def fill(self, step: Step, rows: int, scratch: int) -> Batch:
        """`step` padded to `rows`. A padding row is one token alone in the `scratch` block."""
        fields = tokens, positions, slots, tiles, _, last, tables = index_lists(step, 1)
        for row in range(len(tokens), rows):
            tiles += row, 1, len(tables)
            for field, value in ((tokens, 0), (positions, 0), (slots, scratch * BLOCK_SIZE)):
                field.append(value)
        tables.append(scratch)
        last[:] = range(rows)
        host = Batch.joined(fields, torch.device("cpu"))
        self._buffer[: len(host.indices)].copy_(host.indices)
        # Only the last field, the tables, differs in length between steps of as many rows.
        return Batch(self._buffer, [*host.starts[:-1], len(self._buffer)], host.longest)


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
