"""Gather text in batches, which are what a worker makes records of.

Where a batch ends depends only on the text, so any number of workers, and any restart, make the same batches.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlm_pretrain.formats.sections import Section
from producer.sources.reader import KEPT, Bookmark, Passage

BATCH = 1 << 19  # bytes of UTF-8, which are about as many tokens in any language


class Record(NamedTuple):
    """A record as a shard stores it."""

    data: bytes
    tokens: int  # to learn from: no separators, no padding
    unknown: int


class Result(NamedTuple):
    """What a worker makes of a batch."""

    records: list[Record]
    unknown: Counter[str]  # examples of unknown tokens
    uncut: Sequence[int] = ()  # ids that go on from the last batch's, and are yet to be cut into records


@dataclass
class Batch:
    sections: list[Section]
    fates: Counter[str]  # of its documents
    notes: dict[Callable[[list[Any]], None], list[Any]]
    end: Bookmark
    ends_pass: bool
    result: Callable[[], Result] = lambda: Result([], Counter())  # Waits for the worker, if it needed one.


def batched(
    text: Iterable[Passage], bookmark: Callable[[], Bookmark], clean: Callable[[list[Passage]], object]
) -> Iterator[Batch]:
    """The batches of one pass. The last may be empty. `clean` gets each batch's passages, and may change them."""
    size, text = BATCH, iter(text)

    def one_batch() -> Iterator[Passage]:
        nonlocal size
        size, waiting = 0, []
        for passage in text:
            if passage.fate == KEPT:
                size += len(passage.section.text.encode()) + 8  # Very short documents cost more than their text.
                waiting.append(passage)
            else:
                yield passage
            if size >= BATCH:
                break
        if waiting:
            clean(waiting)
        yield from waiting

    while size >= BATCH:
        sections, fates, notes = [], Counter[str](), defaultdict(list)
        for passage in one_batch():
            if not passage.section.start:
                fates[passage.fate] += 1
            if passage.fate_of_piece:
                fates[passage.fate_of_piece] += 1
            for write, item in passage.notes.items():
                notes[write].append(item)
            if passage.fate == KEPT:
                sections.append(passage.section)
        yield Batch(sections, fates, notes, bookmark(), ends_pass=size < BATCH)
