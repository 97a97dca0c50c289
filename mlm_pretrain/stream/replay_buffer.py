"""The replay buffer: a bounded, uniform sample of records on disk, in files that only grow.

Each record gets a level at random: 0 for half of them, 1 for a quarter, and so on. The buffer is all the records from
some level up, and when it is too large, it gives up its lowest level. So nothing is ever rewritten, and a checkpoint
need only say how long each level's files were.
"""

import bisect
import itertools
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from mlm_pretrain.common import counted, files, log
from mlm_pretrain.run.append_only import AppendOnlyFile
from mlm_pretrain.run.progress import BufferExtent
from mlm_pretrain.text.records import PlainRecord

CAPACITY = 2**20  # records

_ENTRY = struct.Struct("<QII")  # of an index: a record's offset, size and CRC-32
_WORD_START, _SEQUENCE_START, _ROLE = 2**31, 2**30, 2**28  # A token is its id in 32 bits, with these marks on top.
_BUFFERED = 2**16


class ReplayBuffer:
    """Opening a buffer cuts its files back to `extent`. `sync` is safe on another thread."""

    def __init__(self, folder: Path, extent: BufferExtent) -> None:
        if extent.levels and not folder.exists():
            log.warning("%s is gone, so training goes on without the records that it had", folder)
            extent = BufferExtent()
        self._folder, self._lowest = folder, extent.lowest
        files.make_folder(folder)
        _remove(folder, lambda level: level >= extent.lowest + len(extent.levels))
        self._levels = {n: _Level(folder, n, *sizes) for n, sizes in enumerate(extent.levels, extent.lowest)}
        if not len(self):  # A buffer whose files were removed fills again at the pace of a new one.
            _remove(folder, lambda level: True)
            self._lowest, self._levels = 0, {}

    def __len__(self) -> int:
        return self.count()

    def count(self, after: BufferExtent | None = None) -> int:
        """The number of records, or with `after`, of those that have come since the buffer had that extent."""
        return sum(len(places) for _, places in self._places(after))

    @property
    def extent(self) -> BufferExtent:
        return BufferExtent(self._lowest, tuple((level.records, level.size) for level in self._kept()))

    def offer(self, records: Sequence[PlainRecord], rng: np.random.Generator) -> None:
        for record, number in zip(records, (rng.geometric(0.5, len(records)) - 1).tolist(), strict=True):
            if number >= self._lowest:
                for new in range(max(self._levels, default=self._lowest - 1) + 1, number + 1):
                    self._levels[new] = _Level(self._folder, new)
                self._levels[number].add(record)
        while len(self) > CAPACITY:
            self._lowest += 1

    def draw(self, count: int, rng: np.random.Generator, after: BufferExtent | None = None) -> list[PlainRecord]:
        """`count` different records. There are fewer only if the buffer has too few that are whole."""
        size = self.count(after)
        return list(itertools.islice(self._at(rng.choice(size, min(size, 8 * count), replace=False), after), count))

    def sample(self, most: int) -> list[tuple[int, int]]:
        """Where to `read` the records of as many of the highest levels as have no more than that together."""
        places: list[tuple[int, int]] = []
        for number, level in reversed([*enumerate(self._kept(), self._lowest)]):
            if len(places) + level.records > most:
                break
            places += ((number, place) for place in range(level.records))
        return places

    def read(self, level: int, place: int) -> PlainRecord | None:
        return self._levels[level].read(place)

    def sync(self) -> None:
        for level in list(self._levels.values()):
            level.sync()
        with suppress(FileNotFoundError):
            files.sync(self._folder)

    def _kept(self) -> list["_Level"]:
        return [level for number, level in self._levels.items() if number >= self._lowest]

    def _places(self, after: BufferExtent | None) -> list[tuple["_Level", range]]:
        had = {number: records for number, (records, _) in enumerate(after.levels, after.lowest)} if after else {}
        return [(one, range(had.get(n, 0), one.records)) for n, one in enumerate(self._kept(), self._lowest)]

    def _at(self, indices: np.ndarray, after: BufferExtent | None) -> Iterator[PlainRecord]:
        levels = self._places(after)
        starts = [0, *itertools.accumulate(len(places) for _, places in levels)]
        for index in indices.tolist():
            level, places = levels[found := bisect.bisect(starts, index) - 1]
            if record := level.read(places[index - starts[found]]):
                yield record


def prune(folder: Path, needed: Sequence[BufferExtent]) -> None:
    """Shrink the levels that the newest extent has given up to what the older ones still need."""
    kept = {number: sizes for extent in needed for number, sizes in enumerate(extent.levels, extent.lowest)}
    _remove(folder, lambda level: level < needed[-1].lowest and level not in kept)
    for number in kept.keys() & range(needed[-1].lowest):
        _Level(folder, number, *kept[number], quiet=True)  # Opening it cuts it back.


def _remove(folder: Path, unwanted: Callable[[int], bool]) -> None:
    for path in sorted(folder.glob("level-[0-9][0-9].*")):
        if unwanted(int(path.name[6:8])):
            files.remove(path)


class _Level:
    """A file of tokens, and its index."""

    def __init__(self, folder: Path, number: int, records: int = 0, size: int = 0, *, quiet: bool = False) -> None:
        self._tokens = _Column(folder / f"level-{number:02d}.tokens", size)
        self._index = _Column(folder / f"level-{number:02d}.index", records * _ENTRY.size)
        self._warned = False
        if (self.records, self.size) != (records, size) and not quiet:
            whole = bisect.bisect(range(self.records), self.size, key=lambda place: sum(self._entry(place)[:2]))
            self._index = _Column(self._index.path, whole * _ENTRY.size)
            stem, lost = self._tokens.path.with_suffix(""), counted(records - whole, "record")
            log.warning("the files of %s are missing or cut short, so training goes on without %s of them", stem, lost)

    @property
    def records(self) -> int:
        return self._index.size // _ENTRY.size

    @property
    def size(self) -> int:
        return self._tokens.size

    def add(self, record: PlainRecord) -> None:
        ids, word_starts, sequence_starts, roles = record
        tokens = (ids if word_starts is None else ids + _WORD_START * (word_starts != 0)).astype("<u4")
        if sequence_starts is not None:
            tokens[sequence_starts] += _SEQUENCE_START
            if roles is not None:
                tokens[[0, *sequence_starts]] += (_ROLE * roles).astype(tokens.dtype)
        data = tokens.tobytes()
        self._index.extend(_ENTRY.pack(self.size, len(data), zlib.crc32(data)))
        self._tokens.extend(data)

    def read(self, place: int) -> PlainRecord | None:
        offset, size, checksum = self._entry(place)
        if (data := self._tokens.read(offset, size)) and zlib.crc32(data) == checksum:
            word_starts, rest = np.divmod(np.frombuffer(data, "<u4").astype(np.int64), _WORD_START)
            roles = rest % _SEQUENCE_START // _ROLE
            marks = word_starts, np.flatnonzero(rest >= _SEQUENCE_START), roles[roles > 0]
            return PlainRecord(rest % _ROLE, *(column if column.any() else None for column in marks))
        if not self._warned:
            self._warned = True
            stem = self._tokens.path.with_suffix("")
            log.warning("the files of %s are damaged, so training goes on without the records that are hit", stem)
        return None

    def sync(self) -> None:
        self._tokens.sync()
        self._index.sync()

    def _entry(self, place: int) -> tuple[int, int, int]:
        return _ENTRY.unpack(self._index.read(place * _ENTRY.size, _ENTRY.size).ljust(_ENTRY.size, b"\0"))


class _Column(AppendOnlyFile):
    """A growing file that starts as its first `size` bytes, or as many as are left of them."""

    def __init__(self, path: Path, size: int) -> None:
        super().__init__(path, _BUFFERED)
        found = path.stat().st_size if path.exists() else 0
        if found > size:
            files.truncate(path, size)
        self._written, self._is_failing = min(found, size), False

    @property
    def size(self) -> int:
        with self._lock:
            return self._written + len(self._unwritten)

    def read(self, offset: int, size: int) -> bytes:
        """The bytes, or none for a part that cannot be read."""
        if offset + size > self.size:
            return b""
        with self._lock:
            start = offset - self._written
            waiting = bytes(self._unwritten[max(0, start) : max(0, start + size)])
        if len(waiting) == size:
            return waiting
        read = partial(self._read, offset, size - len(waiting))
        try:
            return (read() if self._is_failing else files.with_retries(read)) + waiting
        except OSError:
            self._is_failing = True  # Waiting again for each record would stall the run.
            return b""

    def _read(self, offset: int, size: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)

    def _write(self) -> None:
        """Write at the expected offset, so that later records are whole even if the file was cut or removed."""
        files.make_folder(self.path.parent)
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0) as file:
            while self._unwritten:
                count = os.pwrite(file.fileno(), self._unwritten, self._written)
                self._written += count
                del self._unwritten[:count]
