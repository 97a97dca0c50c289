"""Read a pipe in turns, as a file that grows, so that text which trickles in is not left waiting in memory."""

import select
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from mlm_pretrain.formats import documents
from mlm_pretrain.formats.problems import Report, Rewritten, Stopped, Unreadable
from mlm_pretrain.formats.sections import Section
from mlm_pretrain.formats.streams import CHUNK, Stream
from producer.sources.inputs import Source

TURN_SECONDS = 10.0  # of waiting for the writer
_FLOWING = 1 << 20  # bytes. So many within a turn fill batches by themselves, and the turn goes on.
_HEAD, _RECENT = 4 * CHUNK, 4 << 20  # bytes that the next turn can read again


class Pipe:
    """A turn that ends looks like the end of a file. After a stop, the pipe ends with what has been written to it."""

    def __init__(self, source: Source, path: Path, stop: threading.Event) -> None:
        self._source, self._path, self._stop = source, path, stop
        self.has_ended = False
        self._file: IO[bytes] | None = None  # It is opened at its first turn, since a named pipe waits for its writer.
        self._cursor = documents.Cursor()
        self._head, self._recent, self._base = b"", bytearray(), 0  # `_recent` starts at the offset `_base`.
        self._needed = 0  # the first byte, beyond the head, that the next turn reads
        self._waited, self._flowed = 0.0, 0
        self._left_after_stop = 2 * CHUNK  # more than a pipe holds

    def turn(self, report: Report, halt: threading.Event) -> Iterator[Section]:
        """The sections that have come since the last turn."""
        self.has_ended |= self._stop.is_set() and not self._file
        if self.has_ended:
            return
        self._waited, self._flowed = 0.0, 0
        try:
            self._file = self._file or self._source.open(self._path)
            stream, name, reading = _Turn(self, self._file, halt), self._path.name, self._source.reading
            for section, cursor in documents.read(stream, name, reading, self._cursor, report, lambda: self.has_ended):
                self._cursor = cursor
                if stream.can_jump and not stream.is_transcoded and not stream.hole:
                    self._needed = cursor.place.offset - CHUNK
                yield section
        except Rewritten:
            self.has_ended = True
            raise Unreadable("unreadable_file", "its first bytes misled as to its format. Give --format.") from None
        except (Unreadable, OSError):
            if self.has_ended or not self._is_turn_over():  # Else the turn has only cut it short.
                self.has_ended = True
                raise
        self.has_ended |= not self._is_turn_over()

    def read(self, file: IO[bytes], offset: int, size: int) -> bytes:
        if offset < self._base:
            return self._head[offset : offset + size]
        if offset == self._base + len(self._recent):
            self._receive(file)
        return bytes(self._recent[offset - self._base : offset - self._base + size])

    def _receive(self, file: IO[bytes]) -> None:
        while not self.has_ended and not self._is_turn_over():
            began, is_stopping = time.monotonic(), self._stop.is_set()
            is_ready = select.select([file], [], [], 0 if is_stopping else 0.2)[0]
            self._waited += time.monotonic() - began
            if is_ready:
                data = file.read(CHUNK)
                self._left_after_stop -= len(data) * is_stopping
                self.has_ended = not data or self._left_after_stop <= 0
                self._keep(data)
                return
            self.has_ended = is_stopping

    def _is_turn_over(self) -> bool:
        can_resume = self._base <= max(0, self._needed)
        return self._waited >= TURN_SECONDS and can_resume

    def _keep(self, data: bytes) -> None:
        self._head += data[: _HEAD - len(self._head)]
        self._recent += data
        excess = max(0, len(self._recent) - _RECENT)
        del self._recent[:excess]
        self._base += excess
        self._flowed += len(data)
        if self._flowed >= _FLOWING:
            self._waited, self._flowed = 0.0, 0


def turns(pipes: Collection[Pipe], stop: threading.Event) -> Iterator[bool]:
    """Yield for each round of turns, and whether it is the last."""
    while not all(pipe.has_ended for pipe in pipes):
        yield False
    if pipes and stop.is_set():  # A pipe that a stop has ended is not one without text.
        raise Stopped
    yield True


class _Turn(Stream):
    def __init__(self, pipe: Pipe, file: IO[bytes], halt: threading.Event) -> None:
        self._pipe = pipe
        super().__init__(file, halt)
        self.can_jump = not self.packing

    def jump(self, offset: int) -> None:
        self._start, self.position = b"", self.hole + offset

    def _read(self, size: int) -> bytes:
        data = self._pipe.read(self.file, self.position, size)
        self.position += len(data)
        return data
