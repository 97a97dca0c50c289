"""BM25, with Lucene's weights for rare terms."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mlm_pretrain.text.records import Ids

_SATURATION, _BY_LENGTH = 1.5, 0.75  # k1 and b
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(rf"([^\W{_UNSPACED}]+)|(?=([{_UNSPACED}]{{2}})?)([{_UNSPACED}])")


class BM25:
    """Texts are rows of numbers below `terms`."""

    def __init__(self, documents: Sequence[Ids], terms: int) -> None:
        weights, lengths = _counts(documents, terms), np.array([*map(len, documents)], np.float32)
        found_in = np.bincount(weights.indices, minlength=terms)
        rarity = np.log1p((len(documents) - found_in + 0.5) / (found_in + 0.5)).astype(np.float32)
        damping = _SATURATION * (1 - _BY_LENGTH + _BY_LENGTH * lengths / max(1, lengths.mean()))
        weights.data *= rarity[weights.indices] / (weights.data + damping.repeat(np.diff(weights.indptr)))
        self._weights, self._terms = weights.T.tocsr(), terms

    def scores(self, queries: Sequence[Ids]) -> NDArray[np.float32]:
        """[queries, documents]"""
        return (_counts(queries, self._terms) @ self._weights).toarray()


def as_terms(texts: Iterable[str], numbers: dict[str, int]) -> list[Ids]:
    """Words, or in a script without spaces, characters and pairs of them. New ones are added to `numbers`."""
    found = ((term for match in _TERM.findall(text.casefold()) for term in match if term) for text in texts)
    return [np.array([numbers.setdefault(term, len(numbers)) for term in terms], np.int64) for terms in found]


def _counts(texts: Sequence[Ids], terms: int) -> sparse.csr_array:
    ids, bounds = np.concatenate(texts), np.cumsum([0, *map(len, texts)])
    counts = sparse.csr_array((np.ones(len(ids), np.float32), ids, bounds), (len(texts), terms))
    counts.sum_duplicates()
    return counts
