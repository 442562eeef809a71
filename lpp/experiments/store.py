"""The cache of finished work: JSON values under keys of everything that determines them."""

import json
import logging
import sqlite3
from contextlib import closing, suppress
from typing import Any

from lpp.errors import UserError
from lpp.settings import cache_dir

log = logging.getLogger(__name__)

FORMAT = 1


class Store:
    """Each `put` is a transaction, so an interruption loses nothing that was finished."""

    def __init__(self, name: str) -> None:
        self.path = cache_dir() / f"{name}.v{FORMAT}.sqlite"
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def get(self, keys: list[str]) -> dict[str, Any]:
        """The values of those `keys` that are stored and can be read."""
        sql = "SELECT key, value FROM items WHERE key IN (SELECT value FROM json_each(?))"
        found = {}
        for key, value in self._execute(sql, json.dumps(keys)):
            with suppress(ValueError, TypeError):
                found[key] = json.loads(value)
        return found

    def put(self, key: str, value: Any) -> None:
        self._execute("INSERT OR REPLACE INTO items VALUES (?, ?)", key, json.dumps(value))

    def _execute(self, sql: str, *values: str) -> list[Any]:
        try:
            return self._transaction(sql, values)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname not in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                raise UserError(f"cannot use the cache {self.path}: {error}") from error
        aside = self.path.replace(self.path.with_suffix(".damaged"))
        log.warning("The cache was damaged, and is being rebuilt; the old one is %s", aside)
        return self._transaction(sql, values)

    def _transaction(self, sql: str, values: tuple[str, ...]) -> list[Any]:
        # The long wait is for other runs that share the cache.
        with closing(sqlite3.connect(self.path, timeout=3600)) as db, db:
            db.text_factory = lambda text: text.decode(errors="replace")
            db.execute("CREATE TABLE IF NOT EXISTS items (key TEXT PRIMARY KEY, value TEXT)")
            return db.execute(sql, values).fetchall()
