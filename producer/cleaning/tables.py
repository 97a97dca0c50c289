"""The tables that cleaning keeps in the producer's state. Their rows go by `source` and `pass`."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from producer.cleaning.copies import SEEN

_ROWS = "(source TEXT, pass INT, key INT, value, PRIMARY KEY (source, pass, key)) WITHOUT ROWID"
_OF_ROWS = (
    "verdicts",  # on each of a source's documents: the reason to drop it, or none
    "taken",  # the documents that a pass over a source has kept
    "sketches",  # of the originals of all sources
    "bands",  # a part of a fingerprint, and the last original that had it
    "held_phrases",
    "trained_phrases",
    "samples",  # under each reason, a few documents
)
TABLES = {"seen": SEEN, **dict.fromkeys(_OF_ROWS, _ROWS)}
FOR_EVER = -1  # The rows of other passes last until --again.

Notes = dict[Callable[[list[Any]], None], Any]  # as a passage has them


class Rows:
    """A mapping from numbers to values, asked and filled a batch at a time."""

    def __init__(self, db: sqlite3.Connection, table: str, source: str = "", number: int = 0) -> None:
        self._db, self._table, self._scope = db, table, (source, number)
        self.unsaved: dict[int, Any] = {}  # of text that is still on its way

    def find(self, keys: Iterable[int]) -> dict[int, Any]:
        asked = set(keys)
        query = f"""SELECT row.key, row.value FROM json_each(?) AS asked CROSS JOIN {self._table} AS row
                    ON row.source = ? AND row.pass = ? AND row.key = asked.value"""
        saved = dict(self._db.execute(query, (json.dumps(sorted(asked)), *self._scope)))
        return saved | {key: self.unsaved[key] for key in self.unsaved.keys() & asked}

    def add(self, items: Mapping[int, Any], notes: Notes) -> None:
        """They are found from now on, and saved with the batch that has these notes."""
        self.unsaved.update(items)
        notes.setdefault(self.save, {}).update(items)

    def save(self, many: list[dict[int, Any]]) -> None:
        for items in many:
            rows = [(*self._scope, key, items[key]) for key in sorted(items)]
            self._db.executemany(f"REPLACE INTO {self._table} VALUES (?, ?, ?, ?)", rows)
            self.unsaved = dict(self.unsaved.items() - items.items())

    def saved_keys(self) -> Iterator[int]:
        query = f"SELECT key FROM {self._table} WHERE source = ? AND pass = ?"
        return (key for (key,) in self._db.execute(query, self._scope))

    def keep_first(self, count: int) -> None:
        rows = f"FROM {self._table} WHERE source = ?1 AND pass = ?2"
        self._db.execute(
            f"DELETE {rows} AND key NOT IN (SELECT key {rows} ORDER BY key LIMIT ?3)", (*self._scope, count)
        )
