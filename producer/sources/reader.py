"""Go over a source's files, pass after pass, and read what each pass has not had yet."""

import functools
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlm_pretrain.formats import documents
from mlm_pretrain.formats.documents import Cursor
from mlm_pretrain.formats.problems import Rewritten, Unreadable
from mlm_pretrain.formats.rows import Reading
from mlm_pretrain.formats.sections import Section
from producer.sources import first_format, remote
from producer.sources.arrivals import Arrivals
from producer.sources.catalogue import Catalogue, Text
from producer.sources.contents import Contents, Prefix, TrackedStream, Truncated
from producer.sources.identity import Changed, Identities
from producer.sources.inputs import Signature, Source, label
from producer.sources.marks import Mark, Marks
from producer.sources.rejections import Rejections

KEPT = "documents"
_LISTINGS = 3  # in one pass, if files are rotated under it. What is left then waits for the next look, or run.


@dataclass(slots=True)
class Passage:
    """A section on its way through the stages.

    They run ahead of what is published, so they must not write to the state. A stage leaves `notes[write] = item`
    instead, and `write` gets a batch's items when its records are next, in the transaction that moves the position.
    """

    section: Section
    path: Path
    is_new: bool = True  # No pass has had it yet.
    has_grown: bool = False  # A pass has had its beginning, when that was all of it.
    is_shared: bool = False  # Another source lists its file too.
    fate: str = KEPT  # what it is counted as
    fate_of_piece: str | None = None  # that a stage has cut from it
    notes: dict[Callable[[list[Any]], None], Any] = field(default_factory=dict)


class Bookmark(NamedTuple):
    """How far a pass has come."""

    pass_number: int
    progress: float
    is_whole: bool  # Nothing of this pass had been read before.
    files: list[str]  # that were read since the bookmark before
    save: Callable[[], object]


@dataclass
class Reader:
    """Reads one source, a pass at a time."""

    source: Source
    seed: list[int]
    db: sqlite3.Connection
    rejections: Rejections
    arrivals: Arrivals
    old_until: float  # A file that has not changed since then may have been in a pass whose marks are forgotten.

    def __post_init__(self) -> None:
        self._catalogue, self._marks = Catalogue(self.db, self.source.key), Marks(self.db, self.source.key)
        self._contents, finished = Contents(self.source, self.arrivals.halt), self.arrivals.finished
        self._identities = Identities(self._catalogue, self._marks, self._contents, finished, self.rejections.forget)
        self._failed: dict[Path, tuple[int, Signature]] = {}  # Only the next run need try these again.
        self._pipes_read: set[Path] = set()

    def read(self, number: int) -> Iterator[Passage]:
        self._number, self._is_whole, self._progress = number, True, 0.0
        self._done = self._marks.done(number)
        self._ahead: dict[int, Mark] = {}  # of this reading, saved or not
        self._unsaved: dict[int, Mark] = {}
        self._paths: dict[Path, None] = {}
        self._open: tuple[Text, TrackedStream] | None = None
        for _ in range(_LISTINGS):
            self._changed = False
            yield from self._read_files()
            if not self._changed:
                break
        self._identities.forget_gone()
        yield from self._read_pipes()
        self._progress = 1.0

    def bookmark(self) -> Bookmark:
        """The place after the passage that was read last. Saving it notes what was read since the one before."""
        self._note_prefix()
        save = functools.partial(self._marks.save, self._number, self._unsaved)
        files, self._unsaved, self._paths = [*map(label, self._paths)], {}, {}
        return Bookmark(self._number, self._progress, self._is_whole, files, save)

    def is_ahead_of_first(self, number: int) -> bool:
        """Whether that pass has read anything that the first has not."""

        def reaches(number: int) -> dict[int | Path, tuple[int, int]]:
            old = (mark for mark in first_format.old_marks(self.db, self.source.key) if mark.pass_number == number)
            found: dict[int | Path, tuple[int, int]] = {mark.path: mark.cursor.reach for mark in old}
            return found | {text: self._marks.cursor(text, number).reach for text in self._marks.done(number)}

        first = reaches(0)
        return any(reach > first.get(text, (0, 0)) for text, reach in reaches(number).items())

    def _read_files(self) -> Iterator[Passage]:
        listing = self.source.files(self.rejections.file)
        first_format.take_over(self.db, self._catalogue, self._marks, self._contents, listing)
        self._identities.sort_out(listing)
        files = list(listing.items())
        total, before = max(1, sum(signature.size for _, signature in files)), 0
        for index in np.random.default_rng([*self.seed, 0, self._number]).permutation(len(files)).tolist():
            path, signature = files[index]
            text = self._identities.known(path, signature)
            self._is_whole &= not (text and text.number in self._done)
            if not (text and self._done.get(text.number) == signature.version):
                for passage, position in self._read_file(path, signature):
                    self._progress = (before + min(position, signature.size)) / total
                    yield passage
            before += signature.size

    def _read_file(self, path: Path, listed: Signature) -> Iterator[tuple[Passage, int]]:
        """With the position in the file as it is stored."""
        if self._failed.get(path) == (self._number, listed):
            return
        text, finished = None, self.arrivals.finished(path)
        try:
            if not (text := self._identities.text_in(path, listed)):
                return
            number, version = text.number, text.signature.version
            cursor = self._ahead[number].cursor if number in self._ahead else self._marks.cursor(number, self._number)
            furthest, reading = self._marks.furthest(number), self.source.reading
            if self.arrivals.once:
                cursor = max(cursor, furthest, key=lambda one: one.reach)
            elif cursor.reach < furthest.reach and not furthest.by_line:  # What is held out goes by whole documents.
                reading = reading.by_paragraphs_if_open()
            known = (sys.maxsize, 0) if self._is_old(path) else furthest.reach
            is_shared = any(other.covers(path) for other in self.arrivals.sources if other is not self.source)
            for section, after in self._sections(path, reading, text, cursor):
                has_grown, cursor = cursor.reach < known < after.reach, after
                self._ahead[number] = self._unsaved[number] = Mark(cursor)
                if is_new := cursor.reach > known:
                    self._marks.reached[number] = cursor
                yield Passage(section, path, is_new, has_grown, is_shared), self._stream.position
            at_end = self._stream.can_jump and cursor.place.offset == text.signature.size
            self._done[number] = version if finished or at_end else None
            self._ahead[number] = self._unsaved[number] = Mark(cursor, self._done[number])
        except (Changed, Truncated):
            self._changed = True
        except Rewritten:
            self._changed, self._open = True, None
            if text:  # It has changed, though its signature may not have.
                self._catalogue.doubt(text)
        except (Unreadable, OSError) as error:
            if self.arrivals.finished(path):
                self.rejections.file(path, error)
                if not remote.is_url(path):  # A connection may be back by the next look.
                    self._failed[path] = self._number, listed

    def _read_pipes(self) -> Iterator[Passage]:
        """Whatever comes through a pipe is new to each run, so it has no marks."""
        for pipe in self.source.pipes:
            live = self.arrivals.pipes.get(pipe)
            try:
                if live:
                    for section in live.turn(self.rejections.of_lines(pipe), self.arrivals.halt):
                        self._paths[pipe] = None
                        yield Passage(section, pipe)
                else:
                    for section, _ in self._sections(pipe, self.source.reading, None, Cursor()):
                        yield Passage(section, pipe, is_new=pipe not in self._pipes_read)
            except (Unreadable, OSError) as error:
                self.rejections.file(pipe, error)
            if live and not live.has_ended:  # One writer may fill them one after another.
                return
            self._pipes_read.add(pipe)

    def _sections(
        self, path: Path, reading: Reading, text: Text | None, start: Cursor
    ) -> Iterator[tuple[Section, Cursor]]:
        reject, finished = self.rejections.of_lines(path), functools.partial(self.arrivals.finished, path)
        with self.source.open(path) as file:
            prefix = text.prefix if text else Prefix()
            stream = self._stream = TrackedStream(file, self.arrivals.halt, prefix)
            stream.can_jump &= prefix.length >= start.place.offset  # or the checksum would have a gap
            self._open = (text, stream) if text else None
            try:
                for found in documents.read(stream, path.name, reading, start, reject, finished):
                    self._paths[path] = None
                    yield found
            except (Unreadable, OSError):
                self._note_prefix()
                raise
            self._note_prefix()

    def _note_prefix(self) -> None:
        if self._open:
            text, stream = self._open
            self._catalogue.extend(text, stream.prefix(self._ahead.get(text.number, Mark()).cursor.place.offset))

    def _is_old(self, path: Path) -> bool:
        with suppress(OSError):
            return bool(self.old_until) and path.stat().st_ctime <= self.old_until
        return False
