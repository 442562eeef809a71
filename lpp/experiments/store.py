"""The cache of finished work: JSON values under keys of everything that determines them."""

import json
import sqlite3
from contextlib import closing
from typing import Any

from lpp.settings import cache_dir

FORMAT = 1


class Store:
    """Each `put` is a transaction, so an interruption loses nothing that was finished."""

    def __init__(self, name: str) -> None:
        self.path = cache_dir() / f"{name}.v{FORMAT}.sqlite"
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def get(self, keys: list[str]) -> dict[str, Any]:
        """The values of those `keys` that are stored."""
        with closing(self._connect()) as db:
            sql = "SELECT key, value FROM items WHERE key IN (SELECT value FROM json_each(?))"
            return {key: json.loads(value) for key, value in db.execute(sql, [json.dumps(keys)])}

    def put(self, key: str, value: Any) -> None:
        with closing(self._connect()) as db, db:
            db.execute("INSERT OR REPLACE INTO items VALUES (?, ?)", (key, json.dumps(value)))

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.path, timeout=3600)  # other runs may share the cache
        db.execute("CREATE TABLE IF NOT EXISTS items (key TEXT PRIMARY KEY, value TEXT)")
        return db
