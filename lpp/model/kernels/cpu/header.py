"""How kernels find a step's `Batch`: through a header, whose own address never changes."""

from lpp.model.batch import COPIES, FIELDS, TILES, Batch

SIZE = FIELDS + 3
TILE_COUNT, COPY_COUNT, LONGEST = range(FIELDS, SIZE)  # these follow the address of each field


def of(batch: Batch) -> list[int]:
    first = batch.indices.data_ptr()
    addresses = [first + 8 * start for start in batch.starts[:FIELDS]]
    return [*addresses, batch.count(TILES) // 3, batch.count(COPIES) // 2, batch.longest]
