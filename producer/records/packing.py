"""Decide which tokens go in which record. Each goes in exactly one."""

import itertools
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from producer.records.tokenizing import INSIDE_WORD, LINE, SENTENCE, WORD, Tokens

_FULL = 0.955  # Records of long documents are 95% full from the next length on, and the last of a batch is short.
_FULL_FROM_LENGTH = 512
_GAP = 0.04  # the share of a record that is not worth filling
_LOOK_AHEAD = 32  # sections


class Span(NamedTuple):
    """A stretch of one section. In a record, a separator follows each."""

    start: int
    end: int
    is_whole: bool  # a text that fits a record, and not a part of a long one
    role: int = 0  # of a pair's text: 1 for the question, 2 the answer, and 3 a negative


def pack(tokens: Tokens, max_length: int, *, whole_texts: bool) -> list[list[Span]]:
    """Whole sentences, unless they are so long that records would stay too empty."""
    packer = _Packer(tokens, max_length, whole_texts)
    records = list(packer.records(split_sentences=False))
    used = sum(1 + sum(end - start + 1 for start, end, *_ in record) for record in records[:-1])
    if max_length >= _FULL_FROM_LENGTH and used < _FULL * max_length * (len(records) - 1):
        return list(packer.records(split_sentences=True))
    return records


def pack_pairs(tokens: Tokens, sizes: Sequence[int], max_length: int) -> list[list[Span]]:
    """The last sections are pairs of these `sizes`. Each stays in one record, and its longest texts give way."""
    edges = [0, *itertools.accumulate(tokens.lengths)]
    texts, records, free = itertools.pairwise(edges[len(tokens.lengths) - sum(sizes) :]), list[list[Span]](), 0
    for size in sizes:
        own, room = [*itertools.islice(texts, size)], max_length - 1 - size
        lengths = sorted(end - start for start, end in own)
        longest = max((room - sum(lengths[:whole])) // (size - whole) for whole in range(size))
        spans = [Span(start, min(end, start + max(0, longest)), True, role) for role, (start, end) in enumerate(own, 1)]
        if (needed := sum(span.end - span.start + 1 for span in spans)) > free:
            records.append([])
            free = max_length - 1
        records[-1] += spans
        free -= needed
    return records


class _Packer:
    def __init__(self, tokens: Tokens, max_length: int, whole_texts: bool) -> None:
        self._room = max_length - 2
        self._gap = max(int(_GAP * max_length), 16)
        edges = [0, *itertools.accumulate(tokens.lengths)]
        self._sections = [
            Span(a, b, whole_texts and b - a <= self._room) for a, b in itertools.pairwise(edges) if b > a
        ]
        levels = np.append(tokens.levels, np.uint8(SENTENCE))
        levels[edges] = SENTENCE
        self._cuts = {level: np.flatnonzero(levels >= level).data for level in (SENTENCE, LINE, WORD)}

    def records(self, split_sentences: bool) -> Iterator[list[Span]]:
        waiting = deque(self._sections)
        while waiting:
            record: list[Span] = []
            free = self._room
            while waiting and free > 0:
                start, end, is_whole, _ = waiting[0]
                if is_whole and end - start > free:
                    break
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
        """Which later text, or first sentences of a long one, fill `free` best, and where they end."""
        cuts, best, most = self._cuts[SENTENCE], None, 0
        for index, (start, end, is_whole, _) in enumerate(itertools.islice(waiting, 1, _LOOK_AHEAD), start=1):
            cut = end if is_whole else min(end, cuts[bisect_right(cuts, start + free) - 1])
            if most < cut - start <= free:
                best, most = (index, cut), cut - start
        return best


def _take(waiting: deque[Span], index: int, cut: int, record: list[Span], free: int) -> int:
    """Move a waiting section into the record as far as `cut`, and return the room that is left."""
    start, end, is_whole, _ = waiting[index]
    if cut == start:
        return free
    record.append(Span(start, cut, is_whole))
    if cut == end:
        del waiting[index]
    else:
        waiting[index] = Span(cut, end, is_whole)
    return free - (cut - start) - 1
