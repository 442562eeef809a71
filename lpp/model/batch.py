"""A step as index tensors, built once and read by every layer."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from lpp.scheduling import Step
from lpp.scheduling.blocks import BLOCK_SIZE

Indices = NDArray[np.int64]


@dataclass
class Batch:
    """All requests' new tokens, end to end. A slot is `block * BLOCK_SIZE + offset`."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # where each token's key and value go
    tables: torch.Tensor  # every block table, end to end
    # Attention's units of work, [n, 3]: first token, tokens (of one request), start in `tables`.
    tiles: torch.Tensor
    copies: torch.Tensor  # [n, 2]: source slot, target slot
    last: torch.Tensor  # the tokens whose logits are needed

    @classmethod
    def of(cls, step: Step, tile: int, device: torch.device) -> "Batch":
        """`tile` is the most tokens that the attention kernel takes in one unit of work."""
        arrays = index_arrays(step, tile)
        joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays])).to(device)
        parts = joined.split([array.size for array in arrays])
        return cls(*(part.view(array.shape) for part, array in zip(parts, arrays, strict=True)))

    @cached_property
    def arrays(self) -> tuple[Indices, ...]:
        """What the CPU attention kernel reads."""
        return tuple(
            t.numpy() for t in (self.positions, self.slots, self.tables, self.tiles, self.copies)
        )


def index_arrays(step: Step, tile: int) -> list[Indices]:
    """The fields of `Batch`, on the host."""
    tokens: list[int] = []
    positions: list[int] = []
    tiles: list[tuple[int, int, int]] = []
    starts, last, blocks = [], [], 0
    for request, count in zip(step.requests, step.counts, strict=True):
        begin, first = request.computed, len(tokens)
        tokens += request.tokens[begin : begin + count]
        positions += range(begin, begin + count)
        tiles += [(first + i, min(tile, count - i), blocks) for i in range(0, count, tile)]
        if count == request.pending:
            last.append(len(tokens) - 1)
        starts.append(blocks)
        blocks += len(request.blocks)

    tables = np.fromiter(chain.from_iterable(r.blocks for r in step.requests), np.int64, blocks)
    page, offset = np.divmod(positions, BLOCK_SIZE)
    slots = tables[np.repeat(starts, step.counts) + page] * BLOCK_SIZE + offset

    # A copy of a copy reads the original, so that all can be made at once.
    origins: dict[int, int] = {}
    for source, target, count in step.copies:
        for i in range(count):
            slot = source * BLOCK_SIZE + i
            origins[target * BLOCK_SIZE + i] = origins.get(slot, slot)
    copies = np.reshape([(source, target) for target, source in origins.items()], (-1, 2))
    return [
        np.asarray(a, np.int64) for a in (tokens, positions, slots, tables, tiles, copies, last)
    ]
