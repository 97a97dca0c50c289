"""The tokenizer's ids and offsets, without asking it twice for the same word.

Both shortcuts here are taken only for pipelines in which they cannot change the result.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from mlm_pretrain.text.tokenizer import Tokenizer

Encoded = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]  # ids; where each starts in its text; how many each text has

CACHED_WORDS = 50_000
_LONGEST_CACHED = 40
_WORD = re.compile(r"(?=(?s:.))\s*+\S*+(?:[^\S ]\s*+\S*+)*+")  # up to a space that follows something visible
_HAN_BLOCK = range(0x4E00, 0xA000)
_SPLITS_AT_SPACES = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
# Not SentencePiece's Precompiled, whose offsets shift with the characters that it drops earlier in the text.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "StripAccents"}

_flatten = itertools.chain.from_iterable


class WordCache:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.plain
        self._by_words = _words_are_independent(self._backend)
        self._cache: dict[str, bytes] = {}  # a word's ids and starts, in pairs
        # By code point, the id of each character that is sure to be a token of its own, and else 0.
        self.character_ids = np.zeros(_HAN_BLOCK.stop + 1, dtype=np.int32)
        if self._by_words and tokenizer.is_standard_bert and self._backend.normalizer.handle_chinese_chars:
            self.character_ids[_HAN_BLOCK] = [self._backend.token_to_id(chr(code)) or 0 for code in _HAN_BLOCK]

    def encode(self, texts: Sequence[str]) -> Encoded:
        if not self._by_words:
            return self._ask(texts)
        split = list(map(_WORD.findall, texts))
        words = list(_flatten(split))
        found = self._look_up(words)
        ids, starts = np.frombuffer(b"".join(found), np.int32).reshape(-1, 2).T
        characters_before, tokens_before = _running_total(words), _running_total(found) // 8
        text_edges = _running_total(split)
        word_starts = characters_before[:-1] - np.repeat(characters_before[text_edges[:-1]], np.diff(text_edges))
        return ids, starts + np.repeat(word_starts, np.diff(tokens_before)), np.diff(tokens_before[text_edges])

    def _look_up(self, words: list[str]) -> list[bytes]:
        cache = self._cache
        if len(cache) > CACHED_WORDS:
            cache.clear()
        new = list(set(words).difference(cache))
        ids, starts, counts = self._ask(new)
        pairs = np.stack([ids, starts], axis=1).astype(np.int32).tobytes()
        edges = itertools.pairwise([0, *(8 * counts.cumsum()).tolist()])
        cache.update(zip(new, (pairs[start:end] for start, end in edges), strict=True))
        found = list(map(cache.__getitem__, words))
        for word in new:
            if len(word) > _LONGEST_CACHED:
                del cache[word]
        return found

    def _ask(self, texts: Sequence[str]) -> Encoded:
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        counts = np.fromiter(map(len, encodings), np.intp)
        ids = np.fromiter(_flatten(encoding.ids for encoding in encodings), np.int32)
        starts = np.fromiter(map(itemgetter(0), _flatten(encoding.offsets for encoding in encodings)), np.intp)
        return ids, starts, counts


def _running_total(items: Sequence[Any]) -> NDArray[Any]:
    """Of the items' lengths, from 0."""
    return np.fromiter(itertools.chain([0], map(len, items)), np.intp, len(items) + 1).cumsum()


def _words_are_independent(backend: tokenizers.Tokenizer) -> bool:
    """Whether a text that is cut before a space has the same ids as the whole."""
    normalizers = {step["type"] for step in _steps(backend.normalizer, "normalizers")}
    first, *later = [*_steps(backend.pre_tokenizer, "pretokenizers")] or [{"type": None}]
    if backend.get_added_tokens_decoder() or any(step.get("prepend_scheme") == "first" for step in later):
        return False
    if first["type"] == "ByteLevel":
        return bool(first["use_regex"]) and normalizers <= {"Lowercase"}
    return first["type"] in _SPLITS_AT_SPACES and normalizers <= _LOCAL_NORMALIZERS


def _steps(stage: Any, key: str) -> Iterator[dict[str, Any]]:
    if stage is not None:
        description = json.loads(stage.__getstate__())
        yield from description.get(key, [description])
