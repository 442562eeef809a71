"""Plain text, JSON Lines and JSON, read a row at a time, and the limits on any row."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from lpp.data.json_text import DECODER, deeper_than
from lpp.data.source import Source
from lpp.errors import UserError

MAX_ROW = 4_000_000  # characters
MAX_DEPTH = 64
TOO_LARGE = f"a row may have at most {MAX_ROW:,} characters"
TOO_DEEP = f"a row may be nested at most {MAX_DEPTH} levels deep"

# Each value with the number of the line on which it starts.
Values = Iterator[tuple[int, Any]]

_UNDECODED = re.compile("[\udc80-\udcff]")
_ARRAY_OF_ROWS = re.compile(r'\[\s*\{(?!.*"(role|from)"\s*:)', re.IGNORECASE)  # and not a chat
_SPACE = re.compile(r"\s*")


class BadLine(UserError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def lines(source: Source) -> Iterator[str]:
    with source.text() as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 2), ""), 1):
            _check_encoding(line, number, file)
            if len(line) - line.endswith("\n") > MAX_ROW:
                raise BadLine(number, TOO_LARGE)
            yield line


def read_text(source: Source) -> Values:
    return ((n, line.removesuffix("\n")) for n, line in enumerate(lines(source), 1) if line.strip())


def read_json_lines(source: Source) -> Values:
    for number, line in read_text(source):
        line = line.strip()
        if line == "[" or _ARRAY_OF_ROWS.match(line):
            raise BadLine(number, "this is a JSON array, not JSON Lines; end the name in .json")
        value, end = _decode(line, 0, number)
        if end < len(line):
            raise BadLine(number, f"not valid JSON: extra text at column {end + 1}")
        yield number, value


def read_json(source: Source) -> Values:
    """The items of one array, or values one after another, as in JSON Lines."""
    with source.text() as file:
        text = _Cursor(file)
        array = text.skip("[")
        while not (text.skip("]") if array else text.ended()):
            yield text.line, text.value()
            if array and not text.skip(",") and text.next != "]":
                raise BadLine(text.line, "not valid JSON: expecting ',' or ']'")
        if not text.ended():
            raise BadLine(text.line, "not valid JSON: extra text after the array")


class _Cursor:
    """A place in a file, past white space, with a whole row's worth of text ahead in memory."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self.line = file, "", 0, 1
        self._move(0)

    @property
    def next(self) -> str:
        return self._text[self._at : self._at + 1]

    def ended(self) -> bool:
        return not self.next

    def skip(self, sign: str) -> bool:
        if found := self.next == sign:
            self._move(self._at + 1)
        return found

    def value(self) -> Any:
        value, end = _decode(self._text, self._at, self.line)
        self._move(end)
        return value

    def _move(self, to: int) -> None:
        while True:
            self.line += self._text.count("\n", self._at, to)
            self._at = to
            if len(self._text) - to < MAX_ROW + 100 and (more := self._file.read(2 * MAX_ROW)):
                self._text, self._at = self._text[to:] + more, 0
                _check_encoding(self._text, self.line, self._file)
            to = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if to == self._at:
                return


def _decode(text: str, start: int, line: int) -> tuple[Any, int]:
    try:
        value, end = DECODER.raw_decode(text, start)
    except RecursionError:
        raise BadLine(line, TOO_DEEP) from None
    except json.JSONDecodeError as error:
        # A string that is still open at the end of the text is reported where it starts.
        reached = len(text) if error.msg.startswith("Unterminated") else error.pos
        if reached - start > MAX_ROW:
            raise BadLine(line, TOO_LARGE) from None
        cause = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadLine(line + text.count("\n", start, error.pos), cause) from None
    except ValueError:
        raise BadLine(line, "an integer has too many digits; put it in quotes") from None
    if end - start > MAX_ROW:
        raise BadLine(line, TOO_LARGE)
    if deeper_than(value, MAX_DEPTH):
        raise BadLine(line, TOO_DEEP)
    return value, end


def _check_encoding(text: str, line: int, file: TextIO) -> None:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        cause = f"not in {file.encoding}, as the rest is; save the whole file as UTF-8"
        raise BadLine(line + text.count("\n", 0, bad.start()), cause)
