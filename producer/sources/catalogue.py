"""The texts that a source has had, and the file that held each of them last.

Unlike the marks, this is written as soon as it is known: it says what the files are, and not what was produced.
"""

import json
import os
import sqlite3
from dataclasses import dataclass
from pathlib import Path

from producer.sources.contents import Prefix, keys
from producer.sources.inputs import Signature

TEXTS = (
    "(id INTEGER PRIMARY KEY AUTOINCREMENT, source TEXT, path BLOB, signature TEXT, "
    "head BLOB, key INT, length INT, checksum INT)"
)
INDEXES = ("texts (source, key)", "texts (source, head, key)", "marks (source, pass)")
_HEAD = 256  # bytes


@dataclass(slots=True, eq=False)
class Text:
    number: int
    path: Path | None  # None once another text has its path.
    signature: Signature
    key: int
    prefix: Prefix  # All that was taken of it, and more if reading ran ahead of what was saved.


class Catalogue:
    def __init__(self, db: sqlite3.Connection, source: str) -> None:
        self._db, self._source = db, source
        query = "SELECT id, path, signature, key, length, checksum FROM texts WHERE source = ? ORDER BY id"
        self.texts: dict[int, Text] = {}
        for number, name, signature, key, *prefix in db.execute(query, [source]):
            path = name and Path(os.fsdecode(name))
            self.texts[number] = Text(number, path, Signature(*json.loads(signature)), key, Prefix(*prefix))
        self.at = {text.path: text for text in self.texts.values() if text.path}

    def add(self, path: Path, signature: Signature, beginning: bytes) -> Text:
        number = self._db.execute("INSERT INTO texts (source) VALUES (?)", [self._source]).lastrowid or 0
        text = self.texts[number] = Text(number, None, signature, 0, Prefix())
        self.move(text, path, signature, beginning, text.prefix)
        return text

    def move(self, text: Text, path: Path, signature: Signature, beginning: bytes, prefix: Prefix) -> None:
        if (other := self.at.get(path)) and other is not text:
            self.unlink(other)
        if text.path:
            del self.at[text.path]
        text.path, text.signature, text.key, text.prefix = path, signature, max(keys(beginning), default=0), prefix
        self.at[path] = text
        self._db.execute(
            "UPDATE texts SET path = ?, signature = ?, head = ?, key = ?, length = ?, checksum = ? WHERE id = ?",
            (os.fsencode(path), json.dumps(signature), beginning[:_HEAD], text.key, *prefix, text.number),
        )

    def extend(self, text: Text, prefix: Prefix) -> None:
        if prefix.length > text.prefix.length:
            text.prefix = prefix
            self._db.execute("UPDATE texts SET length = ?, checksum = ? WHERE id = ?", (*prefix, text.number))

    def doubt(self, text: Text) -> None:
        """Have the next listing look into its file."""
        text.signature = Signature(0, -1, 0)

    def unlink(self, text: Text) -> None:
        """Its file holds something else now. The text may yet turn up in another."""
        if text.path:
            del self.at[text.path]
        text.path = None
        self._db.execute("UPDATE texts SET path = NULL WHERE id = ?", [text.number])

    def remove(self, text: Text) -> None:
        self.unlink(text)
        del self.texts[text.number]
        self._db.execute("DELETE FROM texts WHERE id = ?", [text.number])

    def beginning_alike(self, beginning: bytes) -> list[Text]:
        """Some that this much of a file may be a copy of: they are shorter and agree with it, or it is too short."""
        known, head = keys(beginning), beginning[:_HEAD]
        select = "SELECT id FROM texts WHERE source = ? AND "
        rows = self._db.execute(
            f"{select} key IN ({', '.join('?' * len(known))}) UNION ALL {select} head BETWEEN ? AND ? AND key >= ? "
            "LIMIT 100",
            (self._source, *known, self._source, head, head.ljust(_HEAD, b"\xff"), len(beginning) + 1 << 32),
        )
        return [self.texts[number] for (number,) in rows]
