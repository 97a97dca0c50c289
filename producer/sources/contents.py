"""Tell what a file begins with, whatever its name and its compression."""

import io
import itertools
import os
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mlm_pretrain.formats import documents
from mlm_pretrain.formats.documents import Cursor
from mlm_pretrain.formats.problems import Report, Rewritten, Unreadable, contained
from mlm_pretrain.formats.rows import Reading
from mlm_pretrain.formats.sections import Section
from mlm_pretrain.formats.streams import Stream
from producer.sources.inputs import Source

BEGINNING = 1 << 16  # bytes
_TAIL = 256
_MAX_AHEAD = 1 << 20  # bytes that are read, and held until it is known whether they are taken


class Prefix(NamedTuple):
    """So many of a file's first bytes, decompressed, and their checksum."""

    length: int = 0
    checksum: int = 0

    @classmethod
    def of(cls, data: bytes) -> "Prefix":
        return cls(len(data), zlib.crc32(data))

    def extended(self, chunk: bytes, offset: int) -> "Prefix":
        if not offset <= self.length < offset + len(chunk):
            return self
        return Prefix(offset + len(chunk), zlib.crc32(chunk[self.length - offset :], self.checksum))


def keys(beginning: bytes) -> list[int]:
    """One for its first 1, 2, 4 ... bytes. A file is listed under its last key, which any longer copy has too."""
    return [1 << n << 32 | zlib.crc32(beginning[: 1 << n]) for n in range(len(beginning).bit_length())]


class Truncated(Unreadable):
    """The file was emptied while it was open, as logrotate's `copytruncate` does."""


class TrackedStream(Stream):
    """Extends a prefix by what is read beyond it."""

    def __init__(self, file: BinaryIO, stop: threading.Event, prefix: Prefix) -> None:
        super().__init__(file, stop)
        self._prefix, self._offset, self._tail = prefix, 0, b""
        self._ahead: deque[tuple[bytes, int]] = deque()  # chunks, and their offsets
        self._may_be_emptied = self.can_jump and isinstance(file, io.FileIO)

    def prefix(self, taken: int) -> Prefix:
        """Of so many bytes. What follows them, such as half a line or a closing tag, may yet change."""
        while self._ahead:
            chunk, offset = self._ahead[0]
            if offset + len(chunk) > taken and not self.is_transcoded:
                return self._prefix.extended(chunk[: max(0, taken - offset)], offset)
            self._prefix = self._prefix.extended(*self._ahead.popleft())
        return self._prefix

    def jump(self, offset: int) -> None:
        super().jump(offset)
        self._offset, self._tail = offset, b""

    def chunks(self) -> Iterator[bytes]:
        for chunk in super().chunks():
            self._check_tail()
            self._ahead.append((chunk, self._offset))
            while self._offset - self._ahead[0][1] > _MAX_AHEAD:
                self._prefix = self._prefix.extended(*self._ahead.popleft())
            self._offset, self._tail = self._offset + len(chunk), (self._tail + chunk[-_TAIL:])[-_TAIL:]
            yield chunk
        self._check_tail()

    def _check_tail(self) -> None:
        size = len(self._tail)
        if self._may_be_emptied and os.pread(self.file.fileno(), size, self.hole + self._offset - size) != self._tail:
            raise Truncated("damaged_file", "it was emptied while it was read.")


@dataclass(frozen=True)
class Contents:
    """Looks into a source's files. Each method may raise `Unreadable` or `OSError`."""

    source: Source
    stop: threading.Event

    def beginning(self, path: Path) -> bytes:
        data = b""
        with self.source.open(path) as file, suppress(Unreadable), contained():  # Reading it will say what is wrong.
            for chunk in Stream(file, self.stop).chunks():
                if len(data := data + chunk) >= BEGINNING:
                    break
        return data[:BEGINNING]

    def begins_with(self, path: Path, prefix: Prefix) -> bool:
        found = Prefix()
        with self.source.open(path) as file, contained():
            for chunk in Stream(file, self.stop).chunks():
                found = found.extended(chunk[: prefix.length - found.length], found.length)
                if found.length == prefix.length:
                    break
        return found == prefix

    def paragraphs_of_files_by_line(self) -> Iterator[Section]:
        """The sections that a state of format 2 has had of the files that are now read by line."""
        now, then = self.source.reading, self.source.reading.by_paragraphs_if_open()
        for path in self.source.files():
            with suppress(Unreadable, OSError):
                if any(cursor.by_line for _, cursor in itertools.islice(self.read(path, now, Cursor(), Report()), 1)):
                    yield from (section for section, _ in self.read(path, then, Cursor(), Report()))

    def fits(self, path: Path, cursor: Cursor) -> bool:
        """A cursor checks all the text before it in a format without lines, but otherwise only both its ends."""
        with suppress(Rewritten):
            next(self.read(path, self.source.reading, cursor, Report()), None)
            return True
        return False

    def read(self, path: Path, reading: Reading, start: Cursor, report: Report) -> Iterator[tuple[Section, Cursor]]:
        with self.source.open(path) as file:
            yield from documents.read(Stream(file, self.stop), path.name, reading, start, report)
