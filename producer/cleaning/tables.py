"""The tables that cleaning keeps in the producer's state. Their rows go by `source` and `pass`."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from producer.cleaning.digests import SEEN

_ROWS = "(source TEXT, pass INT, key INT, value, PRIMARY KEY (source, pass, key)) WITHOUT ROWID"
_OF_ROWS = (
    "verdicts",  # on each of a source's documents: the reason to drop it, or none
    "taken",  # the documents that a pass over a source has kept
    "sketches",  # of the originals of all sources
    "bands",  # a part of a fingerprint, and the last original that had it
    "held_phrases",
    "trained_phrases",
    "cuts",  # where the held-out end of a document begins
    "samples",  # under each reason, a few documents
)
TABLES = {"seen": SEEN, **dict.fromkeys(_OF_ROWS, _ROWS)}
FOR_EVER = -1  # In place of a pass's number, for rows that even --again keeps.

Notes = dict[Callable[[list[Any]], None], Any]  # as `Passage.notes`


class Rows:
    """A mapping from numbers to numbers or texts. It is asked and filled by way of JSON, a batch in one statement."""

    def __init__(self, db: sqlite3.Connection, table: str, source: str = "", number: int = 0) -> None:
        self._db, self._table, self._scope = db, table, (source, number)
        self.unsaved: list[Mapping[int, Any]] = []  # of each batch that was read ahead of the saved position

    def find(self, keys: Iterable[int]) -> dict[int, Any]:
        asked = set(keys)
        query = f"""SELECT row.key, row.value FROM json_each(?) AS asked CROSS JOIN {self._table} AS row
                    ON row.source = ? AND row.pass = ? AND row.key = asked.value"""
        found = dict(self._db.execute(query, (json.dumps(_in_order(asked)), *self._scope)))
        for items in self.unsaved:
            found |= {key: items[key] for key in items.keys() & asked}
        return found

    def add(self, items: Mapping[int, Any], notes: Notes) -> None:
        """`find` sees the items at once. They reach the state with the batch that has these notes."""
        self.unsaved.append(items)
        notes[self.save] = items

    def save(self, many: list[Mapping[int, Any]]) -> None:
        statement = f"REPLACE INTO {self._table} SELECT ?, ?, key, value FROM json_each(?)"
        for items in many:
            self._db.execute(statement, (*self._scope, json.dumps({key: items[key] for key in _in_order(items)})))
            self.unsaved = [other for other in self.unsaved if other is not items]

    def saved_keys(self) -> Iterator[int]:
        query = f"SELECT key FROM {self._table} WHERE source = ? AND pass = ?"
        return (key for (key,) in self._db.execute(query, self._scope))

    def keep_first(self, count: int) -> None:
        rows = f"FROM {self._table} WHERE source = ?1 AND pass = ?2"
        self._db.execute(
            f"DELETE {rows} AND key NOT IN (SELECT key {rows} ORDER BY key LIMIT ?3)", (*self._scope, count)
        )


def _in_order(keys: Iterable[int]) -> list[int]:
    """SQLite is faster with sorted keys, since neighbours share a page."""
    return np.sort(np.fromiter(keys, np.int64)).tolist()
