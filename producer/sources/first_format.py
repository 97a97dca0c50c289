"""Take over the marks of a state in format 1, which went by path and inode, as their files are met."""

import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlm_pretrain.common import log
from mlm_pretrain.formats.documents import Cursor
from mlm_pretrain.formats.problems import Unreadable
from producer.sources.catalogue import Catalogue
from producer.sources.contents import Contents, Prefix
from producer.sources.inputs import Signature, label
from producer.sources.marks import Mark, Marks, as_cursor

FILES = "(source TEXT, pass INT, path BLOB, inode TEXT, mark TEXT, PRIMARY KEY (source, pass, path, inode))"
_GUESSES = 20


class OldMark(NamedTuple):
    row: int
    pass_number: int
    path: Path
    signature: Signature
    cursor: Cursor
    done: bool


def old_marks(db: sqlite3.Connection, source: str) -> Iterator[OldMark]:
    for row, number, path, mark in db.execute("SELECT rowid, pass, path, mark FROM files WHERE source = ?", [source]):
        signature, cursor, done = json.loads(mark)
        yield OldMark(row, number, Path(os.fsdecode(path)), Signature(*signature), as_cursor(cursor), done)


def take_over(
    db: sqlite3.Connection, catalogue: Catalogue, marks: Marks, contents: Contents, files: Mapping[Path, Signature]
) -> None:
    """The marks of files that are not there stay as they are, since an input may come back."""
    unknown = [path for path in files if path not in catalogue.at]
    left = set(old_marks(db, contents.source.key)) if unknown else set()
    if not left:
        return
    by: dict[object, list[OldMark]] = defaultdict(list)
    for mark in sorted(left, key=lambda mark: (-mark.signature.modified, mark.row)):
        for key in (mark.path, mark.signature.inode, mark.path.name, (mark.path.name, mark.signature.version)):
            by[key].append(mark)

    def fits(mark: OldMark, path: Path) -> bool:
        if mark.cursor == Cursor():  # Nothing was taken, and there may be a way to read it now.
            return False
        if (mark.path.name, mark.signature.version) == (path.name, files[path].version) and mark.done:
            return True
        with suppress(Unreadable, OSError):
            return contents.fits(path, mark.cursor)
        return False

    def adopt(path: Path, candidates: list[OldMark]) -> bool:
        if not (fitting := [mark for mark in left.intersection(candidates) if fits(mark, path)]):
            return False
        with suppress(OSError):
            text = catalogue.add(path, files[path], beginning := contents.beginning(path))
            catalogue.extend(text, Prefix.of(beginning[: max(mark.cursor.place.offset for mark in fitting)]))
            for mark in sorted(fitting, key=lambda mark: (mark.cursor.reach, mark.signature == files[path])):
                done = mark.signature.version if mark.done else None
                marks.save(mark.pass_number, {text.number: Mark(mark.cursor, done)})
            db.executemany("DELETE FROM files WHERE rowid = ?", ([mark.row] for mark in fitting))
            left.difference_update(fitting)
        return True

    def originals(candidates: list[OldMark]) -> list[Path]:
        return list(dict.fromkeys(mark.path for mark in candidates if mark in left))[:_GUESSES]

    first_time = not catalogue.texts
    unknown = [path for path in unknown if not adopt(path, by[path] + by[files[path].inode])]
    if first_time:  # These marks say nothing of where else their text may be, so the likely places are tried.
        unknown = [
            path
            for path in unknown
            if not any(adopt(path, by[old]) for old in originals(by[path.name, files[path].version]))
        ]
        newest = originals(sorted(left, key=lambda mark: (-mark.signature.modified, mark.row)))
        for path in unknown:
            guesses = dict.fromkeys([*originals(by[path.name]), *newest])
            any(adopt(path, by[old]) for old in guesses)
    for path in unknown:
        if path not in catalogue.at and any(mark in left and mark.cursor != Cursor() for mark in by[path]):
            log.warning("%s no longer gives the text that was read from it, so all of it is taken as new", label(path))
