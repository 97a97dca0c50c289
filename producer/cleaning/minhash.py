"""MinHash fingerprints, to find near copies. They are stored, so how they are made must not change.

A few LSH bands of a document's sketch find candidates, and the whole sketch then decides. That costs six rows of the
index, where bands that decided alone would have to be several times as many. In a short document an added signature
outweighs the text, so it also has forms: hashes of its letters, with and without its last sentences.
"""

import hashlib
import operator
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from producer.cleaning.digests import key_of
from producer.cleaning.words import DIGIT, Array, Words

_ALIKE = 0.65  # the share of their runs of words that two documents have in common
_RUN, _VALUES, _BANDS, _BAND = 5, 64, 6, 3
# The words that a sketch needs. In a shorter text, one changed word may be the whole point, as may a number in a log.
_FEWEST, _FEWEST_WITH_NUMBERS = 20, 80
_SHORT = 120  # words
_SIGNATURE = 80  # bytes
_BEFORE_SIGNATURE = re.compile(r"""\n|.(?=（)|[。！？][”’」』）]*|[.!?]["”’)]*(?=\s)""")


def _odd_numbers(count: int, dtype: str) -> Array:
    """Fixed pseudo-random numbers, which unlike NumPy's are the same in any version."""
    return np.frombuffer(hashlib.shake_128(dtype.encode()).digest(8 * count), dtype)[:count] | 1


_PERMUTATIONS, _BAND_WEIGHTS = _odd_numbers(_VALUES, "<u4"), _odd_numbers(_BANDS * _BAND, "<u8")


class Fingerprint(NamedTuple):
    sketch: str  # a character for each value
    bands: list[int]
    forms: list[int]  # The index lists a kept document under these, and under its bands.
    forms_of_original: list[int]  # This is a copy of a document listed under any of these, whatever its sketch.

    def resembles(self, sketch: str) -> bool:
        return sum(map(operator.eq, sketch, self.sketch)) >= _ALIKE * _VALUES


def fingerprints(words: Words) -> list[Fingerprint]:
    sketched = words.counts >= np.where(words.by_kind[DIGIT] > 0.15 * words.visible, _FEWEST_WITH_NUMBERS, _FEWEST)
    least = _least_hashes(words, sketched)
    bands = (least[:, : _BANDS * _BAND] * _BAND_WEIGHTS).reshape(-1, _BANDS, _BAND).sum(axis=2) >> np.uint64(1)
    characters = np.ascontiguousarray(least % 89 + ord("#"), np.uint32)
    sketches = zip(characters.view(f"U{_VALUES}").ravel().tolist(), bands.tolist(), strict=True)
    wholes, found = words.hashes(words.edges[:-1], words.edges[1:]).tolist(), []
    for text, count, whole, has_sketch in zip(words.texts, words.counts.tolist(), wholes, sketched, strict=True):
        sketch, own_bands = next(sketches) if has_sketch else ("", [])
        forms, of_original = _forms(text) if count < _SHORT else ([], [])
        letters = [whole] * (count >= _SHORT // 2)  # Spaces inside words change a sketch, but not this hash.
        found.append(Fingerprint(sketch, own_bands, forms + letters, of_original + letters))
    return found


def _least_hashes(words: Words, wanted: Array) -> Array:
    """For each text that is wanted, the least hash of its runs under each permutation."""
    first, end = words.runs(_RUN)
    hashes = (words.hashes(first, end)[wanted[words.text_of[first]]] >> 31).astype(np.uint32)
    counts = words.counts[wanted] - _RUN + 1
    starts = counts.cumsum() - counts
    return np.stack([np.minimum.reduceat(hashes * factor, starts) for factor in _PERMUTATIONS], axis=1)


def _forms(text: str) -> tuple[list[int], list[int]]:
    """A stem is a text without its last sentences. A whole text matches a whole or a stem, but two stems do not."""
    tail = len(text.encode()[-_SIGNATURE:].decode(errors="ignore"))
    ends = _BEFORE_SIGNATURE.finditer(text, max(len(text) - tail - 1, len(text) // 4), len(text) - 1)
    whole, stems = _key_of_letters(text), {_key_of_letters(text[: found.end()]) for found in ends}
    return [whole, *(stem ^ 1 for stem in stems)], [whole, whole ^ 1, *stems]


def _key_of_letters(text: str) -> int:
    return key_of("".join(unicodedata.normalize("NFKC", text).casefold().split()))
