"""Digests of texts, for --deduplicate and --part. Exact copies of a document have one digest, and so one fate."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator

from producer.sources.reader import KEPT, Passage

DUPLICATE = "duplicate"
SEEN = "(source TEXT, pass INT, digest BLOB, PRIMARY KEY (source, pass, digest)) WITHOUT ROWID"


def digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def key_of(text: str) -> int:
    """As much of the digest as SQLite takes for a number."""
    return int.from_bytes(digest(text)[:8]) >> 1


class DigestSet:
    """The digests that one pass over a source has met, kept in the state."""

    def __init__(self, db: sqlite3.Connection, source: str, number: int) -> None:
        self._db, self._scope = db, (source, number)
        self.unsaved: set[bytes] = set()  # of text that was read ahead of the saved position

    def __contains__(self, key: bytes) -> bool:
        query = "SELECT 1 FROM seen WHERE source = ? AND pass = ? AND digest = ?"
        return key in self.unsaved or self._db.execute(query, (*self._scope, key)).fetchone() is not None

    def save(self, keys: Iterable[bytes]) -> None:
        self._db.executemany("REPLACE INTO seen VALUES (?, ?, ?)", ((*self._scope, key) for key in keys))
        self.unsaved.difference_update(keys)


def drop_copies(text: Iterable[Passage], seen: DigestSet) -> Iterator[Passage]:
    for passage in text:
        if passage.fate == KEPT:
            if (key := digest(passage.section.text)) in seen:
                passage.fate = DUPLICATE
            else:
                seen.unsaved.add(key)
                passage.notes[seen.save] = key
        yield passage


def take_part(text: Iterable[Passage], number: int, parts: int) -> Iterator[Passage]:
    """Leave the other parts to other producers. Parts go by digest, so all copies of a text are in one part."""
    for passage in text:
        if parts > 1 and int.from_bytes(digest(passage.section.text)[:8]) % parts != number - 1:
            passage.fate = "other_parts"
        yield passage
