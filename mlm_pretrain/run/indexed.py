"""The metrics and the ledger: their sums, and a way to their rare lines, at a cost that does not grow with them.

Both go by a line's text, without parsing it. A name cannot imitate a key, since its quotes are escaped.
"""

import os
import re
import sys
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO, ClassVar

import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.run.journal import Line, decode
from mlm_pretrain.run.summary import Summarized, Summary

Measure = Callable[[bytes], float]

# A summary's body is the index: sorted numbers, each with the hash of a key above the offset of its line.
_ENTRY, _OFFSET_BITS, _HASH_BITS = np.dtype("<u8"), 40, 24


def _count_of(text: str) -> Measure:
    return lambda block: block.count(text.encode())


def _sum_of(key: str) -> Measure:
    pattern = re.compile(rb'"%s": (\d+(?:\.\d+)?(?:e-\d+)?)[,}]' % key.encode())
    return lambda block: sum(map(float, pattern.findall(block)))


class Indexed(Summarized):
    MEASURES: ClassVar[Mapping[str, Measure]]
    KEYS: ClassVar[Sequence[re.Pattern[bytes]]] = ()

    def totals(self, *names: str) -> list[float]:
        """Of these `MEASURES`."""
        with self._summary() as summary:
            return list(self._sums(names, summary, sys.maxsize).values())

    def having(self, key: str) -> Iterator[Line]:
        """The lines with a text that one of the `KEYS` matches, in order."""
        with self._summary() as summary:
            offsets = _look_up(summary, key.encode())
        with suppress(FileNotFoundError), self.path.open("rb", buffering=1024) as file:
            for offset in offsets:
                file.seek(offset)
                if key.encode() in (text := file.readline()):  # Keys may share a hash.
                    yield from decode([text])
        yield from self.forwards(key, summary.covers)

    def mentions(self, key: str) -> bool:
        """Also in a line that is waiting for room on the disk."""
        with self._lock:
            return key.encode() in self._unwritten or any(self.having(key))

    def _sums(self, names: Iterable[str], summary: Summary, end: int) -> dict[str, float]:
        sums = {name: summary.sums.get(name, 0) for name in names}
        for _, block in self.blocks(summary.covers, end):
            for name in sums:
                sums[name] += self.MEASURES[name](block)
        return sums

    def _extended(self, old: Summary, end: int) -> tuple[dict[str, float], int, Iterable[bytes]]:
        entries = array("Q")
        for start, block in self.blocks(old.covers, end):
            for found in (found for pattern in self.KEYS for found in pattern.finditer(block)):
                entries.append(_hash(found[0]) + start + block.rfind(b"\n", 0, found.start()) + 1)
        new = np.asarray(entries, _ENTRY)
        new.sort()
        return self._sums(self.MEASURES, old, end), old.length + new.nbytes, _merged(old.body, new)


class Metrics(Indexed):
    MEASURES: ClassVar = {key: _sum_of(key) for key in ("tokens", "seconds", "wait_seconds")} | {
        "skipped": _count_of('"skipped": [')
    }


class Ledger(Indexed):
    MEASURES: ClassVar = {"lost": _sum_of("lost")} | {
        outcome: _count_of(f'"outcome": "{outcome}"') for outcome in ("trained", "quarantined")
    }
    KEYS = tuple(map(re.compile, (rb'"(?:sha256|id|name)": "[^"\n]*"', rb'"flagged": "')))

    def flagged(self) -> Iterator[Line]:
        return self.having('"flagged": "')


def _hash(key: bytes) -> int:
    return zlib.crc32(key) % (1 << _HASH_BITS) << _OFFSET_BITS


def _look_up(summary: Summary, key: bytes) -> list[int]:
    start, size = summary.body.tell(), _ENTRY.itemsize

    def entry(place: int) -> int:
        return int.from_bytes(os.pread(summary.body.fileno(), size, start + place * size), "little")

    places, lowest = range(summary.length // size), _hash(key)
    first, last = (bisect_left(places, limit, key=entry) for limit in (lowest, lowest + (1 << _OFFSET_BITS)))
    return list(dict.fromkeys(entry(place) - lowest for place in places[first:last]))


def _merged(old: BinaryIO, new: NDArray[np.uint64]) -> Iterator[bytes]:
    while len(entries := np.frombuffer(old.read(1 << 16), _ENTRY)):
        within, new = np.split(new, [int(new.searchsorted(entries[-1]))])
        yield np.insert(entries, entries.searchsorted(within), within).tobytes()
    yield new.tobytes()
