"""Held-out records, from shards or from text, with masks that never change."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlm_pretrain.common import UserError
from mlm_pretrain.config.train import split_name
from mlm_pretrain.inputs.corpus import CorpusReader
from mlm_pretrain.spool.reader import StoredRecord
from mlm_pretrain.text.objectives import OBJECTIVES, Labeller
from mlm_pretrain.text.records import Record

MASK_RATE = 0.15  # whatever the run trains with, so that runs can be compared
_STEADY_LABELS = 1000


class HeldOut(NamedTuple):
    name: str
    records: list[Record]
    digest: str  # of the records and their masks
    from_spool: bool = False


def load_sets(given: Sequence[str], reader: CorpusReader) -> list[HeldOut]:
    """Each of `given` is PATH or NAME=PATH."""
    sets: list[HeldOut] = []
    for name, path in map(split_name, given):
        if any(name == other.name for other in sets):
            raise UserError(f"two sets of --eval-data are named {name!r}. Name them yourself, as NAME=PATH.")
        sets.append(load_set(name, path, reader))
    return sets


def load_set(name: str, path: Path, reader: CorpusReader, *, steady: bool = False) -> HeldOut:
    """`steady` gives a small set further masks."""
    objective = OBJECTIVES[reader.expected.objective]
    labeller = objective.labeller(reader.tokenizer, MASK_RATE)
    stored = list(reader.read("--eval-data", path))
    records = [_labelled(one, labeller) for one in stored]
    if not any(len(record.labelled) for record in records):
        raise UserError(f"{path} has nothing to predict: no record of it has a label. Give more text.")
    if steady and not objective.bare_records:
        records += _masked_again(stored, labeller, sum(len(record.labelled) for record in records))
    records.sort(key=lambda record: (len(record.ids), _checksum(*record)))  # One order, and little padding.
    return HeldOut(name, records, f"{_checksum(*(column for record in records for column in record)):08x}")


def _labelled(stored: StoredRecord, label: Labeller) -> Record:
    ids, labels, word_starts = stored
    return label(ids, word_starts, np.random.default_rng(_checksum(ids))) if labels is None else Record(ids, labels)


def _masked_again(stored: list[StoredRecord], label: Labeller, labels: int) -> list[Record]:
    """A little text has too few labels to steer a run by. With more masks, each token becomes one about once."""
    more = range(1, min(math.ceil(_STEADY_LABELS / labels), round(1 / MASK_RATE)))
    return [label(*one.plain(), np.random.default_rng([_checksum(one.ids), n])) for n in more for one in stored]


def _checksum(*columns: np.ndarray) -> int:
    return zlib.crc32(b"".join(column.tobytes() for column in columns))
