"""The bytes of a file or a pipe, decompressed."""

import bz2
import gzip
import lzma
import re
import select
import sys
import threading
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from producer.reading.problems import Stopped, Unreadable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK = 1 << 16
COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}

# Not xopen: of gzip and zstd it drops the last block of text before any damage, which is all of a small file. It also
# takes text that starts with "BZh" for bzip2, and what pzstd writes for text.
_OPENERS: dict[str, Any] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda file: zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}),  # for --long
}
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<parquet>PAR1[\0-\x08\x15-\x1f])"
)


class Stream:
    """An unbuffered file, whose first bytes say how it is packed. Reading it can be interrupted."""

    def __init__(self, file: BinaryIO, stop: threading.Event) -> None:
        self.file, self._stop = file, stop
        self.position = 0  # in the file as it is stored
        self._seekable = file.seekable()
        self._start = b""
        while len(self._start) < 16 and (more := self._read(16)):
            self._start += more
        magic = _MAGIC.match(self._start)
        self.packing = magic.lastgroup if magic else None
        self.can_jump = self._seekable and not self.packing

    def read(self, size: int = CHUNK) -> bytes:
        data, self._start = self._start[:size], self._start[size:]
        return data or self._read(size)

    def jump(self, offset: int) -> None:
        self._start, self.position = b"", self.file.seek(offset)

    def chunks(self) -> Iterator[bytes]:
        try:
            read = _OPENERS[self.packing](self).read1 if self.packing in _OPENERS else self.read
            yield from iter(lambda: read(CHUNK), b"")
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            cause = "it is cut short" if isinstance(error, EOFError) else str(error)
            raise Unreadable("damaged_file", f"cannot read to its end ({cause}). Copy it again.") from None

    def _read(self, size: int) -> bytes:
        while not self._stop.is_set():
            if self._seekable or select.select([self.file], [], [], 0.2)[0]:
                data = self.file.read(size)
                self.position += len(data)
                return data
        raise Stopped
