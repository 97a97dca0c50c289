"""What a producer has produced. It changes in one transaction for each shard, so it is never half written."""

import json
import os
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from mlm_pretrain.common.errors import UserError, require_format
from producer.reading.documents import Cursor
from producer.reading.lines import Place
from producer.reading.sources import Signature
from producer.records.masked import Finished

FORMAT_VERSION = 1

_TABLES = {
    "facts": "(key TEXT PRIMARY KEY, value TEXT)",
    "files": "(source TEXT, pass INT, path BLOB, inode TEXT, mark TEXT, PRIMARY KEY (source, pass, path, inode))",
    "seen": "(source TEXT, pass INT, digest BLOB, PRIMARY KEY (source, pass, digest)) WITHOUT ROWID",
    "pending": "(source TEXT, position INT, data BLOB, tokens INT, unknown INT, PRIMARY KEY (source, position))",
}


class Mark(NamedTuple):
    """How far one pass has come in one file."""

    path: Path
    signature: Signature
    cursor: Cursor
    done: bool  # Nothing is left while the signature stays the same.


class State:
    """An SQLite database, so that memory does not grow with the files or the documents that it lists."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path)
        try:
            self._db.execute("PRAGMA synchronous = EXTRA")
            self._db.execute("BEGIN")
            self._db.execute(f"CREATE TABLE IF NOT EXISTS facts {_TABLES['facts']}")
            require_format(self.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
            for name, columns in _TABLES.items():
                self._db.execute(f"CREATE TABLE IF NOT EXISTS {name} {columns}")
            self._db.execute("CREATE INDEX IF NOT EXISTS by_inode ON files (source, pass, inode)")
            self.set("format_version", FORMAT_VERSION)
            self.commit()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                raise
            raise UserError(f"{path} is damaged ({error}). Delete it to produce everything again.") from None

    def commit(self) -> None:
        self._db.commit()

    def rollback(self) -> None:
        self._db.rollback()

    def close(self) -> None:
        self._db.close()

    def forget_everything(self) -> None:
        for name in _TABLES:
            self._db.execute(f"DELETE FROM {name}")
        self.set("format_version", FORMAT_VERSION)

    def forget_pass(self, source: str, number: int) -> None:
        for name in ("files", "seen"):
            self._db.execute(f"DELETE FROM {name} WHERE source = ? AND pass = ?", (_key(source), number))

    def get(self, key: str, default: Any) -> Any:
        row = self._db.execute("SELECT value FROM facts WHERE key = ?", (_key(key),)).fetchone()
        return json.loads(row[0]) if row else default

    def set(self, key: str, value: Any) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", (_key(key), json.dumps(value)))

    def marks(self, source: str, number: int, path: Path, inode: int) -> list[Mark]:
        """The marks that may be this file's, since it may have been renamed or replaced. The furthest is first."""
        select = "SELECT path, mark FROM files WHERE source = ? AND pass = ? AND "
        scope = _key(source), number
        marks = []
        for name, text in self._db.execute(
            f"{select} path = ? UNION ALL {select} inode = ? AND path != ?",
            (*scope, os.fsencode(path), *scope, str(inode), os.fsencode(path)),
        ):
            signature, (place, *rest), done = json.loads(text)
            marks.append(Mark(Path(os.fsdecode(name)), Signature(*signature), Cursor(Place(*place), *rest), done))
        return sorted(marks, key=lambda mark: (mark.cursor.place.offset, mark.cursor.sections), reverse=True)

    def set_marks(self, source: str, number: int, marks: Iterable[Mark]) -> None:
        rows = ((_key(source), number, os.fsencode(m.path), str(m.signature.inode), json.dumps(m[1:])) for m in marks)
        self._db.executemany("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", rows)

    def has_seen(self, source: str, number: int, digest: bytes) -> bool:
        query = "SELECT 1 FROM seen WHERE source = ? AND pass = ? AND digest = ?"
        return self._db.execute(query, (_key(source), number, digest)).fetchone() is not None

    def add_seen(self, source: str, number: int, digests: Iterable[bytes]) -> None:
        key = _key(source)
        self._db.executemany("REPLACE INTO seen VALUES (?, ?, ?)", ((key, number, digest) for digest in digests))

    def pending(self, source: str) -> list[Finished]:
        """Records that are made and in no shard yet."""
        query = "SELECT data, tokens, unknown FROM pending WHERE source = ? ORDER BY position"
        return [Finished(*row) for row in self._db.execute(query, (_key(source),))]

    def set_pending(self, source: str, records: list[Finished]) -> None:
        self.trim_pending(source, 0)
        rows = ((_key(source), position, *record) for position, record in enumerate(records))
        self._db.executemany("INSERT INTO pending VALUES (?, ?, ?, ?, ?)", rows)

    def trim_pending(self, source: str, count: int) -> None:
        """Keep the first `count`."""
        self._db.execute("DELETE FROM pending WHERE source = ? AND position >= ?", (_key(source), count))


def _key(name: str) -> str:
    return ascii(name)[1:-1]  # A name may come from a path that is not valid Unicode.
