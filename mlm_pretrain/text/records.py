"""Records: as a shard stores them, and as the examples that the trainer learns from."""

import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


class Record(NamedTuple):
    """An example, without padding. A label is not 0: for a masked token, it is the original id."""

    ids: Ids
    labels: Ids
    splits: Ids | None = None  # where further sequences begin, each with its own positions and attention
    targets: Ids | None = None  # as many for each sequence, one after another: see `Objective.with_targets`

    @property
    def labelled(self) -> NDArray[np.intp]:
        """The positions that have a label. Ask this and not `labels`, where a 0 does not always mean none."""
        return np.flatnonzero(self.labels)

    def sequences(self) -> list["Record"]:
        splits = np.zeros(0, np.int64) if self.splits is None else self.splits
        return [*map(Record, np.split(self.ids, splits), np.split(self.labels, splits))]

    def in_sequences(self, starts: Ids | None) -> "Record":
        """Begin a sequence at each of a stored record's `sequence_starts`, with a copy of the record's first token."""
        if starts is None:
            return self
        ids, labels = np.insert(self.ids, starts, self.ids[0]), np.insert(self.labels, starts, 0)
        return Record(ids, labels, starts + np.arange(len(starts)))


class CausalRecord(Record):
    """Every position but the last has the next id as its label, even if that is 0."""

    @classmethod
    def of(cls, ids: Ids) -> Self:
        return cls(ids, np.append(ids[1:], 0))

    @property
    def labelled(self) -> NDArray[np.intp]:
        return np.arange(len(self.ids) - 1)


class PlainRecord(NamedTuple):
    """A record without masks or labels, which can be given new ones."""

    ids: Ids
    word_starts: Ids | None
    sequence_starts: Ids | None = None
    roles: Ids | None = None

    def stored(self) -> "StoredRecord":
        return StoredRecord(self.ids, None, *self[1:])


class StoredRecord(NamedTuple):
    """A record without its padding. One without labels is for the trainer to label."""

    ids: Ids
    labels: Ids | None
    word_starts: Ids | None
    sequence_starts: Ids | None = None  # the positions of texts that are trained apart from what comes before them
    roles: Ids | None = None  # in a record of pairs, for each sequence: 1 for a question, 2 its answer, 3 a negative

    def plain(self) -> PlainRecord:
        """A label is the original id, so it undoes its mask."""
        ids = self.ids if self.labels is None else np.where(self.labels, self.labels, self.ids)
        return PlainRecord(ids, *self[2:])


# From a stored record to its example. Every random choice comes from the generator.
MakeExample = Callable[[StoredRecord, np.random.Generator], Record]


def next_token_example(record: StoredRecord, rng: np.random.Generator) -> Record:
    return CausalRecord.of(record.ids)


def fixed_random(record: StoredRecord, *more: int) -> np.random.Generator:
    """For a held-out record, whose example must be the same in every run."""
    return np.random.default_rng([zlib.crc32(record.ids.tobytes()), *more])


def count_labels(examples: Iterable[Record]) -> int:
    return sum(len(example.labelled) for example in examples)


class Expected(NamedTuple):
    """What the model that will train on a shard can take."""

    vocab_size: int
    max_length: int
    pad_id: int | None
    tokenizer_fingerprint: str
    objective: str = "mlm"
