"""The part of loading a step that costs Python for each record: unpickling it, and labelling it."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from mlm_pretrain.common.flat import PackedRows
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.text.objectives import Labeller
from mlm_pretrain.text.records import PlainRecord, Record


def claim_random(claim: int, purpose: int, seed: int) -> np.random.Generator:
    """Purpose 0 is the order of its records, and each later one the masks of a place in that order."""
    return np.random.default_rng([claim, purpose, seed])


class Decoder:
    """It may be moved to another process between any two calls."""

    def __init__(self, labeller: Labeller, seed: int, *, keep_plain: bool) -> None:
        self._label, self._seed, self._keep_plain = labeller, seed, keep_plain
        self._shards: dict[int, Shard] = {}

    def open(self, claim: int, shard: Shard) -> None:
        self._shards[claim] = shard

    def forget(self, claim: int) -> None:
        del self._shards[claim]

    def read(self, claim: int, indices: dict[int, int]) -> tuple[PackedRows[Record], PackedRows[PlainRecord]]:
        """The records for some places, given their indices in the shard. With `keep_plain`, also without masks."""
        with closing(self._shards[claim]) as shard:
            stored = [shard[index] for index in indices.values()]
        records = PackedRows(
            self._label(ids, word_starts, claim_random(claim, place + 1, self._seed))
            if labels is None
            else Record(ids, labels)
            for place, (ids, labels, word_starts) in zip(indices, stored, strict=True)
        )
        return records, PackedRows(record.plain() for record in stored if self._keep_plain)

    def label(self, records: Sequence[PlainRecord], rng: np.random.Generator) -> PackedRows[Record]:
        return PackedRows(self._label(ids, word_starts, rng) for ids, word_starts in records)
