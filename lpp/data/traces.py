"""Request traces: Mooncake's JSON Lines, and Azure's CSV. Neither has any text."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, ValidationError

from lpp.data.files import reading, values_of
from lpp.data.shapes import Shape
from lpp.data.source import Source
from lpp.data.text_files import BadLine
from lpp.errors import UserError, describe
from lpp.settings import NonNegative

HASH_BLOCK = 512  # prompt tokens for each of Mooncake's hash ids

_FIELDS = (
    "Mooncake's fields are timestamp, input_length, output_length and hash_ids, "
    "and Azure's are TIMESTAMP, ContextTokens and GeneratedTokens"
)
_Tokens = Annotated[
    int,
    Field(ge=0, le=100_000_000),
    BeforeValidator(lambda cell: float(cell) if isinstance(cell, str) else cell),  # as in 1.2E+03
]


class TraceRow(NamedTuple):
    time: float  # in seconds
    input: int
    output: int
    hashes: tuple[int, ...] = ()  # equal ids are equal blocks of the prompt


class _Mooncake(BaseModel):
    timestamp: NonNegative  # in milliseconds
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: tuple[NonNegativeInt, ...]

    def row(self) -> TraceRow:
        if len(self.hash_ids) > self.input_length // HASH_BLOCK + 1:
            raise UserError(f"there are more hash_ids than one for every {HASH_BLOCK} input tokens")
        return TraceRow(self.timestamp / 1e3, self.input_length, self.output_length, self.hash_ids)


class _Azure(BaseModel):
    timestamp: datetime
    contexttokens: _Tokens
    generatedtokens: _Tokens

    def row(self) -> TraceRow:
        time = self.timestamp.replace(tzinfo=self.timestamp.tzinfo or UTC).timestamp()
        return TraceRow(time, self.contexttokens, self.generatedtokens)


def read_trace(path: Path) -> list[TraceRow]:
    """Its requests in order of time. The names of its fields say which kind it is."""
    try:
        with reading(path):
            rows = sorted(_rows(path), key=lambda row: row.time)
    except UserError as error:
        # The readers' advice is about files of prompts.
        raise UserError(str(error).partition("; rename the prompts")[0]) from error
    if not rows or rows[0].time == rows[-1].time:
        raise UserError(f"{path}: a trace needs requests at two or more different times")
    return rows


def _rows(path: Path) -> Iterator[TraceRow]:
    for line, value in values_of(Source(path), Shape("TIMESTAMP")):
        if not isinstance(value, dict):
            raise BadLine(line, "a request must be an object with a timestamp")
        fields = {name.strip().lower(): item for name, item in value.items()}
        kind = _Azure if fields.keys() & {"contexttokens", "generatedtokens"} else _Mooncake
        if missing := [name for name in kind.model_fields if name not in fields]:
            raise BadLine(line, f"it has no {missing[0]}; {_FIELDS}")
        try:
            yield kind.model_validate(fields).row()
        except ValidationError as error:
            raise BadLine(line, describe(error)) from error
        except UserError as error:
            raise BadLine(line, str(error)) from error
