"""The part of loading a step that costs Python for each record: unpickling it, and making its example."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from mlm_pretrain.common.flat import PackedRows
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.text.records import MakeExample, PlainRecord, Record, StoredRecord


def claim_random(claim: int, purpose: int, seed: int) -> np.random.Generator:
    """Purpose 0 is the order of the claim's records, and each later one the example of a place in that order."""
    return np.random.default_rng([claim, purpose, seed])


class Decoder:
    """The state of a WorkerProcess, and so it may be moved to another process between any two calls."""

    def __init__(self, make_example: MakeExample, seed: int, *, keep_plain: bool) -> None:
        self._make_example, self._seed, self._keep_plain = make_example, seed, keep_plain
        self._shards: dict[int, Shard] = {}

    def open(self, claim: int, shard: Shard) -> None:
        self._shards[claim] = shard

    def forget(self, claim: int) -> None:
        del self._shards[claim]

    def read(self, claim: int, indices: dict[int, int]) -> tuple[PackedRows[Record], PackedRows[PlainRecord]]:
        """The examples for some places, given their indices in the shard. With `keep_plain`, also the plain records."""
        with closing(self._shards[claim]) as shard:
            stored = {place: shard[index] for place, index in indices.items()}
        examples = PackedRows(
            self._make_example(record, claim_random(claim, place + 1, self._seed)) for place, record in stored.items()
        )
        return examples, PackedRows(record.plain() for record in stored.values() if self._keep_plain)

    def examples(self, records: Sequence[PlainRecord], rng: np.random.Generator) -> PackedRows[Record]:
        return PackedRows(self._make_example(StoredRecord(ids, None, word_starts), rng) for ids, word_starts in records)
