"""An output file that takes rows in any order, writes them in input order, and can be resumed."""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from lpp.atomic import staged
from lpp.commands import exports
from lpp.commands.journal import Done, Journal
from lpp.errors import UserError


class OutputFile:
    """JSON Lines. A row is safe once it is in the journal, and the file follows as gaps close."""

    def __init__(self, file: BinaryIO, journal: Journal) -> None:
        self._file, self.journal = file, journal
        self._end = 0, 0  # rows and bytes in the file, set together so Ctrl-C cannot part them
        self._next_flush = 0.0

    def add(self, row: int, line: bytes, done: Done) -> None:
        self.journal.add(row, line, done)
        if time.monotonic() >= self._next_flush:
            self.flush()

    def recall(self) -> None:
        """Move the file's lines back to the journal, so that any of them can be replaced."""
        if self._end != (0, 0):
            self._file.seek(0)
            self.journal.hold(self._file)
            self._end = 0, 0
            self._file.truncate(0)

    def finish(self) -> list[str]:
        """Every row has been added. Returns what the user should know of the file."""
        return []

    def flush(self) -> None:
        rows, size = self._end
        if not self.journal.line(rows):
            return
        began = time.monotonic()
        # Even after a power cut, the file must have no line that the journal does not know.
        self.journal.sync()
        self._file.seek(size)
        for line in self.journal.lines(rows):
            rows, size = rows + 1, size + self._file.write(line)
        self._file.flush()
        os.fsync(self._file.fileno())
        self._end = rows, size
        self.journal.release(rows)
        # Waiting for the disk takes a hundredth of the time, however slow the disk is.
        self._next_flush = began + min(100 * (time.monotonic() - began), 10)

    def resume(self) -> None:
        """Go on after the lines that this job wrote, and refuse a file that has any others."""
        rows = size = 0
        for line in self._file:
            whole = line.endswith(b"\n")
            if whole and self.journal.wrote(rows, line):
                rows, size = rows + 1, size + len(line)
            elif whole or not (self.journal.wrote(rows, line + b"\n") or _is_torn(line)):
                raise UserError(
                    f"line {rows + 1} of {self._file.name} is not what this job wrote; remove "
                    "the lines from there on to resume, or choose another output name"
                )
        if self._file.tell() > size:
            self._file.truncate(size)
        self._end = rows, size
        self.journal.forget_lost(rows)


class TableFile:
    """CSV, Parquet or a workbook. Its rows stay in the journal, and it is written once all are."""

    def __init__(self, path: Path, journal: Journal) -> None:
        self._path, self.journal = path, journal

    def add(self, row: int, line: bytes, done: Done) -> None:
        self.journal.add(row, line, done)

    def recall(self) -> None:
        pass

    def finish(self) -> list[str]:
        self._refuse_others()  # one may have been saved there while the job ran
        with staged(self._path) as draft:
            notes = exports.write(lambda: self.journal.lines(0), draft, self._path.suffix)
            self.journal.exporting(checksum(draft))
        return notes

    def resume(self) -> None:
        if _has_data(self._path) and not self.journal.exports:
            # A job of format 1 wrote JSON Lines, whatever the name.
            with self._path.open("r+b") as file:
                lines = OutputFile(file, self.journal)
                lines.resume()
                lines.recall()
            self._path.unlink()
        self._refuse_others()
        self.journal.forget_lost(0)

    def _refuse_others(self) -> None:
        if _has_data(self._path) and checksum(self._path) not in self.journal.exports:
            raise UserError(
                f"{self._path} is not as this job wrote it; move it away to have it written "
                "again, or choose another output name"
            )


Destination = OutputFile | TableFile


def job_files(output: Path) -> list[Path]:
    """The output, its journal, and what SQLite keeps beside that."""
    path, endings = output.resolve(), ("", ".journal", ".journal-wal", ".journal-journal")
    return [path.with_name(path.name + ending) for ending in endings]


def begun_with(output: Path) -> dict[str, Any]:
    """The settings of the job that writing `output` would go on with, if there is one."""
    path, beside, *_ = job_files(output)
    if not beside.exists():
        return {}
    with suppress(sqlite3.Error), closing(Journal(beside)) as journal:  # the job reports damage
        unfinished_table = exports.is_table(path) and not journal.exports
        if len(journal) and (path.exists() or unfinished_table):
            return journal.settings
    return {}


@contextmanager
def open_output(path: Path, settings: dict[str, Any]) -> Iterator[Destination]:
    """`settings` names all that the rows depend on: only a job with the same ones may resume."""
    path, beside, *_ = job_files(path)
    foreign = UserError(
        f"{path} exists, and no journal shows that lpp wrote it; choose another output name, "
        "or delete it"
    )
    if _has_data(path) and not beside.exists():
        raise foreign
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(Journal(beside)) as journal:
        existed, is_table = path.exists(), exports.is_table(path)
        changed = _changes(journal.settings, json.loads(json.dumps(settings)))
        # An unfinished table is in the journal alone, so that its absence means nothing.
        deleted = not existed and (not is_table or (changed and journal.exports))
        if deleted or not len(journal):
            if _has_data(path):
                raise UserError(f"{foreign} ({beside} has no rows)")
            journal.restart(settings)
        elif changed:
            raise UserError(
                f"{path} is from a job with {changed}; run that job's command to resume, choose "
                f"another output name, or delete {path if existed else beside} to start again"
            )
        try:
            with _table(path, journal) if is_table else _lines(path, journal) as output:
                yield output
            journal.compact()
        finally:
            if not existed and not len(journal):  # as when the model could not be loaded
                path.unlink(missing_ok=True)
                journal.close()
                beside.unlink(missing_ok=True)


@contextmanager
def _lines(path: Path, journal: Journal) -> Iterator[Destination]:
    if not path.exists():
        path.touch()
    with path.open("r+b") as file:
        output = OutputFile(file, journal)
        output.resume()
        try:
            yield output
        finally:
            output.flush()


@contextmanager
def _table(path: Path, journal: Journal) -> Iterator[Destination]:
    output = TableFile(path, journal)
    output.resume()
    yield output


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has_data(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    """The first difference, in words. Options are shown; the rest are only checksums."""
    for key, value in new.items():
        if old.get(key) != value:
            if key.startswith("-"):
                return f"{key} {old.get(key)!r:.60}, not {value!r:.60}"
            return f"another {key}"
    return ""


def _is_torn(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return line.startswith(b"{")
    return False
