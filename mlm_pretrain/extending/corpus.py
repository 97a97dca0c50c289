"""The words of a corpus that cost the most tokens, and how many tokens it takes under a tokenizer."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import models

from mlm_pretrain.common import log
from mlm_pretrain.extending.vocabulary import HAN, UNSPACED, new_words, pieces_of
from mlm_pretrain.inputs.corpus import CorpusReader
from mlm_pretrain.models.model import Model
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.text.tokenizer import Tokenizer

FEWEST = 5  # times that a chosen word occurs

_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0970-\u0dff"  # Python's \w leaves out vowel signs.
_WORD = re.compile(rf"(?:[^\W{UNSPACED}]|[{_MARKS}])+")
_CHINESE = re.compile(f"[{HAN}]{{2,}}")
_SPACE_IN_CHINESE = re.compile(f"(?<=[{HAN}]) +(?=[{HAN}])")
_LONGEST = 40  # characters


class Corpus:
    """The producer reads it, so it may be in any format that training takes."""

    def __init__(self, path: Path, model: Model) -> None:
        self._path, self._tokenizer = path, model.tokenizer
        self._records = list(_read(path, model))
        self.tokens = sum(_count(ids, model.tokenizer) for ids in self._records)

    def costliest(self, most: int, besides: list[str]) -> list[str]:
        """The words that would save the most tokens as tokens of their own."""
        counts = Counter(word for text in self._texts() for word in _words(text))
        frequent = (word for word, count in counts.items() if count >= FEWEST and _is_word(word))
        given = new_words(self._tokenizer, besides)
        new = new_words(self._tokenizer, [*given, *frequent])[len(given) :]
        saved = {word: counts[word] * (len(pieces_of(self._tokenizer, word)) - 1) for word in new}
        return sorted(filter(saved.get, saved), key=lambda word: (-saved[word], word))[:most]

    def tokens_under(self, model: Model) -> int:
        if not find_stems(self._path):
            with _without_warnings():  # The first reading gave them.
                return sum(_count(ids, model.tokenizer) for ids in _read(self._path, model))
        old, new = self._tokenizer.plain, model.tokenizer.plain  # Shards have no text but what their ids decode to.
        return self.tokens - sum(len(old.encode(text)) - len(new.encode(text)) for text in self._texts())

    def _texts(self) -> Iterator[str]:
        tokenizer, special = self._tokenizer, list(self._tokenizer.special_ids)
        for ids in self._records:
            for part in np.split(ids, np.flatnonzero(np.isin(ids, special))):
                text = tokenizer.backend.decode(part.tolist())
                yield _SPACE_IN_CHINESE.sub("", text) if isinstance(tokenizer.backend.model, models.WordPiece) else text


def _read(path: Path, model: Model) -> Iterator[NDArray[np.int32]]:
    for record in CorpusReader(model.tokenizer, model.expected, model.max_length).read("--corpus", path):
        yield record.plain().ids.astype(np.int32)


@contextmanager
def _without_warnings() -> Iterator[None]:
    disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = disabled


def _count(ids: NDArray[np.int32], tokenizer: Tokenizer) -> int:
    return int(np.isin(ids, list(tokenizer.special_ids - {tokenizer.unk_id}), invert=True).sum())


def _words(text: str) -> Iterator[str]:
    yield from _WORD.findall(text)
    if runs := _CHINESE.findall(text):
        import rjieba  # It loads its dictionary on import, which other languages need not wait for.

        yield from rjieba.cut(" ".join(runs))


def _is_word(text: str) -> bool:
    return 1 < len(text) <= _LONGEST and text[0].isalpha()
