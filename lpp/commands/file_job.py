"""What both commands share: check the input, answer the rows still missing, and report."""

import hashlib
import sqlite3
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lpp.commands.journal import Journal
from lpp.commands.output import OutputFile, open_output
from lpp.data.files import Row, read_rows
from lpp.data.json_text import dumps
from lpp.data.tables import free_name
from lpp.errors import UserError

STOPPED, ROWS_IN_ERROR, INTERRUPTED = 1, 3, 130  # exit statuses

Rows = Iterator[tuple[int, Row]]  # each with its place in the input


@dataclass(frozen=True, slots=True)
class Result:
    index: int
    row: Row
    record: dict[str, Any]  # its line of the output
    error: str | None = None
    tags: list[str] = field(default_factory=list)  # what the summary counts it under
    tokens: int = 0


def extended(row: Row, added: dict[str, Any], error: str | None) -> dict[str, Any]:
    """The row's own fields and then `added`. Its own make way, as `input_NAME`, where they meet."""
    ours = {*added, "error"}
    taken, record = ours | row.fields.keys(), {}
    for name, value in row.fields.items():
        name = free_name(name, taken, "input_{}") if name in ours else name
        record[name] = value
    return record | added | ({"error": error} if error else {})


class FileJob:
    """Made before any model loads, so that a bad file is refused at once."""

    def __init__(self, source: Path, output: Path, column: str | None) -> None:
        if output.exists() and not output.is_file():
            raise UserError(f"{output} is not a regular file; give a file name, such as out.jsonl")
        if output.exists() and source.exists() and output.samefile(source):
            raise UserError(f"{output} is the input; choose another output name")
        if output.suffix.lower() in (".csv", ".tsv", ".parquet"):
            raise UserError(f"the output is JSON Lines; call it {output.with_suffix('.jsonl')}")
        self.source, self.output, self.column = source, output, column
        self.total = sum(1 for _ in read_rows(source, column))
        self._checksum = checksum(source)

    def run(
        self,
        settings: dict[str, Any],
        answer: Callable[[Rows], Iterator[Result]],
        counted: dict[str, str],
    ) -> int:
        """Return the exit status. `answer` loads its model when called, and may yield in any order.

        `counted` gives the summary's words for each tag.
        """
        settings = {"input file": self._checksum, **settings, "--column": self.column}
        again = "run the same command to go on"
        try:
            with open_output(self.output, settings) as output:
                journal = output.journal
                if kept := len(journal):
                    _say(f"Kept {kept} of {self.total} rows from an earlier run of this job.")
                try:
                    if kept < self.total:
                        self._fill(output, answer(self._missing(journal)), kept)
                except KeyboardInterrupt:
                    _say(f"Interrupted with {len(journal)} of {self.total} rows kept; {again}.")
                    return INTERRUPTED
                tags, errors = journal.tags(), journal.errors(limit=3)
        except (OSError, sqlite3.Error) as error:
            _say(
                f"lpp: error: stopped while writing {self.output}: {error}. Finished rows are "
                f"kept; free some space or put that right, and {again}"
            )
            return STOPPED
        counts = (f"{tags[tag]} {words}" for tag, words in {**counted, "error": "in error"}.items())
        _say(f"Wrote {self.total} rows to {self.output}: {', '.join(counts)}.")
        for message in errors:
            _say(f"  {message}")
        return ROWS_IN_ERROR if errors else 0

    def _missing(self, journal: Journal) -> Rows:
        for index, row in enumerate(read_rows(self.source, self.column)):
            if index not in journal:
                yield index, row
        if checksum(self.source) != self._checksum:
            raise UserError(
                f"{self.source} changed during the job; delete {self.output} and start again"
            )

    def _fill(self, output: OutputFile, results: Iterator[Result], kept: int) -> None:
        from tqdm import tqdm

        interval = 0.2 if sys.stderr.isatty() else 30  # a log file needs few lines
        tokens = 0
        with tqdm(
            total=self.total, initial=kept, unit="row", smoothing=0, mininterval=interval,
            maxinterval=60, miniters=1,
        ) as bar:  # fmt: skip
            for result in results:
                # Half a surrogate pair goes back to being the JSON escape that it came as.
                line = f"{dumps(result.record)}\n".encode(errors="backslashreplace")
                error = result.error and f"line {result.row.line}: {result.error}"
                output.add(result.index, line, ["error"] if error else result.tags, error)
                if tokens := tokens + result.tokens:
                    speed = tokens / max(bar.format_dict["elapsed"], 1e-3)
                    bar.set_postfix_str(f"{speed:.0f} tokens/s", refresh=False)
                bar.update()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _say(message: str) -> None:
    print(message, file=sys.stderr)
