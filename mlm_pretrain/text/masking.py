"""Choose the tokens to predict, and hide them. The producer and the trainer both mask here."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mlm_pretrain.text.records import Record, StoredRecord
from mlm_pretrain.text.tokenizer import Tokenizer

MASKED, REPLACED = 0.8, 0.1  # The other chosen tokens stay as they are.


class Masker:
    """Chooses `rate` of a record's ordinary tokens, in whole words if it is told where they start."""

    def __init__(self, tokenizer: Tokenizer, rate: float = 0.15) -> None:
        self.rate = rate
        self._mask_id = tokenizer.mask_id
        # One entry more, for the ids of a model whose embeddings outnumber its tokenizer's vocabulary.
        self._ordinary = np.ones(tokenizer.vocab_size + 1, dtype=bool)
        self._ordinary[[0, *tokenizer.special_ids]] = False  # 0 means "no label", so it cannot be one.
        self._replacements = np.flatnonzero(self._ordinary[:-1])

    def __call__(self, ids: ArrayLike, word_starts: ArrayLike | None, rng: np.random.Generator) -> Record:
        masked = np.array(ids, dtype=np.int64)
        labels = np.zeros(len(masked), dtype=np.int64)
        chosen = self._choose(masked, word_starts, rng)
        labels[chosen] = masked[chosen]
        fate, pick = rng.random((2, len(chosen)))
        random_ids = self._replacements[(pick * len(self._replacements)).astype(np.intp)]
        masked[chosen] = np.where(
            fate < MASKED, self._mask_id, np.where(fate < MASKED + REPLACED, random_ids, masked[chosen])
        )
        return Record(masked, labels)

    def example(self, record: StoredRecord, rng: np.random.Generator) -> Record:
        """A record that its producer has masked keeps those masks."""
        ids, labels, word_starts, sequence_starts, _ = record
        return (self(ids, word_starts, rng) if labels is None else Record(ids, labels)).in_sequences(sequence_starts)

    def _choose(self, ids: NDArray[Any], word_starts: ArrayLike | None, rng: np.random.Generator) -> NDArray[np.intp]:
        ordinary = self._ordinary.take(ids, mode="clip")
        positions = ordinary.nonzero()[0]
        if not len(positions):
            return positions
        wanted = max(1, int(self.rate * len(positions) + rng.random()))  # Rounded at random, so right on average.
        if word_starts is None:
            return rng.permutation(positions)[:wanted]
        starts = np.array(word_starts, dtype=bool)
        starts[1:] |= ~ordinary[:-1]
        starts[positions[0]] = True
        word_of = starts[positions].cumsum() - 1
        lengths = np.bincount(word_of)
        order = rng.permutation(len(lengths))
        if lengths.min() <= 2 * wanted < lengths.max():  # One endless "word" must not hide most of a record.
            order = order[lengths[order] <= 2 * wanted]
        # The word that crosses the budget is taken if half of it fits. Skipping it would favour short words.
        sizes = lengths[order]
        count = (sizes.cumsum() - sizes / 2).searchsorted(wanted + rng.random() / 2 - 0.25)
        taken = np.zeros(len(lengths), dtype=bool)
        taken[order[: max(1, int(count))]] = True
        return positions[taken[word_of]]
