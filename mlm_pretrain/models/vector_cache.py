"""Vectors of a frozen model, kept on the disk so that each is computed once."""

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mlm_pretrain.common import files

_CACHE_PAGES = 2**20  # of 4 kB, which is about seven million texts


class VectorCache:
    """What is lost to a full disk or to damage is only computed again."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        with suppress(sqlite3.Error, OSError):
            files.make_folder(path.parent)
            self._database = sqlite3.connect(path, check_same_thread=False)
            self._database.executescript(
                f"PRAGMA synchronous = OFF; PRAGMA journal_mode = TRUNCATE; PRAGMA max_page_count = {_CACHE_PAGES};"
                "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)"
            )

    def get(self, keys: Sequence[bytes], size: int) -> dict[bytes, bytes]:
        with suppress(sqlite3.Error):
            query = f"SELECT * FROM vectors WHERE length(vector) = {size} AND key IN ({','.join('?' * len(keys))})"
            return dict(self._database.execute(query, keys))
        return {}

    def add(self, vectors: dict[bytes, bytes]) -> None:
        with suppress(sqlite3.Error), self._database:
            self._database.executemany("REPLACE INTO vectors VALUES (?, ?)", vectors.items())
