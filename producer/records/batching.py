"""Go over a source's files, pass after pass, and gather what is new in batches.

Where a batch ends depends only on the text, so any number of workers, and any restart, make the same batches.
"""

import functools
import hashlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mlm_pretrain.config.produce import ProduceConfig
from producer.cleaning import held_out as selecting
from producer.publishing.accounts import Rejections
from producer.publishing.state import Mark, State
from producer.reading import documents
from producer.reading.documents import Cursor
from producer.reading.problems import Rewritten, Unreadable
from producer.reading.sections import Section
from producer.reading.sources import Signature, Source
from producer.reading.streams import Stream

log = logging.getLogger(__name__)

BATCH = 1 << 19  # bytes of UTF-8, which are about as many tokens in any language
PIPE = Signature(inode=0, size=0, modified=0)  # Whatever comes through a pipe is new, so its marks are never used.


@dataclass
class Batch:
    """Text, and what the state must note when the text's records are taken up."""

    pass_number: int
    sections: list[Section] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    size: int = 0
    progress: float = 0.0  # through the pass
    ends_pass: bool = False
    whole_pass: bool = False  # It ends a pass of which nothing had been read before.


class Reader:
    """Reads one source ahead of the state, and so remembers the documents that are still on their way to it."""

    def __init__(
        self,
        source: Source,
        config: ProduceConfig,
        state: State,
        rejections: Rejections,
        finished: Callable[[Path], bool],
        stop: threading.Event,
    ) -> None:
        self.source, self._config, self._state = source, config, state
        self._rejections, self._finished, self._stop = rejections, finished, stop
        self._part = config.part_of
        self._selects = config.deduplicate or config.held_out > 0 or self._part[1] > 1
        self.in_flight: set[tuple[int, bytes]] = set()
        self._failed: dict[Path, tuple[int, Signature]] = {}
        self._position = 0  # in the open file

    def seed(self, *numbers: int) -> list[int]:
        name = hashlib.sha256(ascii(self.source.name).encode()).digest()
        return [self._config.seed, int.from_bytes(name[:4]), *self._part, *numbers]

    def batches(self, number: int) -> Iterator[Batch]:
        """What pass `number` has not had yet. The last batch may be empty."""
        files = list(self.source.files(self._rejections.unreadable).items())
        files = [files[index] for index in np.random.default_rng(self.seed(0, number)).permutation(len(files))]
        total, before = max(1, sum(signature.size for _, signature in files)), 0
        batch, whole = Batch(number), True
        for path, signature in [*files, *((pipe, PIPE) for pipe in self.source.pipes)]:
            marks = [] if signature is PIPE else self._state.marks(self.source.name, number, path, signature.inode)
            whole = whole and not marks
            if not self._is_done(path, signature, marks, number):
                cursor, finished = Cursor(), self._finished(path)
                for section, cursor in self._read(path, signature, marks, number):
                    if section:
                        self._select(section, batch)
                    if batch.size >= BATCH:
                        batch.marks.append(Mark(path, signature, cursor, done=False))
                        batch.progress = (before + min(self._position, signature.size)) / total
                        yield batch
                        batch = Batch(number)
                batch.marks.append(Mark(path, signature, cursor, done=finished and path not in self._failed))
            before += signature.size
        batch.progress, batch.ends_pass, batch.whole_pass = 1.0, True, whole
        yield batch

    def _is_done(self, path: Path, signature: Signature, marks: list[Mark], number: int) -> bool:
        failed = self._failed.get(path) == (number, signature)  # The next run tries it again, but this one need not.
        # Under another name it may be another file: inodes are used again, and archives give their files one time.
        return failed or any(mark.done and (mark.path, mark.signature) == (path, signature) for mark in marks)

    def _read(
        self, path: Path, signature: Signature, marks: list[Mark], number: int
    ) -> Iterator[tuple[Section | None, Cursor]]:
        """Go on from the furthest mark that fits the file. That mark's cursor comes first, with no section."""
        marks = [mark for mark in marks if mark.cursor != Cursor()]
        self._failed.pop(path, None)
        try:
            for mark in marks:
                with suppress(Rewritten):
                    yield from self._read_from(path, mark.cursor)
                    return
            if any(mark.path == path for mark in marks):
                if not self._finished(path):
                    yield None, marks[0].cursor  # It may be a copy in progress, which will have the old text again.
                    return
                log.warning("%s no longer holds what was read from it, so all of it is taken as new", path)
                self._rejections.forget(path)
            yield from self._read_from(path, Cursor())
        except (Unreadable, OSError) as error:
            if self._finished(path):
                self._rejections.file(path, error)
                self._failed[path] = number, signature

    def _read_from(self, path: Path, start: Cursor) -> Iterator[tuple[Section | None, Cursor]]:
        yield None, start
        reject, finished = self._rejections.of_lines(path), functools.partial(self._finished, path)
        with self.source.open(path) as file:
            stream = Stream(file, self._stop)
            for item in documents.read(stream, path.name, self.source.reading, start, reject, finished):
                self._position = stream.position
                yield item

    def _select(self, section: Section, batch: Batch) -> None:
        fate = "documents"
        if self._selects:
            key = selecting.digest(section.text)
            if not selecting.is_in_part(key, *self._part):
                fate = "other_parts"
            elif selecting.is_held_out(key, self._config.held_out):
                fate = "held_out"
            elif self._config.deduplicate and self._is_duplicate(key, batch):
                fate = "duplicates"
        if not section.start and (fate == "documents" or not batch.pass_number):  # What is left out counts once.
            batch.counts[fate] += 1
        if fate == "documents":
            batch.sections.append(section)
            batch.size += len(section.text.encode()) + 8  # Very short documents cost more than their text.
        elif fate == "held_out" and (text := section.body.strip()):
            batch.held_out.append(text)
            batch.size += len(text)

    def _is_duplicate(self, key: bytes, batch: Batch) -> bool:
        number = batch.pass_number
        if (number, key) in self.in_flight or self._state.has_seen(self.source.name, number, key):
            return True
        self.in_flight.add((number, key))
        batch.digests.append(key)
        return False
