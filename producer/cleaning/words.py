"""Many texts at once, as arrays, so that any run of words can be hashed in a few nanoseconds.

A word is a run of letters and digits, or one Chinese or Japanese character. Case, width, spacing and punctuation
make no difference to a hash. Hashes are stored, so how they are made must never change.
"""

import functools
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Runs = tuple[Array, Array]  # of words: the first of each, and its end

# The kinds of characters. Words are made of those from DIGIT on.
SPACE, MARK, SYMBOL, GARBLED, DIGIT, HEX_LETTER, LETTER, UNSPACED = range(1, 9)
_KINDS = 16
_SYMBOLS = "{}[]()<>=_;/\\$#\x1b"  # of code and logs
_UNSPACED = ("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH", "HIRAGANA", "KATAKANA")
_BASE, _MIXER = 0x9E3779B97F4A7C15, np.uint64(0xD6E8FEB86659FD93)


class CharacterTable:
    """A lazy table of `describe` by code point. `describe` is asked once for each character, and must not give 0."""

    def __init__(self, describe: Callable[[str], int], dtype: type = np.uint8) -> None:
        self._describe = describe
        self._values: Array = np.zeros(0x110000, dtype)

    def __call__(self, codes: Array) -> Array:
        values = self._values.take(codes)
        if values.all():
            return values
        for code in np.flatnonzero(np.bincount(codes[values == 0])).tolist():
            self._values[code] = self._describe(chr(code))
        return self._values.take(codes)


def is_garbled(character: str) -> bool:
    """Mojibake: what UTF-8's continuation bytes become in a Western code page, but for the marks that prose has."""
    return ("\x80" <= character <= "\xbf" and character not in "·«»°£¿¡") or character == "\ufffd"


def _kind(character: str, plain: str) -> int:
    category = unicodedata.category(plain)
    if character.isspace() or category == "Cf":
        return SPACE
    if character in _SYMBOLS:
        return SYMBOL
    if category == "Cc" or is_garbled(character):
        return GARBLED
    if category[0] not in "LMN":
        return MARK
    if unicodedata.name(plain, "").startswith(_UNSPACED):
        return UNSPACED
    return DIGIT if category[0] == "N" else HEX_LETTER if plain in "abcdef" else LETTER


def _plain_form_and_kind(character: str) -> int:
    plain = unicodedata.normalize("NFKC", character).casefold()[0]
    return ord(plain) * _KINDS + _kind(character, plain)


_DESCRIBE = CharacterTable(_plain_form_and_kind, np.uint32)


@functools.cache
def _powers(base: int, bits: int) -> Array:
    return np.full(1 << bits, base, np.uint64).cumprod()


class Words:
    """Words and characters are numbered through all the texts, and `edges` are where each text's begin and end."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self.codes = np.frombuffer("\n".join([*texts, ""]).encode("utf-32-le", "surrogatepass"), np.uint32)
        self.character_edges = np.cumsum([0, *(len(text) + 1 for text in texts)])
        described = _DESCRIBE(self.codes)
        self.kinds = described.astype(np.uint8) % _KINDS
        in_word, begins = self.kinds >= DIGIT, self.kinds == UNSPACED
        begins[1:] |= begins[:-1] | ~in_word[:-1]
        begins[:1] = True
        letters = np.flatnonzero(in_word)
        self._letter_edges = np.append(np.flatnonzero(begins[letters]), len(letters))
        self.starts = letters[self._letter_edges[:-1]]  # each word's first character
        self.lengths = np.diff(self._letter_edges)
        self.edges = self.starts.searchsorted(self.character_edges)
        self.counts = np.diff(self.edges)
        self.text_of = np.repeat(np.arange(len(texts)), self.counts)  # each word
        # A rolling polynomial hash: a difference of two sums, shifted back, is the same wherever the words stand.
        sums, bits = np.zeros(len(letters) + 1, np.uint64), max(len(letters).bit_length(), 19)
        np.cumsum(described[letters] // _KINDS * _powers(_BASE, bits)[: len(letters)], out=sums[1:])
        self._sums = sums[self._letter_edges]
        self._shifts = _powers(pow(_BASE, -1, 2**64), bits)[self._letter_edges]

    def hashes(self, first: Array, end: Array) -> Array:
        """A hash of 63 bits for each run of words from `first` up to `end`."""
        values = (self._sums[end] - self._sums[first]) * self._shifts[first]
        return (((values ^ values >> np.uint64(32)) * _MIXER) >> np.uint64(1)).view(np.int64)

    def runs(self, length: int | Array) -> Runs:
        """The n-grams: each run of `length` words that lies within one text."""
        end = np.arange(len(self.starts)) + length
        first = np.flatnonzero(end <= np.repeat(self.edges[1:], self.counts))
        return first, end[first]

    def lines(self) -> Runs:
        """The lines that have any words."""
        edges = np.append(0, self.starts.searchsorted(np.flatnonzero(self.codes == ord("\n"))))
        filled = np.flatnonzero(np.diff(edges))
        return edges[filled], edges[filled + 1]

    def opens_sentence(self) -> Array:
        """Whether each word is the first of a sentence."""
        marks = np.flatnonzero(self.kinds == MARK)
        codes, before_space = self.codes[marks], self.kinds[marks + 1] == SPACE
        ends = marks[np.isin(codes, [*map(ord, "。！？")]) | (np.isin(codes, [*map(ord, ".!?")]) & before_space)]
        opens = np.zeros(len(self.starts) + 1, bool)
        opens[self.edges] = opens[self.starts.searchsorted(ends)] = True
        return opens[:-1]

    def per_text(self, words: Array, weights: Array | None = None) -> Array:
        """How many of these words each text has, or the sum of their weights."""
        return np.bincount(self.text_of[words], weights, len(self.texts))

    @functools.cached_property
    def by_kind(self) -> Array:
        """For each kind of character, how many each text has."""
        cells = np.repeat(np.arange(len(self.texts)) * _KINDS, np.diff(self.character_edges)) + self.kinds
        return np.bincount(cells, minlength=len(self.texts) * _KINDS).reshape(-1, _KINDS).T

    @functools.cached_property
    def visible(self) -> Array:
        return np.diff(self.character_edges) - self.by_kind[SPACE]

    @functools.cached_property
    def is_structured(self) -> Array:
        """Whether each text looks like code, a log or a table. Those repeat themselves for good reasons."""
        return self.by_kind[DIGIT] + self.by_kind[SYMBOL] > 0.06 * self.visible


class BloomFilter:
    """A set of hashes with a fixed size. It has false positives, but no false negatives."""

    def __init__(self, bits: int = 23) -> None:
        self._bits, self._marks = bits, np.zeros(1 << bits, bool)

    def add(self, hashes: Array) -> None:
        self._marks[self._places(hashes, 1)] = self._marks[self._places(hashes, 2)] = True

    def candidates(self, hashes: Array) -> Array:
        """The indices of the hashes that may have been added."""
        found = np.flatnonzero(self._marks[self._places(hashes, 1)])
        return found[self._marks[self._places(hashes[found], 2)]]

    def _places(self, hashes: Array, probe: int) -> Array:
        return hashes >> (63 - probe * self._bits) & (len(self._marks) - 1)
