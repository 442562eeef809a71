"""An output file that takes rows in any order, writes them in input order, and can be resumed."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from lpp.commands.journal import Journal
from lpp.errors import UserError


class OutputFile:
    """A row is safe once `add` has put it in the journal; the file follows as gaps close."""

    def __init__(self, file: BinaryIO, journal: Journal) -> None:
        self._file, self.journal = file, journal
        self._end = 0, 0  # rows and bytes in the file, set together so Ctrl-C cannot part them
        self._next_flush = 0.0

    def add(self, row: int, line: bytes, tags: list[str], error: str | None) -> None:
        self.journal.add(row, line, tags, error)
        if time.monotonic() >= self._next_flush:
            self.flush()

    def flush(self) -> None:
        rows, size = self._end
        if not self.journal.holds(rows):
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


def job_files(output: Path) -> list[Path]:
    """The output, its journal, and what SQLite keeps beside that."""
    path, endings = output.resolve(), ("", ".journal", ".journal-wal", ".journal-journal")
    return [path.with_name(path.name + ending) for ending in endings]


@contextmanager
def open_output(path: Path, settings: dict[str, Any]) -> Iterator[OutputFile]:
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
        existed = path.exists()
        if not existed or not len(journal):
            if _has_data(path):
                raise foreign
            journal.restart(settings)
        elif changed := _changes(journal.settings, json.loads(json.dumps(settings))):
            raise UserError(
                f"{path} is from a job with {changed}; run that job's command to resume, choose "
                "another output name, or delete the file to start again"
            )
        if not existed:
            path.touch()
        try:
            with path.open("r+b") as file:
                output = OutputFile(file, journal)
                output.resume()
                try:
                    yield output
                finally:
                    output.flush()
            journal.compact()
        finally:
            if not existed and not len(journal):  # as when the model could not be loaded
                path.unlink(missing_ok=True)
                journal.close()
                beside.unlink(missing_ok=True)


def _has_data(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    """The first difference, in words. Options are shown; the rest are only checksums."""
    for key, value in new.items():
        if old.get(key) != value:
            if key.startswith("--"):
                return f"{key} {old.get(key)!r:.60}, not {value!r:.60}"
            return f"another {key}"
    return ""


def _is_torn(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return line.startswith(b"{")
    return False
