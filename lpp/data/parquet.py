"""Parquet, read a row at a time."""

from lpp.data.json_text import deeper_than, dumps
from lpp.data.source import Source
from lpp.data.text_files import MAX_DEPTH, MAX_ROW, TOO_DEEP, TOO_LARGE, Values
from lpp.errors import UserError


def read_parquet(source: Source) -> Values:
    import pyarrow
    import pyarrow.parquet

    try:
        with source.path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if deeper_than(row, MAX_DEPTH):
                    raise UserError(f"row {number}: {TOO_DEEP}")
                if len(dumps(row)) > MAX_ROW:
                    raise UserError(f"row {number}: {TOO_LARGE}")
                yield number, row
    except (pyarrow.ArrowException, UnicodeError, OverflowError) as error:
        raise UserError(f"not readable as Parquet: {error}") from error
