"""A step as index tensors, built once and read by every layer."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch

from lpp.scheduling import Step
from lpp.scheduling.blocks import BLOCK_SIZE

FIELDS = 7
TOKENS, POSITIONS, SLOTS, TILES, COPIES, LAST, TABLES = range(FIELDS)


def _field(index: int, *columns: int) -> Any:
    def view(batch: "Batch") -> torch.Tensor:
        flat = batch.indices[batch.starts[index] : batch.starts[index + 1]]
        return flat.unflatten(0, (len(flat) // columns[0], *columns)) if columns else flat

    return cached_property(view)


@dataclass
class Batch:
    """All requests' new tokens, end to end. A slot is `block * BLOCK_SIZE + offset`."""

    indices: torch.Tensor  # every field, end to end, so that a device gets them in one copy
    starts: list[int]  # of each field, and then the end
    longest: int  # the most keys that a token has
    tallest: int  # the most tokens in a tile

    tokens = _field(TOKENS)
    positions = _field(POSITIONS)
    slots = _field(SLOTS)  # where each token's key and value go
    # Attention's units of work: first token, tokens (of one request), start in `tables`.
    tiles = _field(TILES, 3)
    copies = _field(COPIES, 2)  # source slot, target slot
    last = _field(LAST)  # the tokens whose logits are needed: the sampled, and then the scored
    tables = _field(TABLES)  # every block table, end to end

    @classmethod
    def of(cls, step: Step, tile: int, device: torch.device) -> "Batch":
        """`tile` is the most tokens that the attention kernel takes in one unit of work."""
        return cls.joined(index_lists(step, tile), device)

    @classmethod
    def joined(cls, fields: list[list[int]], device: torch.device) -> "Batch":
        starts = [0, *accumulate(map(len, fields))]
        indices = torch.from_numpy(np.fromiter(chain(*fields), np.int64, starts[-1]))
        return cls(indices.to(device), starts, max(fields[POSITIONS]) + 1, max(fields[TILES][1::3]))

    def count(self, field: int) -> int:
        return self.starts[field + 1] - self.starts[field]


def index_lists(step: Step, tile: int) -> list[list[int]]:
    """The fields of `Batch`, each of them flat."""
    fields: list[list[int]] = [[] for _ in range(FIELDS)]
    tokens, positions, slots, tiles, copies, last, tables = fields
    origins = {}  # where each request's position 0 would be
    for request, count in zip(step.requests, step.counts, strict=True):
        blocks, own = request.blocks, range(request.computed, request.computed + count)
        for i in range(0, count, tile):
            tiles += len(tokens) + i, min(tile, count - i), len(tables)
        tokens += request.tokens[own.start : own.stop]
        positions += own
        slots += [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in own]
        tables += blocks
        if own.stop == len(request.tokens):
            last.append(len(tokens) - 1)
        origins[request] = len(tokens) - own.stop
    last += (origins[request] + at for request, places in step.scored() for at in places)

    # A copy of a copy reads the original, so that all can be made at once.
    sources: dict[int, int] = {}
    for source, target, count in step.copies:
        for i in range(count):
            slot = source * BLOCK_SIZE + i
            sources[target * BLOCK_SIZE + i] = sources.get(slot, slot)
    copies += (slot for target, source in sources.items() for slot in (source, target))
    return fields
