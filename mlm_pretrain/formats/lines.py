"""Decoded lines, and a place among them that a later run can go back to."""

import codecs
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mlm_pretrain.formats import encodings
from mlm_pretrain.formats.encodings import MARK_BAD
from mlm_pretrain.formats.problems import MAX_RECORD, Rewritten, Unreadable
from mlm_pretrain.formats.streams import CHUNK, Unpacked

LONG_LINE = 1 << 18  # bytes; a longer line comes in fragments
_CHECKED = 256  # bytes at the file's start, and before a place, that must not have changed

Detect = Callable[[bytes, str | None], str | None]  # as `encodings.detect`


class Place(NamedTuple):
    offset: int = 0  # in the decompressed bytes
    line: int = 0  # whole lines before it
    check: int = 0
    encoding: str | None = None


class Lines:
    """Iterates over lines, each ending in "\\n" whatever the file has. Only a fragment of a long line does not.

    `finished` says whether the file's writer is done. Until then, a last line with no line end is left alone.
    """

    def __init__(
        self, contents: Unpacked, start: Place, encoding: str | None, detect: Detect, finished: Callable[[], bool]
    ) -> None:
        self._stream, self.finished = contents.stream, finished
        self.damage: Unreadable | None = None  # What ended the lines early.
        self.number = 0  # of the line that was yielded last
        self._whole_lines = self._offset = 0
        self._chunks: Iterator[bytes] = iter(contents.chunk, b"")
        self._buffer, self._base = b"", 0  # The buffer starts at the offset `_base`.
        self._fill(CHUNK)
        named = encoding or encodings.declared(self._buffer)
        self._detect, self._is_named = detect, bool(named)
        self._encoding = detect(self._buffer, named or start.encoding)
        self._can_jump = self._stream.can_jump
        if self._encoding and self._encoding.startswith(("utf-16", "utf-32", "iso2022")):
            self._transcode(self._encoding)
        self._start = self._buffer[:_CHECKED]
        head = self._buffer[:CHUNK].decode(self._encoding or "utf-8", MARK_BAD)
        self.head = (head.replace("\r\n", "\n").replace("\r", "\n") if "\r" in head else head).lstrip("\ufeff")
        self._seek(start)

    def place(self) -> Place:
        """The place after the line that was yielded last."""
        end = self._offset - self._base
        check = zlib.crc32(self._start[: self._offset] + self._buffer[max(0, end - _CHECKED) : end])
        return Place(self._offset, self._whole_lines, check, self._encoding)

    def _seek(self, place: Place) -> None:
        if self._can_jump and place.offset - _CHECKED > len(self._buffer):
            self._buffer, self._base = b"", place.offset - _CHECKED
            self._stream.jump(self._base)
        while self._base + len(self._buffer) < place.offset:
            self._offset = self._base + len(self._buffer)
            if not self._fill(CHUNK):
                raise self.damage or Rewritten
        self._offset, self._whole_lines = place.offset, place.line
        if self.place().check != place.check:
            raise Rewritten

    def __iter__(self) -> Iterator[str]:
        more = True
        while more:
            more = self._fill(self._base + len(self._buffer) - self._offset + CHUNK)
            unread = self._buffer[self._offset - self._base :]
            lines = unread.splitlines(keepends=True)
            # A last CR may be the first half of a CRLF.
            rest = lines.pop() if lines and not unread.endswith(b"\n" if more else (b"\n", b"\r")) else b""
            encoding = self._encoding_of(unread)
            for line in lines:
                self._offset += len(line)
                self.number = self._whole_lines = self._whole_lines + 1
                yield line.rstrip(b"\r\n").decode(encoding, MARK_BAD).lstrip("\ufeff") + "\n"
            if len(rest) > LONG_LINE:
                yield from self._fragments(encoding)
                more = True
            elif rest and not more and not self.damage and self.finished():
                self._offset += len(rest)
                self.number = self._whole_lines + 1
                yield rest.decode(encoding, MARK_BAD).lstrip("\ufeff").rstrip("\x1a") + "\n"
        if self.damage and self._stream.is_member:  # An archive has no place to go on from in a document that is cut.
            raise self.damage

    def whole(self) -> Iterator[str | None]:
        """Whole lines, for formats that need them. None stands for one that is over the limit."""
        fragments: list[str] = []
        size = 0
        for text in self:
            size += len(text)
            if size <= MAX_RECORD:
                fragments.append(text)
            if text[-1] == "\n":
                yield "".join(fragments) if size <= MAX_RECORD else None
                fragments, size = [], 0

    def _fragments(self, encoding: str) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder(encoding)(MARK_BAD)
        self.number, first = self._whole_lines + 1, True
        while True:
            more = self._fill(CHUNK)
            unread = self._buffer[self._offset - self._base :]
            if encoding != (encoding := self._encoding_of(unread)):
                decoder = codecs.getincrementaldecoder(encoding)(MARK_BAD)
            data = (unread.splitlines(keepends=True) or [b""])[0]
            if more and data == unread:
                data = data.removesuffix(b"\r")
            ended = data.endswith((b"\n", b"\r"))
            if not ended and not more and not self.finished():
                raise Unreadable("damaged_file", "its last line is still being written.")
            self._offset += len(data)
            self._whole_lines += ended
            text = decoder.decode(data.rstrip(b"\r\n"), final=ended or not more)
            text, first = text.lstrip("\ufeff") if first else text, False
            if ended or not more:
                yield text + "\n"
                return
            if text:
                yield text

    def _encoding_of(self, unread: bytes) -> str:
        """A file can be ASCII for a long way, so the encoding stays open until some bytes show it."""
        if not self._encoding and not unread.isascii():
            self._fill(len(unread) + CHUNK)
            self._encoding = self._detect(self._buffer[self._offset - self._base :].replace(b"\0", b""), None)
        if not self._is_named:
            encodings.refuse_mojibake(unread, self._encoding)
        return self._encoding or "utf-8"

    def _fill(self, wanted: int) -> bool:
        """Read until `wanted` bytes are unread. False if the file has no more."""
        used = max(0, self._offset - self._base - _CHECKED)
        parts = [self._buffer[used:]]
        self._base += used
        missing = self._offset + wanted - self._base - len(parts[0])
        try:
            while missing > 0 and (chunk := next(self._chunks, None)) is not None:
                parts.append(chunk)
                missing -= len(chunk)
        except Unreadable as error:
            self.damage = error
        self._buffer = b"".join(parts)
        return missing <= 0 or any(parts[1:])

    def _transcode(self, encoding: str) -> None:
        """In UTF-16 a line end cannot be found byte by byte, so the rest of this class is given UTF-8."""

        def as_utf8(start: bytes, chunks: Iterator[bytes]) -> Iterator[bytes]:
            decoder = codecs.getincrementaldecoder(encoding)(MARK_BAD)
            for chunk in itertools.chain([start], chunks):
                yield decoder.decode(chunk).encode(errors="surrogatepass")
            if self.finished():
                yield decoder.decode(b"", final=True).encode(errors="surrogatepass")

        self._chunks = as_utf8(self._buffer, self._chunks)
        self._buffer, self._encoding, self._can_jump = b"", "utf-8", False
        self._stream.is_transcoded = True
        self._fill(CHUNK)
