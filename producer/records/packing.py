"""Decide which tokens go in which record. Each goes in exactly one."""

import itertools
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator

import numpy as np

from producer.records.tokenizing import INSIDE_WORD, LINE, SENTENCE, WORD, Tokens

Span = tuple[int, int]  # A stretch of one section. In a record, a separator follows each.

FULL = 0.955  # Records are promised to be 95% full from this length on, and the last of a batch is short.
FULL_FROM_LENGTH = 512
_GAP = 0.04  # the share of a record that is not worth filling
_LOOK_AHEAD = 32  # sections


def pack(tokens: Tokens, max_length: int) -> list[list[Span]]:
    """Whole sentences, unless they are so long that records would stay too empty."""
    packer = _Packer(tokens, max_length)
    records = list(packer.records(split_sentences=False))
    used = sum(1 + sum(end - start + 1 for start, end in record) for record in records[:-1])
    if max_length >= FULL_FROM_LENGTH and used < FULL * max_length * (len(records) - 1):
        return list(packer.records(split_sentences=True))
    return records


class _Packer:
    def __init__(self, tokens: Tokens, max_length: int) -> None:
        self._room = max_length - 2
        self._gap = max(int(_GAP * max_length), 16)
        edges = [0, *itertools.accumulate(tokens.lengths)]
        self._sections = [(start, end) for start, end in itertools.pairwise(edges) if end > start]
        levels = np.append(tokens.levels, np.uint8(SENTENCE))
        levels[edges] = SENTENCE
        self._cuts = {level: np.flatnonzero(levels >= level).data for level in (SENTENCE, LINE, WORD)}

    def records(self, split_sentences: bool) -> Iterator[list[Span]]:
        waiting = deque(self._sections)
        while waiting:
            record: list[Span] = []
            free = self._room
            while waiting and free > 0:
                start, end = waiting[0]
                cut = self._cut(start, end, free, SENTENCE)
                if split_sentences and cut < end and free - (cut - start) > self._gap:
                    cut = self._cut(start, end, free, WORD)
                free = _take(waiting, 0, cut, record, free)
                if cut < end:
                    break
            while free > self._gap and (filler := self._filler(waiting, free)):
                free = _take(waiting, *filler, record, free)
            yield record

    def _cut(self, start: int, end: int, free: int, highest: int) -> int:
        """The end of the last whole sentence that fits. One that fits no record is cut at a line, word or token."""
        if end - start <= free:
            return end
        for level in range(highest, INSIDE_WORD, -1):
            cuts = self._cuts[level]
            after = bisect_right(cuts, start + free)
            cut = max(start, cuts[after - 1])
            if cuts[after] - cut <= self._room:
                return cut
        return start + free

    def _filler(self, waiting: deque[Span], free: int) -> tuple[int, int] | None:
        """Which later section starts with the sentences that fill `free` best, and where they end."""
        cuts, best, most = self._cuts[SENTENCE], None, 0
        for index, (start, end) in enumerate(itertools.islice(waiting, 1, _LOOK_AHEAD), start=1):
            cut = min(end, cuts[bisect_right(cuts, start + free) - 1])
            if cut - start > most:
                best, most = (index, cut), cut - start
        return best


def _take(waiting: deque[Span], index: int, cut: int, record: list[Span], free: int) -> int:
    """Move a waiting section into the record as far as `cut`, and return the room that is left."""
    start, end = waiting[index]
    if cut == start:
        return free
    record.append((start, cut))
    if cut == end:
        del waiting[index]
    else:
        waiting[index] = cut, end
    return free - (cut - start) - 1
