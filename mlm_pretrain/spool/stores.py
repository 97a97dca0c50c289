"""The kinds of shelve that hold a shard's records, read without `shelve`: faster, read-only and within limits."""

import errno
import os
import re
import sqlite3
from pathlib import Path
from typing import Any

import numpy as np

from mlm_pretrain.common import BadShard
from mlm_pretrain.spool.format import DATA, INDEX, MAX_INDEX_BYTES, MAX_RECORD_BYTES, MAX_RECORDS, part, shelve_kind

COPY_AGAIN = "Copy or produce the shard again."

_INDEX_LINES = re.compile(rb"(?:'(?:0|[1-9]\d{0,17})', \(\d{1,18}, \d{1,18}\)(?:\r?\n|\Z))*+")
_PUNCTUATION_TO_SPACE = bytes.maketrans(b"',()", b"    ")


class DumbStore:
    """`STEM.dat` and its index `STEM.dir`."""

    def __init__(self, stem: Path, count: int) -> None:
        self._path = part(stem, DATA)
        self._descriptor: int | None = None
        entries = _read_index(part(stem, INDEX))[::-1]  # Of two lines with one key, the later counts.
        keys, rows = np.unique(entries[:, 0], return_index=True)
        _check_keys(len(keys), bool(np.array_equal(keys, np.arange(len(keys)))), count)
        self._places = entries[rows, 1:]
        offsets, sizes = self._places[np.argsort(self._places[:, 0])].T
        _check_size(int(sizes.max()))
        if (offsets[:-1] + sizes[:-1] > offsets[1:]).any():
            raise BadShard(f"the index gives two records the same place in the data. {COPY_AGAIN}")
        _check_length(self._path, int(offsets[-1] + sizes[-1]))

    def read(self, index: int) -> bytes:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        offset, size = self._places[index].tolist()
        # Not mmap: that would count the shard as our memory, and never hand the interpreter to the training thread.
        return os.pread(self._descriptor, size, offset)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class SqliteStore:
    """The one file that `shelve` writes by default from Python 3.13 on."""

    def __init__(self, path: Path, count: int) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        with path.open("rb") as file:
            header = file.read(32)
        page_size, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
        _check_length(path, max(100, pages * (65536 if page_size == 1 else page_size)))
        try:
            if not self._row("SELECT count(*) FROM sqlite_master WHERE type = 'table' AND name = 'Dict'")[0]:
                raise BadShard(f"{path.name} is an SQLite database, but not a shelve. Write it with `shelve`.")
            number = "CAST(CAST(key AS TEXT) AS INTEGER)"
            found, low, high, longest = self._row(
                f"SELECT count(*), min({number}), max({number}), max(length(value)) FROM Dict"
            )
        finally:
            self.close()
        _check_keys(found, (low, high) == (0, found - 1), count)
        _check_size(longest or 0)

    def read(self, index: int) -> bytes:
        row = self._row("SELECT CAST(value AS BLOB) FROM Dict WHERE key = ?", str(index).encode())
        return row[0] if row and row[0] else b""

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _row(self, query: str, *parameters: bytes) -> Any:
        try:
            if self._connection is None:  # Immutable, or SQLite would leave its side files in the spool.
                address = f"{self._path.absolute().as_uri()}?immutable=1"
                self._connection = sqlite3.connect(address, uri=True, check_same_thread=False)
            return self._connection.execute(query, parameters).fetchone()
        except (sqlite3.Error, UnicodeError) as error:
            if getattr(error, "sqlite_errorname", "").startswith("SQLITE_IOERR"):
                raise OSError(errno.EIO, str(error), self._path) from None
            raise BadShard(f"{self._path.name} is damaged ({error}). {COPY_AGAIN}") from None


def open_store(stem: Path, suffixes: tuple[str, ...], count: int) -> DumbStore | SqliteStore:
    """Check that it holds exactly the keys "0" to "N-1". A store keeps a file open from `read` to `close`."""
    if DATA in suffixes:
        return DumbStore(stem, count)
    path = part(stem, suffixes[0])
    if (kind := shelve_kind(path)) == "SQLite":
        return SqliteStore(path, count)
    raise BadShard(
        f"{path.name} is a {kind} shelve, whose format depends on the machine that wrote it. In the producer, open it "
        "with `shelve.Shelf(dbm.dumb.open(name, 'n'))` instead of `shelve.open(name)`; docs/shard-format.md shows "
        "how to convert the shards that you have."
    )


def _read_index(path: Path) -> np.ndarray:
    """A row of key, offset and size for each line."""
    too_large = f"the index is over the limit of {MAX_INDEX_BYTES:,} bytes or {MAX_RECORDS:,} records. Split the shard."
    if path.stat().st_size > MAX_INDEX_BYTES:
        raise BadShard(too_large)
    text = path.read_bytes()
    if text.count(b"\n") > MAX_RECORDS:
        raise BadShard(too_large)
    if (end := _INDEX_LINES.match(text).end()) < len(text):  # type: ignore[union-attr]
        number, line = text.count(b"\n", 0, end) + 1, text[end : end + 60].partition(b"\n")[0].decode("latin-1")
        raise BadShard(f"line {number} of the index is {line!r}, not like \"'0', (0, 404)\". {COPY_AGAIN}")
    return np.fromstring(text.translate(_PUNCTUATION_TO_SPACE), dtype=np.int64, sep=" ").reshape(-1, 3)


def _check_keys(found: int, numbered_from_zero: bool, count: int) -> None:
    if found != count:
        raise BadShard(
            f"the manifest's samples_num is {count:,}, but the index has {found:,} records. "
            "Copy the shard again, or correct samples_num."
        )
    if not numbered_from_zero:
        raise BadShard(f'the keys of its records are not "0" to "{count - 1}". Number them from 0, without gaps.')


def _check_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise BadShard(f"a record has {size:,} bytes, over the limit of {MAX_RECORD_BYTES:,}. Produce shorter records.")


def _check_length(path: Path, needed: int) -> None:
    if (size := path.stat().st_size) < needed:
        raise BadShard(f"{path.name} is truncated: it has {size:,} bytes of {needed:,}. {COPY_AGAIN}")
