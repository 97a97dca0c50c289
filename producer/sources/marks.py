"""How far each pass has come in each text."""

import json
import sqlite3
from collections.abc import Mapping
from typing import Any, NamedTuple

from mlm_pretrain.formats.documents import Cursor
from mlm_pretrain.formats.lines import Place

MARKS = "(source TEXT, pass INT, text INT, cursor TEXT, done TEXT, PRIMARY KEY (text, pass))"


class Mark(NamedTuple):
    cursor: Cursor = Cursor()
    done: str | None = None  # Nothing is left in this version of the file.


def as_cursor(stored: list[Any]) -> Cursor:
    cursor = Cursor(Place(*stored[0]), *stored[1:])
    is_current = len(stored) == len(cursor)  # Formats 1 and 2 are shorter.
    return cursor if is_current else cursor._replace(earlier=cursor.sections)


def reopen_fruitless(db: sqlite3.Connection) -> None:
    """Have the files that gave no document read again, as they may with another --text-field or --format."""
    db.execute("UPDATE marks SET done = NULL WHERE cursor LIKE ?", [json.dumps(Cursor()[:2])[:-1] + ",%"])


class Marks:
    """Reading runs ahead of what is saved, and `reached` says how far."""

    def __init__(self, db: sqlite3.Connection, source: str) -> None:
        self._db, self._source = db, source
        self.reached: dict[int, Cursor] = {}

    def done(self, number: int) -> dict[int, str | None]:
        """Of each text that the pass has been in."""
        query = "SELECT text, done FROM marks WHERE source = ? AND pass = ?"
        return dict(self._db.execute(query, (self._source, number)))

    def cursor(self, text: int, number: int) -> Cursor:
        row = self._db.execute("SELECT cursor FROM marks WHERE text = ? AND pass = ?", (text, number)).fetchone()
        return as_cursor(json.loads(row[0])) if row else Cursor()

    def furthest(self, text: int) -> Cursor:
        """Of any pass. A file that arrives during a later pass is first read by that."""
        rows = self._db.execute("SELECT cursor FROM marks WHERE text = ?", [text])
        saved = [as_cursor(json.loads(cursor)) for (cursor,) in rows]
        return max([self.reached.get(text, Cursor()), *saved], key=lambda cursor: cursor.reach)

    def forget(self, text: int) -> None:
        self.reached.pop(text, None)
        self._db.execute("DELETE FROM marks WHERE text = ?", [text])

    def save(self, number: int, marks: Mapping[int, Mark]) -> None:
        rows = ((self._source, number, text, json.dumps(mark.cursor), mark.done) for text, mark in marks.items())
        self._db.executemany("REPLACE INTO marks VALUES (?, ?, ?, ?, ?)", rows)
