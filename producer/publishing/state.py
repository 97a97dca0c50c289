"""What a producer has produced. It changes in whole transactions, so it is never half written."""

import json
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError, require_format
from producer.cleaning.tables import TABLES
from producer.records.batching import Record
from producer.records.mixing import Position
from producer.sources.catalogue import INDEXES, TEXTS
from producer.sources.first_format import FILES
from producer.sources.inputs import Source
from producer.sources.marks import MARKS

FORMAT_VERSION = 3

_FILE = "state.sqlite"
_OF_STAGES = {"files": FILES, "marks": MARKS, **TABLES}  # Each stage keeps its own table, with rows by source and pass.
_TABLES = {
    "facts": "(key TEXT PRIMARY KEY, value TEXT)",
    "texts": TEXTS,
    **_OF_STAGES,
    "pending": "(source TEXT, position INT, data BLOB, tokens INT, unknown INT, PRIMARY KEY (source, position))",
    "open_shard": "(source TEXT, data BLOB, tokens INT, unknown INT)",  # its records, in order
}


def peek(folder: Path, query: str, *parameters: str) -> list[Any]:
    """Ask a state without locking or migrating it. If it is damaged, there are no rows, and `State` will say so."""
    uri = (folder / _FILE).absolute().as_uri() + "?mode=rw"  # which makes no file, but can undo what a crash left
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as database:
        return database.execute(query, parameters).fetchall()
    return []


def stored_fact(folder: Path, key: str) -> Any:
    rows = peek(folder, "SELECT value FROM facts WHERE key = ?", key)
    return json.loads(rows[0][0]) if rows else None


def last_used(folder: Path) -> float:
    path = folder / _FILE
    return path.stat().st_mtime if path.exists() else 0.0


class State(sqlite3.Connection):
    """An SQLite database, so that memory does not grow with the files or the documents that it lists."""

    def __init__(self, folder: Path) -> None:
        path = folder / _FILE
        self.last_used = last_used(folder)
        super().__init__(path)
        self.folder = folder
        self._stored: dict[Source, list[Record]] = {}  # the lists that the table `pending` was last filled from
        try:
            self.execute("PRAGMA synchronous = EXTRA")
            self.execute("BEGIN")
            self.execute(f"CREATE TABLE IF NOT EXISTS facts {_TABLES['facts']}")
            require_format(stored := self.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
            if stored < 3:
                self.set("began by paragraphs", True)
            for name, columns in _TABLES.items():
                self.execute(f"CREATE TABLE IF NOT EXISTS {name} {columns}")
            for number, index in enumerate(INDEXES):
                self.execute(f"CREATE INDEX IF NOT EXISTS index_{number} ON {index}")
            self.set("format_version", FORMAT_VERSION)
            self.commit()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                raise
            raise UserError(f"{path} is damaged ({error}). Delete it to produce everything again.") from None

    def get(self, key: str, default: Any) -> Any:
        row = self.execute("SELECT value FROM facts WHERE key = ?", (key,)).fetchone()
        return json.loads(row[0]) if row else default

    def set(self, key: str, value: Any) -> None:
        self.execute("REPLACE INTO facts VALUES (?, ?)", (key, json.dumps(value)))

    def forget_everything(self) -> None:
        """For --again. Rows that belong to no pass stay, so text that was held out is still held out."""
        for name in _TABLES:
            self.execute(f"DELETE FROM {name}" + " WHERE pass >= 0" * (name in _OF_STAGES))
        self.set("format_version", FORMAT_VERSION)

    def forget_pass(self, source: Source, number: int) -> None:
        for name in _OF_STAGES:
            self.execute(f"DELETE FROM {name} WHERE source = ? AND pass = ?", (source.key, number))

    def recall_passes(self, source: Source, made: int) -> None:
        """A finished repeat leaves no marks. Give the `made` passes the first's marks, so that none is made again."""
        for table, columns in (("files", "path, inode, mark"), ("marks", "text, cursor, done")):
            of_pass = f"FROM {table} WHERE source = :source AND pass = "
            self.executemany(
                f"INSERT INTO {table} SELECT source, :pass, {columns} {of_pass} 0 "
                f"AND NOT EXISTS (SELECT 1 {of_pass} :pass)",
                ({"source": source.key, "pass": number} for number in range(1, made)),
            )

    def rename_source(self, old: Source, new: Source) -> None:
        for name in _TABLES.keys() - {"facts"}:
            self.execute(f"UPDATE {name} SET source = ? WHERE source = ?", (new.key, old.key))
        self.execute("UPDATE facts SET key = ? WHERE key = ?", (f"source {new.key}", f"source {old.key}"))

    def positions(self, sources: Sequence[Source]) -> dict[Source, Position]:
        positions = {source: self._position(source) for source in sources}
        # A source that joins a mixture starts level with the others, instead of catching up with them.
        level = min((position.clock for position in positions.values() if position.batches), default=0.0)
        for position in positions.values():
            position.clock = position.clock if position.batches else level
        return positions

    def save(self, positions: Mapping[Source, Position]) -> None:
        for source, position in positions.items():
            facts = dict(vars(position))
            pending = facts.pop("pending")
            self.set(f"source {source.key}", facts)
            kept = len(pending) if pending is self._stored[source] else 0  # A batch's list only ever loses its end.
            self.execute("DELETE FROM pending WHERE source = ? AND position >= ?", (source.key, kept))
            rows = ((source.key, index, *pending[index]) for index in range(kept, len(pending)))
            self.executemany("INSERT INTO pending VALUES (?, ?, ?, ?, ?)", rows)
            self._stored[source] = pending

    def _position(self, source: Source) -> Position:
        rows = self.execute(
            "SELECT data, tokens, unknown FROM pending WHERE source = ? ORDER BY position", [source.key]
        )
        pending = self._stored[source] = [Record(*row) for row in rows]
        facts = self.get(f"source {source.key}", {})
        facts.pop("pass_records", None)  # Formats 1 and 2 have it.
        old = Position(**facts, pending=pending)
        if not source.only_pipes:
            return old
        # What came through a pipe in an earlier run says nothing of this one.
        return Position(
            old.batches, clock=old.clock, has_text=bool(pending or old.tail), tail=old.tail, pending=pending
        )
