"""Keep phrases of held-out text out of training, and trained phrases out of the held-out sets."""

import itertools
import sqlite3
from collections.abc import Sequence

import numpy as np

from mlm_pretrain.formats.sections import Section
from producer.cleaning.overlap import PHRASE, spans, without
from producer.cleaning.tables import FOR_EVER, Notes, Rows
from producer.cleaning.words import UNSPACED, Array, BloomFilter, Runs, Words
from producer.sources.reader import Passage

HELD_OUT_OVERLAP = "held_out_overlap"
_MOST_OFTEN = 4  # A held-out phrase that a batch has more often is a formula, and gives nothing away.


class HoldoutOverlap:
    """The state lists every held-out phrase. Of the many trained phrases, it lists those that open a sentence."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._held, self._trained = (Rows(db, name, number=FOR_EVER) for name in ("held_phrases", "trained_phrases"))
        self._bloom, self.has_any = BloomFilter(), False
        keys = self._held.saved_keys()
        while len(some := np.fromiter(itertools.islice(keys, 100_000), np.int64)):
            self._bloom.add(some)
            self.has_any = True

    def forget_unsaved(self) -> None:
        self._held.unsaved.clear()
        self._trained.unsaved.clear()

    def is_unseen(self, text: str) -> bool:
        """Whether the text may be held out: none of its phrases is trained already."""
        trained = self._trained.find(_phrases_of([text]).tolist())
        return len(self._held.find(trained)) == len(trained)

    def add_held_out(self, texts: Sequence[str], notes: Notes) -> None:
        self._bloom.add(hashes := _phrases_of(texts))
        self._held.add(dict.fromkeys(set(keys := hashes.tolist()).difference(self._held.find(keys))), notes)

    def add_trained(self, passages: Sequence[Passage], notes: Notes) -> dict[int, Section | None]:
        """List the phrases of these passages. For each that overlaps held-out text, return what is left, or None."""
        words = Words([passage.section.body for passage in passages])
        first, end = _phrases(words)
        hashes = words.hashes(first, end)
        is_new = np.array([passage.is_new for passage in passages], bool)[words.text_of[first]]
        self._trained.add(dict.fromkeys(hashes[is_new & words.opens_sentence()[first]].tolist()), notes)
        found = self._bloom.candidates(hashes)
        keys, which, counts = np.unique(hashes[found], return_inverse=True, return_counts=True)
        is_held = np.isin(keys, np.fromiter(self._held.find(keys.tolist()), np.int64))
        found = found[(is_held & (counts <= _MOST_OFTEN))[which]]
        touched = spans(words, (first[found], end[found]))
        return {index: without(passages[index].section, places) for index, places in touched.items()}


def _phrases(words: Words) -> Runs:
    """Twelve words, or twenty Chinese characters, which say about as much."""
    before = np.append(0, np.where(words.kinds[words.starts] == UNSPACED, 3, 5).cumsum())
    return words.runs(before.searchsorted(before[:-1] + 5 * PHRASE) - np.arange(len(words.starts)))


def _phrases_of(texts: Sequence[str]) -> Array:
    return (words := Words(texts)).hashes(*_phrases(words))
