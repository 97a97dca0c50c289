"""Tokenize sections, and find where words, lines and sentences start among the tokens."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.formats.sections import SECTION, Section
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.cleaning.words import Array, CharacterTable
from producer.records.segmenting import Segmenter
from producer.records.word_cache import WordCache

# What starts at a token. Each level includes those below it.
INSIDE_WORD, WORD, LINE, SENTENCE = range(4)

_OTHER, _NEWLINE, _LETTER, _HAN = range(1, 5)
_UNSPACED = ("HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")  # A run of their letters is not one word.
_SENTENCE_END = re.compile(
    r"""[.!?。！？…।؟\n] (?:
        (?<=[。！？…।؟]) [。！？…!?”’」』）》】"')]*
      | (?<=[.!?]) (?<!\b[A-Z]\.) (?<!\.[a-z]\.) (?<!\b(?:Mr|Ms|Dr|St|vs)\.) (?<!\bMrs\.)
        ["'”’)\]]*+ (?=[\s\u3400-\u9fff])
      | (?<=\n) [ \t]*\n
    )""",
    re.VERBOSE,
)
_JOINER = "\n\n"
_UNKNOWN_SAMPLE = 25


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    levels: NDArray[np.uint8]
    lengths: list[int]  # of the sections
    unknown: Counter[str]  # the characters, or else the words, that gave the unknown token, by a sample


class TextTokenizer:
    """Gives each text the ids that it has as a whole, and maps its words onto them by their offsets."""

    def __init__(self, tokenizer: Tokenizer, segmenter: Segmenter | None) -> None:
        self._words, self._unk_id, self._segmenter = WordCache(tokenizer), tokenizer.unk_id, segmenter
        self._lacks = functools.lru_cache(10_000)(lambda text: self._unk_id in tokenizer.plain.encode(text).ids)
        self._kinds_of = CharacterTable(_kind)
        self._continues = np.zeros(tokenizer.vocab_size, dtype=bool)
        if prefix := getattr(tokenizer.plain.model, "continuing_subword_prefix", None):
            vocabulary = tokenizer.plain.get_vocab().items()
            self._continues[[number for token, number in vocabulary if token.startswith(prefix)]] = True

    def __call__(self, sections: Sequence[Section], segmented: bool = True) -> Tokens:
        """Unless the text is `segmented`, each Chinese character is a word."""
        ids, levels, lengths, unknown = zip(*(self._tokenize(one, segmented) for one in _groups(sections)), strict=True)
        return Tokens(np.concatenate(ids), np.concatenate(levels), [*chain(*lengths)], sum(unknown, Counter()))

    def _tokenize(self, sections: Sequence[Section], segmented: bool) -> Tokens:
        # Offsets are into all the texts together, so that each step is one call however short they are.
        text = _JOINER.join(section.text for section in sections) + _JOINER
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        edges = np.cumsum([0, *(len(section.text) + len(_JOINER) for section in sections)])
        if (han := self._words.character_ids.take(codes, mode="clip")).any():
            ids, starts = self._encode_around(han, codes, edges)
        else:
            ids, starts = self._encode(text, edges)
        levels = self._levels(text, codes, ids, starts, segmented)
        unknown = self._unknown(text, ids, starts)

        counts = np.diff(starts.searchsorted(edges))
        if any(end - start < len(whole) for whole, start, end in sections):
            first, last = np.repeat(np.array([section[1:] for section in sections]).T + edges[:-1], counts, axis=1)
            own = (starts >= first) & (starts < last)
            ids, levels, counts = ids[own], levels[own], np.diff(starts[own].searchsorted(edges))
        return Tokens(ids, levels, counts.tolist(), unknown)

    def _unknown(self, text: str, ids: Array, starts: Array) -> Counter[str]:
        places, found = np.flatnonzero(ids == self._unk_id), Counter[str]()
        step = len(places) // _UNKNOWN_SAMPLE + 1
        for index in places[::step]:
            word = text[starts[index] : starts[index + 1] if index + 1 < len(starts) else len(text)].strip()[:20]
            lacking = dict.fromkeys(filter(self._lacks, word)) if self._lacks(word.lower()) else None
            for cause in lacking or [word]:  # Capitals show best in their word.
                found[cause] += step
        return found

    def _encode(self, text: str, edges: Array) -> tuple[Array, Array]:
        """The ids of the texts between `edges`, and where each token starts."""
        texts = [text[start : end - len(_JOINER)] for start, end in pairwise(edges.tolist())]
        ids, starts, counts = self._words.encode(texts)
        return ids, starts + np.repeat(edges[:-1], counts)

    def _encode_around(self, han: Array, codes: Array, edges: Array) -> tuple[Array, Array]:
        """BERT puts spaces around a Chinese character, so a table gives its id, and the rest sees only a space."""
        ids, starts = self._encode(np.where(han, np.uint32(ord(" ")), codes).tobytes().decode("utf-32-le"), edges)
        places = np.flatnonzero(han)
        order = np.argsort(starts := np.concatenate([starts, places]), kind="stable")
        return np.concatenate([ids, han[places]])[order], starts[order]

    def _levels(self, text: str, codes: Array, ids: Array, starts: Array, segmented: bool) -> NDArray[np.uint8]:
        kinds = self._kinds_of(codes)
        inside = self._continues[ids] | ((kinds[starts] == _LETTER) & (kinds[starts - 1] == _LETTER))
        inside[1:] |= starts[1:] == starts[:-1]  # Byte-level tokens that share a character.
        if segmented and self._segmenter and (han := kinds == _HAN).any():
            inside |= self._segmenter.inside_words(codes, han)[starts]

        levels = np.full(len(ids) + 1, WORD, dtype=np.uint8)
        levels[starts.searchsorted(np.flatnonzero(kinds == _NEWLINE) + 1)] = LINE
        levels[starts.searchsorted(np.fromiter(map(re.Match.end, _SENTENCE_END.finditer(text)), np.intp))] = SENTENCE
        levels[:-1][inside] = INSIDE_WORD
        return levels[:-1]


def _kind(character: str) -> int:
    name = unicodedata.name(character, "")
    if name.startswith(("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH")):
        return _HAN
    if unicodedata.category(character)[0] in "LMN" and not name.startswith(_UNSPACED):
        return _LETTER
    return _NEWLINE if character == "\n" else _OTHER


def _groups(sections: Sequence[Section]) -> Iterator[Sequence[Section]]:
    """A few sections at a time, since the tokenizer's results take some hundred bytes a token."""
    first = size = 0
    for index, section in enumerate(sections, start=1):
        size += len(section.text)
        if size >= SECTION // 2 or index == len(sections):
            yield sections[first:index]
            first, size = index, 0
