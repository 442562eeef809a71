"""CUDA graphs for all but the largest steps, whose kernels are too short to launch one by one."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lpp.model.batch import COPIES, LAST, TABLES, TOKENS, Batch, index_lists
from lpp.model.kernels.plain import Kernels
from lpp.model.paged import Attention, PagedModel
from lpp.model.torch_private import has_hooks
from lpp.scheduling import Request, Step
from lpp.scheduling.blocks import BLOCK_SIZE

MAX_TOKENS = 1024  # a larger step keeps the GPU busy for longer than its launches take
MAX_BLOCKS = 1 << 18  # in all of a step's block tables together
_TILE_ROWS = 16  # (token, query head) pairs; so few take one launch of attention


class GraphInputs:
    """Batches that always lie at the same addresses, as a graph needs."""

    def __init__(self, device: torch.device, tile: int) -> None:
        self._buffer = torch.zeros(
            9 * MAX_TOKENS + MAX_BLOCKS + 1, dtype=torch.int64, device=device
        )
        self._tile = tile

    def fill(self, fields: list[list[int]], size: int, scratch: int) -> Batch:
        """`fields` padded to `size` tokens. A padding token is alone in the `scratch` block."""
        tokens, positions, slots, tiles, copies, last, tables = fields
        for token in range(len(tokens), size):
            tiles += token, 1, len(tables)
        tables.append(scratch)
        slots += [scratch * BLOCK_SIZE] * (size - len(slots))
        for field, width in ((tokens, 1), (positions, 1), (tiles, 3), (copies, 2), (last, 1)):
            field += [0] * (width * size - len(field))
        host = Batch.joined(fields, torch.device("cpu"))
        self._buffer[: len(host.indices)].copy_(host.indices)
        # Only the last field, the tables, differs in length between steps of one size.
        starts = [*host.starts[:-1], len(self._buffer)]
        return replace(host, indices=self._buffer, starts=starts, tallest=self._tile)


class GraphedModel(PagedModel):
    """Holds a graph of the layers for each padded number of tokens."""

    def __init__(self, model: Any, kernels: Kernels, kv_tokens: int) -> None:
        super().__init__(model, kernels, kv_tokens)
        self._graph_tile = max(1, _TILE_ROWS // self._group)
        self._inputs = GraphInputs(self.device, self._graph_tile)
        self._stream = torch.cuda.Stream()
        self._layers = list(model.model.layers)
        self.resize(kv_tokens)

    def resize(self, kv_tokens: int) -> None:
        super().resize(kv_tokens)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._memory = torch.cuda.graph_pool_handle()

    @torch.inference_mode()
    def prepare(self, tokens: int) -> None:
        idle = Step([Request(0, [0], 1, blocks=[self.cache.scratch])], [1])
        # The largest first, so that the others fit in the memory that it took.
        for size in sorted({_padded(n + 1) for n in range(min(tokens, MAX_TOKENS))}, reverse=True):
            self._replay(index_lists(idle, 1), size)

    def __call__(self, step: Step) -> Tensor:
        if sum(step.counts) <= MAX_TOKENS and not has_hooks(self._layers):
            fields = index_lists(step, self._graph_tile)
            size = _padded(max(len(fields[TOKENS]), len(fields[COPIES]) // 2))
            if size <= MAX_TOKENS and len(fields[TABLES]) <= MAX_BLOCKS:
                return self._replay(fields, size)
        return super().__call__(step)

    def _replay(self, fields: list[list[int]], size: int) -> Tensor:
        wanted = len(fields[LAST])
        batch = self._inputs.fill(fields, size, self.cache.scratch)
        if size not in self._graphs:
            self._graphs[size] = self._captured(batch)
        graph, states = self._graphs[size]
        graph.replay()
        return self.model.lm_head(states[:wanted])  # outside, or each graph would hold logits

    def _captured(self, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        stream.wait_stream(torch.cuda.current_stream())
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator every time.
        with torch.cuda.stream(stream):
            self._states(batch)  # compiles the kernels and allocates the cache, outside the graph
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                states = self._states(batch)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph, states

    def _states(self, batch: Batch) -> Tensor:
        return self.model.model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            use_cache=False,
            lpp=Attention(self.cache, batch),
        ).last_hidden_state[0, batch.last]


def _padded(tokens: int) -> int:
    step = 16 if tokens <= 128 else 32
    return 1 << (tokens - 1).bit_length() if tokens <= 16 else -(-tokens // step) * step
