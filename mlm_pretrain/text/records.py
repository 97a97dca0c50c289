"""What the trainer learns from."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


class Record(NamedTuple):
    """One sequence, without padding. A label is the original id at a chosen position, and 0 elsewhere."""

    ids: Ids
    labels: Ids

    @property
    def labelled(self) -> NDArray[np.intp]:
        """The positions that have a label. Ask this and not `labels`, where a 0 does not always mean none."""
        return np.flatnonzero(self.labels)


class CausalRecord(Record):
    """Every position but the last has the next id as its label, even if that is 0."""

    @classmethod
    def of(cls, ids: Ids) -> Self:
        return cls(ids, np.append(ids[1:], 0))

    @property
    def labelled(self) -> NDArray[np.intp]:
        return np.arange(len(self.ids) - 1)


class PlainRecord(NamedTuple):
    """A sequence without masks or labels, which can be given new ones."""

    ids: Ids
    word_starts: Ids | None


class Expected(NamedTuple):
    """What the model that will train on a shard can take."""

    vocab_size: int
    max_length: int
    pad_id: int | None
    tokenizer_fingerprint: str
    objective: str = "mlm"
