"""The record of a job's finished rows: a SQLite file, whose lock keeps other jobs out."""

import json
import sqlite3
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lpp.errors import UserError

FORMAT = 2
_APPLICATION = int.from_bytes(b"lppj")
# What takes a journal from each format to the next, starting from an empty file.
_MIGRATIONS = (
    f"""PRAGMA application_id = {_APPLICATION};
    CREATE TABLE job (settings TEXT);
    CREATE TABLE done (row INTEGER PRIMARY KEY, crc INTEGER, tags TEXT, error TEXT);
    CREATE TABLE held (row INTEGER PRIMARY KEY, line BLOB);""",
    """ALTER TABLE done ADD COLUMN asked TEXT;
    CREATE TABLE exports (checksum TEXT);""",
)


class Done(NamedTuple):
    """What is known of a finished row."""

    tags: list[str]
    error: str | None
    asked: str | None  # a digest of the input row as it was read; format 1 kept none


class Journal:
    """Every finished row has a checksum here, and its line is held until the output has it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._db = sqlite3.connect(path, timeout=0.2)
        try:
            self._claim()
        except BaseException:
            self._db.close()
            raise

    def _claim(self) -> None:
        foreign = UserError(
            f"{self.path} is not a journal of lpp's, or is damaged; choose another output name"
        )
        try:
            self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname == "SQLITE_BUSY":
                raise UserError(
                    f"another job is writing {self.path.with_suffix('')}; wait for it to end, "
                    "or choose another output name"
                ) from None
            raise foreign if error.sqlite_errorname == "SQLITE_NOTADB" else error from None
        if (
            self._value("PRAGMA schema_version")
            and self._value("PRAGMA application_id") != _APPLICATION
        ):
            raise foreign
        if (version := self._value("PRAGMA user_version")) > FORMAT:
            raise UserError(f"a newer lpp wrote {self.path}; upgrade to go on with that job")
        for reached, script in enumerate(_MIGRATIONS[version:], version + 1):
            self._db.executescript(f"BEGIN; {script} PRAGMA user_version = {reached}; COMMIT")
        # A commit then outlives the process at once, without waiting for the disk.
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")

    def __len__(self) -> int:
        return self._value("SELECT count(*) FROM done")

    def __contains__(self, row: int) -> bool:
        return self._value("SELECT 1 FROM done WHERE row = ?", row) is not None

    @property
    def settings(self) -> dict[str, Any]:
        return json.loads(self._value("SELECT settings FROM job") or "{}")

    def restart(self, settings: dict[str, Any]) -> None:
        with self._db:
            for table in ("job", "done", "held", "exports"):
                self._db.execute(f"DELETE FROM {table}")
            self._db.execute("INSERT INTO job VALUES (?)", [json.dumps(settings)])

    def add(self, row: int, line: bytes, done: Done) -> None:
        with self._db:
            error = done.error and json.dumps(done.error)
            record = row, zlib.crc32(line), " ".join(done.tags), error, done.asked
            self._db.execute("INSERT INTO done VALUES (?, ?, ?, ?, ?)", record)
            self._db.execute("INSERT INTO held VALUES (?, ?)", (row, line))

    def get(self, row: int) -> Done | None:
        query = "SELECT tags, error, asked FROM done WHERE row = ?"
        for tags, error, asked in self._db.execute(query, [row]).fetchall():
            return Done(tags.split(), error and json.loads(error), asked)
        return None

    def confirm(self, row: int, asked: str) -> None:
        """Committed with the next change, or by `forget_from`."""
        self._db.execute("UPDATE done SET asked = ? WHERE row = ?", (asked, row))

    def forget(self, row: int) -> None:
        """Committed with the next change, or by `forget_from`."""
        for table in ("done", "held"):
            self._db.execute(f"DELETE FROM {table} WHERE row = ?", [row])

    def forget_from(self, row: int) -> None:
        with self._db:
            self._db.execute("DELETE FROM held WHERE row >= ?", [row])
            self._db.execute("DELETE FROM done WHERE row >= ?", [row])

    def hold(self, lines: Iterable[bytes]) -> None:
        """Take back the output's lines, which are those from the first row on."""
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO held VALUES (?, ?)", enumerate(lines))
        self.sync()

    def wrote(self, row: int, line: bytes) -> bool:
        return self._value("SELECT crc FROM done WHERE row = ?", row) == zlib.crc32(line)

    def line(self, row: int) -> bytes | None:
        """If it is held."""
        return self._value("SELECT line FROM held WHERE row = ?", row)

    def reaches(self, row: int) -> bool:
        return self._value("SELECT 1 FROM done WHERE row >= ? LIMIT 1", row) is not None

    def lines(self, start: int) -> Iterator[bytes]:
        """The held lines from row `start` up to the first that is missing."""
        while line := self.line(start):
            yield line
            start += 1

    def release(self, end: int) -> None:
        """The output has the rows before `end` safely."""
        with self._db:
            self._db.execute("DELETE FROM held WHERE row < ?", [end])

    def forget_lost(self, end: int) -> None:
        """Rows that were cut from the output, which now stops at `end`, must be done again."""
        with self._db:
            lost = "row >= ? AND row NOT IN (SELECT row FROM held)"
            self._db.execute(f"DELETE FROM done WHERE {lost}", [end])

    @property
    def exports(self) -> list[str]:
        """The checksums of the tables that were written from it."""
        return [checksum for (checksum,) in self._db.execute("SELECT checksum FROM exports")]

    def exporting(self, checksum: str) -> None:
        with self._db:
            self._db.execute("INSERT INTO exports VALUES (?)", [checksum])
        self.sync()

    def sync(self) -> None:
        self._db.execute("PRAGMA wal_checkpoint").fetchall()

    def tags(self) -> Counter[str]:
        """How many rows have each tag."""
        records = self._db.execute("SELECT tags FROM done WHERE tags != ''")
        return Counter(tag for (tags,) in records for tag in tags.split())

    def errors(self, limit: int) -> list[str]:
        query = "SELECT error FROM done WHERE error IS NOT NULL ORDER BY row LIMIT ?"
        return [json.loads(error) for (error,) in self._db.execute(query, [limit])]

    def compact(self) -> None:
        self._db.execute("VACUUM")

    def close(self) -> None:
        self._db.close()

    def _value(self, query: str, *values: int) -> Any:
        records = self._db.execute(query, values).fetchall()
        return records[0][0] if records else None
