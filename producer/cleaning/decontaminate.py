"""Decontamination, for --keep-out: find what overlaps the texts of a test file, by n-grams of words."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mlm_pretrain.formats.sections import Section
from producer.cleaning.overlap import PHRASE, spans, without
from producer.cleaning.words import Array, BloomFilter, Runs, Words

TEST_OVERLAP = "test_overlap"
_SHORTEST_INSIDE, _SHORTEST_LINE = 8, 4  # words of a test text, to be found anywhere, and as a line of a document
_LONG = 4096  # characters. A longer document loses only the sentences that overlap a test text.


class Decontaminator:
    """Each line of a test text counts as a test text too, since many a test file has one on each line."""

    def __init__(self, texts: Iterable[str]) -> None:
        parts, self._bloom, lengths = [], BloomFilter(), {PHRASE}
        for words in map(Words, _groups(texts)):
            first, end = _joined([words.lines(), _whole_texts(words)])
            short = end - first < PHRASE
            parts += [words.hashes(*words.runs(PHRASE)), words.hashes(first[short], end[short])]
            lengths.update((end - first)[short].tolist())
        self._hashes = np.sort(np.concatenate(parts))
        self._bloom.add(self._hashes)
        self._lengths = [length for length in lengths if length >= _SHORTEST_INSIDE]

    def remainders(self, sections: Sequence[Section]) -> dict[int, Section | None]:
        """For each section that overlaps a test text, by its index: what is left of it, or None."""
        words = Words([section.body for section in sections])
        inside = _joined([self._in_test_texts(words, *words.runs(length)) for length in self._lengths])
        first, end = words.lines()
        telling = (end - first >= _SHORTEST_LINE) & (end - first < _SHORTEST_INSIDE)
        lines = self._in_test_texts(words, first[telling], end[telling])
        wholes = self._in_test_texts(words, *_whole_texts(words))
        touched = spans(words, _joined([inside, lines]))
        texts = words.text_of[np.append(inside[0], wholes[0])]
        lost = dict.fromkeys(texts[np.diff(words.character_edges)[texts] <= _LONG].tolist())
        return {index: without(sections[index], touched[index]) for index in touched.keys() - lost} | lost

    def _in_test_texts(self, words: Words, first: Array, end: Array) -> Runs:
        found = self._bloom.candidates(hashes := words.hashes(first, end))
        found = found[self._hashes.searchsorted(hashes[found], "right") > self._hashes.searchsorted(hashes[found])]
        return first[found], end[found]


def _whole_texts(words: Words) -> Runs:
    filled = np.flatnonzero(words.counts)
    return words.edges[filled], words.edges[filled + 1]


def _joined(many: list[Runs]) -> Runs:
    return np.concatenate([first for first, _ in many]), np.concatenate([end for _, end in many])


def _groups(texts: Iterable[str]) -> Iterator[list[str]]:
    group, size = [], 0
    for text in texts:
        group.append(text)
        if (size := size + len(text)) > 1 << 19:
            yield group
            group, size = [], 0
    yield group
