"""What both commands share: check the input, answer the rows still missing, and report."""

import hashlib
import sqlite3
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lpp.commands import exports, first_format
from lpp.commands.journal import Done, Journal
from lpp.commands.output import Destination, checksum, job_files, open_output
from lpp.data.files import InputRow, rows_of
from lpp.data.json_text import dumps
from lpp.data.shapes import Shape
from lpp.data.source import Source
from lpp.data.tables import free_name
from lpp.data.template import Template
from lpp.errors import UserError

STOPPED, ROWS_IN_ERROR, INTERRUPTED = 1, 3, 130  # exit statuses
SHORT_OF_MEMORY = "memory"  # the tag of a row that every later run tries again

Rows = Iterator[tuple[int, InputRow]]  # each with its place in the input
# Whether a row's line from a journal of format 1 is what the command would write now.
Stands = Callable[[InputRow, bytes], bool]


@dataclass(frozen=True, slots=True)
class Result:
    index: int
    row: InputRow
    record: dict[str, Any]  # its line of the output
    error: str | None = None
    tags: list[str] = field(default_factory=list)  # what the summary counts it under
    tokens: int = 0


def extended(row: InputRow, added: dict[str, Any], error: str | None) -> dict[str, Any]:
    """The row's own fields and then `added`. Its own make way, as `input_NAME`, where they meet."""
    ours = {*added, "error"}
    taken, record = ours | row.fields.keys(), {}
    for name, value in row.fields.items():
        name = free_name(name, taken, "input_{}") if name in ours else name
        record[name] = value
    return record | added | ({"error": error} if error else {})


class FileJob:
    """Made before any model loads, so that a bad file is refused at once."""

    def __init__(self, args: Namespace, raw: bool = False) -> None:
        source, output = args.input, args.output
        if output.exists() and not output.is_file():
            raise UserError(f"{output} is not a regular file; give a file name, such as out.jsonl")
        if output.exists() and source.exists() and output.samefile(source):
            raise UserError(f"{output} is the input; choose another output name")
        self.source, self.output = Source(source, args.encoding, args.sheet), output
        template = None if args.template is None else Template(args.template)
        self.shape = Shape(args.column, template, raw)
        self._options = {
            f"--{n}": getattr(args, n) for n in ("column", "template", "encoding", "sheet")
        }
        self.total, names, used = 0, set[str](), dict[str, None]()
        rivals: list[str] = []
        for row in rows_of(self.source, self.shape):
            self.total += 1
            rivals = rivals or self.shape.rivals(row.fields)
            used |= dict.fromkeys(row.columns)
            names |= row.fields.keys() if exports.is_table(output) else set()
        if not job_files(output)[1].exists():  # a job that has begun may end
            exports.check(output, self.total, len(names))
        if rivals:
            _say(f"Of {' and '.join(rivals)}, the first is the prompt; --column chooses another.")
        if used:
            _say(f"Beside the prompt, these columns apply to their rows: {', '.join(used)}.")
        self._checksum = checksum(source)

    def run(
        self,
        settings: dict[str, Any],
        answer: Callable[[Rows], Iterator[Result]],
        counted: dict[str, str],
        stands: Stands = lambda *_: True,
    ) -> int:
        """Return the exit status. `answer` loads its model when called, and may yield in any order.

        `counted` gives the summary's words for each tag.
        """
        settings = {"input file": self._checksum, **settings, **self._options}
        again = "run the same command to go on"
        try:
            with open_output(self.output, settings) as output:
                journal = output.journal
                if len(journal):
                    self._review(output, stands)
                kept = len(journal)
                try:
                    if kept < self.total:
                        self._fill(output, answer(self._missing(journal)), kept)
                    notes = output.finish()
                except KeyboardInterrupt:
                    _say(f"Interrupted with {len(journal)} of {self.total} rows kept; {again}.")
                    return INTERRUPTED
                tags, errors = journal.tags(), journal.errors(limit=3)
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorname", None) in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                raise UserError(
                    f"the journal {job_files(self.output)[1]} is damaged, so this job cannot go "
                    "on; its output is left as it is, so choose another output name"
                ) from error
            _say(
                f"lpp: error: stopped while writing {self.output}: {error}. Finished rows are "
                f"kept; free some space or put that right, and {again}"
            )
            return STOPPED
        counts = (f"{tags[tag]} {words}" for tag, words in {**counted, "error": "in error"}.items())
        _say(f"Wrote {self.total} rows to {self.output}: {', '.join(counts)}.")
        if short := tags[SHORT_OF_MEMORY]:
            notes.append(f"{short} were cut or refused for lack of memory; run again with more.")
        for message in (*errors, *notes):
            _say(f"  {message}")
        return ROWS_IN_ERROR if errors else 0

    def _review(self, output: Destination, stands: Stands) -> None:
        """Keep only the finished rows that answer this input as it is now read."""
        journal, reread, retried = output.journal, 0, 0
        for index, row in enumerate(rows_of(self.source, self.shape)):
            if not (done := journal.get(index)):
                continue
            asked = _digest(row)
            if done.asked == asked and SHORT_OF_MEMORY not in done.tags:
                continue
            output.recall()
            if done.asked is None and self._still_stands(row, done, journal.line(index), stands):
                journal.confirm(index, asked)
                continue
            journal.forget(index)
            if done.asked == asked or done.error:
                retried += 1
            else:
                reread += 1
        if journal.reaches(self.total):
            output.recall()
        journal.forget_from(self.total)
        _say(f"Kept {len(journal)} of {self.total} rows from an earlier run of this job.")
        if reread:
            _say(f"{reread} rows are now read differently than they were, and are answered again.")
        if retried:
            _say(f"{retried} rows were in error or lacked memory, and are tried again.")

    def _still_stands(self, row: InputRow, done: Done, line: bytes | None, stands: Stands) -> bool:
        if row.error and done.error:
            return done.error == _located(row, row.error)
        alike = line and not done.error and first_format.read_alike(row, line, self.shape.column)
        return bool(alike and line and stands(row, line))

    def _missing(self, journal: Journal) -> Rows:
        changed = UserError(
            f"{self.source.path} changed during the job; put it back and run the same command to "
            "go on, or choose another output name"
        )
        try:
            for index, row in enumerate(rows_of(self.source, self.shape)):
                if index not in journal:
                    yield index, row
        except UserError as error:
            raise changed from error  # it was read once with no fault
        if checksum(self.source.path) != self._checksum:
            raise changed

    def _fill(self, output: Destination, results: Iterator[Result], kept: int) -> None:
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
                error = result.error and _located(result.row, result.error)
                tags = [*result.tags, "error"] if error else result.tags
                output.add(result.index, line, Done(tags, error, _digest(result.row)))
                if tokens := tokens + result.tokens:
                    speed = tokens / max(bar.format_dict["elapsed"], 1e-3)
                    bar.set_postfix_str(f"{speed:.0f} tokens/s", refresh=False)
                bar.update()


def _located(row: InputRow, error: str) -> str:
    return f"line {row.line}: {error}"


def _digest(row: InputRow) -> str:
    asked = dumps([row.fields, row.prompt, row.settings]).encode(errors="backslashreplace")
    return hashlib.blake2b(asked, digest_size=8).hexdigest()


def _say(message: str) -> None:
    print(message, file=sys.stderr)
