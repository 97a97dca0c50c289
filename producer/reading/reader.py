"""Go over a source's files, pass after pass, and read what each pass has not had yet."""

import functools
import json
import os
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlm_pretrain.common import log
from producer.reading import documents
from producer.reading.documents import Cursor
from producer.reading.lines import Place
from producer.reading.problems import Rewritten, Unreadable
from producer.reading.rejections import Rejections
from producer.reading.sections import Section
from producer.reading.sources import Signature, Source
from producer.reading.streams import Stream

FILES = "(source TEXT, pass INT, path BLOB, inode TEXT, mark TEXT, PRIMARY KEY (source, pass, path, inode))"
KEPT = "documents"
_PIPE = Signature(inode=0, size=0, modified=0)  # Whatever comes through a pipe is new, so its marks are never used.


@dataclass(slots=True)
class Passage:
    """A section on its way through the stages.

    They run ahead of what is published, so they must not write to the state. A stage leaves `notes[write] = item`
    instead, and `write` gets a batch's items when its records are next, in the transaction that moves the position.
    """

    section: Section
    is_new: bool = True  # No pass has had it yet.
    fate: str = KEPT  # what it is counted as
    fate_of_piece: str | None = None  # that a stage has cut from it
    notes: dict[Callable[[list[Any]], None], Any] = field(default_factory=dict)


class Bookmark(NamedTuple):
    """How far a pass has come."""

    pass_number: int
    progress: float
    is_whole: bool  # Nothing of this pass had been read before.
    save: Callable[[], object]


class Mark(NamedTuple):
    """How far one pass has come in one file."""

    path: Path
    signature: Signature
    cursor: Cursor
    done: bool  # Nothing is left while the signature stays the same.


@dataclass
class Reader:
    """Reads one source, a pass at a time. `finished` says whether a file's writer is done with it.

    A file that has not changed since `old_until` may have been in a pass whose marks are forgotten.
    """

    source: Source
    seed: list[int]
    db: sqlite3.Connection
    rejections: Rejections
    finished: Callable[[Path], bool]
    stop: threading.Event
    old_until: float = 0.0
    _failed: dict[Path, tuple[int, Signature]] = field(default_factory=dict)
    _reached: dict[tuple[Path, int], tuple[int, int]] = field(default_factory=dict)  # ahead of the saved marks

    def read(self, number: int) -> Iterator[Passage]:
        files = list(self.source.files(self.rejections.file).items())
        files = [files[index] for index in np.random.default_rng([*self.seed, 0, number]).permutation(len(files))]
        total, before = max(1, sum(signature.size for _, signature in files)), 0
        self._number, self._is_whole = number, True
        self._new_marks: dict[Path, tuple[Signature, Cursor, bool]] = {}
        passes = self.db.execute("SELECT DISTINCT pass FROM files WHERE source = ?", [self.source.key]).fetchall()
        for path, signature in [*files, *((pipe, _PIPE) for pipe in self.source.pipes)]:
            marks = [] if signature is _PIPE else self._saved_marks(path, signature.inode, number)
            self._is_whole &= not marks
            if not self._is_done(path, signature, marks):
                self._cursor, finished = Cursor(), self.finished(path)
                self._known = self._furthest(path, signature, [other for (other,) in passes])
                for section, cursor in self._resume(path, signature, marks):
                    self._cursor = cursor
                    self._new_marks[path] = signature, cursor, False
                    self._progress = (before + min(self._stream.position, signature.size)) / total
                    yield Passage(section, is_new=cursor.reach > self._known)
                self._reached[path, signature.inode] = self._cursor.reach
                self._new_marks[path] = signature, self._cursor, finished and path not in self._failed
            before += signature.size
        self._progress = 1.0

    def bookmark(self) -> Bookmark:
        """The place after the passage that was read last. Saving it notes what was read since the one before."""
        rows = [
            (self.source.key, self._number, os.fsencode(path), str(mark[0].inode), json.dumps(mark))
            for path, mark in self._new_marks.items()
        ]
        self._new_marks.clear()
        save = functools.partial(self.db.executemany, "REPLACE INTO files VALUES (?, ?, ?, ?, ?)", rows)
        return Bookmark(self._number, self._progress, self._is_whole, save)

    def _furthest(self, path: Path, signature: Signature, passes: list[int]) -> tuple[int, int]:
        """How far any pass has come in a file. One that arrives during a later pass is first read by that."""
        reached = self._reached.get((path, signature.inode), Cursor().reach)
        if signature is _PIPE:
            return reached
        with suppress(OSError):
            if self.old_until and path.stat().st_ctime <= self.old_until:
                return sys.maxsize, 0
        marks = (mark for number in passes for mark in self._saved_marks(path, signature.inode, number))
        return max([reached, *(mark.cursor.reach for mark in marks if mark.signature.inode == signature.inode)])

    def _saved_marks(self, path: Path, inode: int, number: int) -> list[Mark]:
        """The marks that may be this file's, since it may have been renamed or replaced. The furthest is first."""
        select = "SELECT path, mark FROM files WHERE source = :source AND pass = :pass AND "
        marks = []
        for name, text in self.db.execute(
            f"{select} path = :path UNION ALL {select} inode = :inode AND path != :path",
            {"source": self.source.key, "pass": number, "path": os.fsencode(path), "inode": str(inode)},
        ):
            signature, (place, *rest), done = json.loads(text)
            marks.append(Mark(Path(os.fsdecode(name)), Signature(*signature), Cursor(Place(*place), *rest), done))
        return sorted(marks, key=lambda mark: mark.cursor.reach, reverse=True)

    def _is_done(self, path: Path, signature: Signature, marks: list[Mark]) -> bool:
        failed = self._failed.get(path) == (self._number, signature)  # Only the next run need try it again.
        # Under another name it may be another file: inodes are used again, and archives give their files one time.
        return failed or any(mark.done and (mark.path, mark.signature) == (path, signature) for mark in marks)

    def _resume(self, path: Path, signature: Signature, marks: list[Mark]) -> Iterator[tuple[Section, Cursor]]:
        """Go on from the furthest mark that fits the file."""
        marks = [mark for mark in marks if mark.cursor != Cursor()]
        self._failed.pop(path, None)
        try:
            for mark in marks:
                with suppress(Rewritten):
                    yield from self._read_from(path, mark.cursor)
                    return
            if any(mark.path == path for mark in marks):
                if not self.finished(path):
                    self._cursor = marks[0].cursor  # It may be a copy in progress, which will have the old text again.
                    return
                log.warning("%s no longer holds what was read from it, so all of it is taken as new", path)
                self.rejections.forget(path)
            if marks and not self._number:  # They were of other text.
                self._known = Cursor().reach
            yield from self._read_from(path, Cursor())
        except (Unreadable, OSError) as error:
            if self.finished(path):
                self.rejections.file(path, error)
                self._failed[path] = self._number, signature

    def _read_from(self, path: Path, start: Cursor) -> Iterator[tuple[Section, Cursor]]:
        self._cursor = start
        reject, finished = self.rejections.of_lines(path), functools.partial(self.finished, path)
        with self.source.open(path) as file:
            self._stream = Stream(file, self.stop)
            yield from documents.read(self._stream, path.name, self.source.reading, start, reject, finished)
