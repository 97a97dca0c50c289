"""The bytes of a file, a pipe or an archive's member, decompressed."""

import bz2
import gzip
import io
import lzma
import re
import select
import sys
import tarfile
import threading
import types
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

from mlm_pretrain.formats.problems import Stopped, Unreadable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK = 1 << 16
HEAD = 1024  # bytes that tell what a file holds
MAX_HELD = 512 << 20  # bytes of a file that is held in memory, because it is read from its end and cannot seek
_HOLE = bytes(16)
COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".lzma", ".lz4", ".zst", ".zstd"}
UNFINISHED_SUFFIXES = (".tmp", ".part", ".partial", ".crdownload", ".swp", "~")
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)


def _open_lz4(stream: "Stream") -> Any:
    import pyarrow

    file = types.SimpleNamespace(read=stream.read, closed=False, close=lambda: None)
    return pyarrow.CompressedInputStream(pyarrow.PythonFile(file, mode="r"), "lz4")


# Not xopen: of gzip and zstd it drops the last block of text before any damage, which is all of a small file. It also
# takes text that starts with "BZh" for bzip2, and what pzstd writes for text.
_OPENERS: dict[str, Any] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "lz4": _open_lz4,
    "zstd": lambda file: zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}),  # for --long
}
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8))|(?P<xz>\xfd7zXZ\0|\x5d\0\0..\xff{8})"
    rb"|(?P<lz4>\x04\x22\x4d\x18)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)",
    re.DOTALL,
)


def damaged(error: Exception) -> Unreadable:
    is_short = isinstance(error, EOFError) or "unexpected end" in str(error)
    cause = "it is cut short" if is_short else str(error)
    return Unreadable("damaged_file", f"cannot read to its end ({cause}). Copy it again.")


class Stream:
    """An unbuffered file, whose first bytes say how it is packed. Reading it can be interrupted."""

    def __init__(self, file: IO[bytes], stop: threading.Event, is_member: bool = False) -> None:
        self.file, self.stop, self.is_member = file, stop, is_member
        self.position = 0  # in the file as it is stored
        self.hole = 0  # zero bytes before its text
        self.seekable = not is_member and file.seekable()
        self._start = b""
        while len(self._start) < 16 and (more := self._read(16)):
            self._start += more
        magic = _MAGIC.match(self._start)
        self.packing = magic.lastgroup if magic else None
        self.can_jump = self.seekable and not self.packing
        self.is_transcoded = False  # Then places in its text are not offsets in its bytes.

    def read(self, size: int = CHUNK) -> bytes:
        data, self._start = self._start[:size], self._start[size:]
        return data or self._read(size)

    def jump(self, offset: int) -> None:
        self._start, self.position = b"", self.file.seek(self.hole + offset)

    def size(self) -> int:
        """As it is stored. Of a pipe, what has come so far."""
        if not self.seekable:
            return self.position
        size = self.file.seek(0, io.SEEK_END)
        self.file.seek(self.position)
        return size

    def chunks(self) -> Iterator[bytes]:
        try:
            read = _OPENERS[self.packing](self).read1 if self.packing else self.read
            chunks = iter(lambda: read(CHUNK), b"")
            if first := next(chunks, b""):
                yield self._after_hole(first, chunks) if first.startswith(_HOLE) and not self.is_member else first
                yield from chunks
        except DAMAGE as error:
            raise damaged(error) from None

    def _after_hole(self, chunk: bytes, chunks: Iterator[bytes]) -> bytes:
        """After `copytruncate`, a writer that was started with `>` goes on at its old offset, behind zeros."""
        while not (text := chunk.lstrip(b"\0")) and (more := next(chunks, b"")):
            self.hole, chunk = self.hole + len(chunk), more
        self.hole += len(chunk) - len(text or chunk)
        return text or chunk

    def _read(self, size: int) -> bytes:
        while not self.stop.is_set():
            if self.seekable or self.is_member or select.select([self.file], [], [], 0.2)[0]:
                data = self.file.read(size)
                self.position += len(data)
                return data
        raise Stopped


class Unpacked(io.RawIOBase):
    """What a stream decompresses to, as chunks or as a file. Its `head` can be looked at first."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.damage: Unreadable | None = None
        self.has_ended = False
        self.on_expansion: Callable[[int], None] | None = None  # It is told the size of each decompressed chunk.
        self._chunks, self._unread = stream.chunks(), b""
        with suppress(Unreadable):  # It is raised again after the bytes that came before it.
            while len(self._unread) < HEAD and (chunk := self._next()):
                self._unread += chunk
        self.head = self._unread[:HEAD]

    def chunk(self) -> bytes:
        """The next, or nothing at the end."""
        chunk, self._unread = self._unread or self._next(), b""
        self.has_ended = not chunk
        return chunk

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self.chunk()
        size = min(len(buffer), len(chunk))
        buffer[:size], self._unread = chunk[:size], chunk[size:]
        return size

    def with_seeking(self, kind: str) -> IO[bytes]:
        """For the formats that are read from their end."""
        if self.stream.can_jump and self.stream.seekable:
            return io.BufferedReader(_Seeking(self))
        held = io.BytesIO()
        while chunk := self.chunk():
            if held.write(chunk) and held.tell() > MAX_HELD:
                raise Unreadable(
                    "too_large",
                    f"{kind} that is packed or piped is read in memory, and this is over the limit of "
                    f"{MAX_HELD >> 20} MiB. Unpack it, and name the file.",
                )
        held.seek(0)
        return held

    def _next(self) -> bytes:
        if self.damage:
            raise self.damage
        try:
            chunk = next(self._chunks, b"")
            if self.on_expansion and self.stream.packing:
                self.on_expansion(len(chunk))
        except Unreadable as error:
            self.damage = error
            raise
        return chunk


class _Seeking(io.RawIOBase):
    """The stream as a library wants it, so that it still notes its position and can still be interrupted."""

    def __init__(self, contents: Unpacked) -> None:
        self._contents, self._stream = contents, contents.stream
        self._stream.jump(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = self._stream.size() if whence == io.SEEK_END else self._stream.position if whence else 0
        if origin + offset < 0:
            raise OSError("the file is too short")
        self._stream.jump(origin + offset)
        return self._stream.position

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except OSError as error:
            self._contents.damage = damaged(error)
            raise self._contents.damage from None
        buffer[: len(data)] = data
        return len(data)
