"""The part of loading a step that costs Python for each record: unpickling it, and making its example."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from mlm_pretrain.common.flat import PackedRows
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.text.records import Ids, MakeExample, PlainRecord, Record


class Decoder:
    """The state of a WorkerProcess, and so it may be moved to another process between any two calls."""

    def __init__(self, make_example: MakeExample, seed: int, *, keep_plain: bool) -> None:
        self._make_example, self._seed, self._keep_plain = make_example, seed, keep_plain
        self._claims: dict[int, tuple[Shard, Ids]] = {}  # each with the order of its records

    def open(self, claim: int, shard: Shard, earlier: Sequence[tuple[int, int]]) -> None:
        """`earlier` has the shard's former claims, each with how many records were trained under it."""
        order = np.arange(len(shard))
        for number, trained in (*earlier, (claim, 0)):
            order = self._random(number, 0).permutation(order)[trained:]
        self._claims[claim] = shard, order

    def read(self, claim: int, places: range) -> tuple[PackedRows[Record], PackedRows[PlainRecord]]:
        """The examples at these places of a claim's order. With `keep_plain`, also the records without masks."""
        shard, order = self._claims[claim]
        with closing(shard):
            stored = {place: shard[int(order[place])] for place in places}
        if places.stop == len(order):
            del self._claims[claim]
        examples = (self._make_example(record, self._random(claim, place + 1)) for place, record in stored.items())
        return PackedRows(examples), PackedRows(record.plain() for record in stored.values() if self._keep_plain)

    def examples(self, records: Sequence[PlainRecord], rng: np.random.Generator) -> PackedRows[Record]:
        return PackedRows(self._make_example(record.stored(), rng) for record in records)

    def _random(self, claim: int, purpose: int) -> np.random.Generator:
        """Purpose 0 is the order of the claim's records, and each later one the example at a place in that order."""
        return np.random.default_rng([claim, purpose, self._seed])
