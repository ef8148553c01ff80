"""A dict that is kept in a temporary file, so that an export's memory does not grow with its number of rows."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from hachimi_ray.errors import HachimiError

V = TypeVar("V")

CACHE_KB = 2048  # a smaller table never reaches the disk


class DiskDict(Generic[V]):
    """It keeps the order of insertion. A key is anything that its `str` identifies, such as a `Location`."""

    def __init__(self) -> None:
        # Given no name, SQLite uses a file that is already unlinked, so even a killed process leaves nothing behind.
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{CACHE_KB}; "
            "CREATE TABLE items (key BLOB UNIQUE, value BLOB); BEGIN"
        )

    def __len__(self) -> int:
        return int(self._run("SELECT count(*) FROM items").fetchone()[0])

    def __contains__(self, key: object) -> bool:
        return self._run("SELECT 1 FROM items WHERE key = ?", _encoded(key)).fetchone() is not None

    def __setitem__(self, key: object, value: V) -> None:
        statement = "INSERT INTO items VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value"
        self._run(statement, _encoded(key), pickle.dumps(value))

    def get(self, key: object) -> V | None:
        found = self._run("SELECT value FROM items WHERE key = ?", _encoded(key)).fetchone()
        return None if found is None else pickle.loads(found[0])

    def add(self, key: object, value: V) -> V | None:
        """Adds a new key. If the key is already there, its value is left as it is, and returned."""
        added = self._run("INSERT OR IGNORE INTO items VALUES (?, ?)", _encoded(key), pickle.dumps(value)).rowcount
        return None if added else self.get(key)

    def values(self) -> Iterator[V]:
        for (value,) in self._run("SELECT value FROM items ORDER BY rowid"):
            yield pickle.loads(value)

    def _run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise HachimiError(
                f"Can't keep the export's plan in a temporary file: {error}. Set TMPDIR to a folder with more room."
            ) from None


def _encoded(key: object) -> bytes:
    return str(key).encode(errors="surrogatepass")
