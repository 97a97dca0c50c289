"""Held-out sets, from shards or from text, with examples that never change."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlm_pretrain.common import UserError
from mlm_pretrain.config.train import split_name
from mlm_pretrain.inputs.corpus import CorpusReader
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.objectives.base import Objective
from mlm_pretrain.objectives.scoring import evaluate
from mlm_pretrain.run.journal import Line
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.text.records import Record, count_labels


class HeldOut(NamedTuple):
    name: str
    records: list[Record]
    digest: str  # of the records and their masks
    from_spool: bool = False

    def score(self, objective: Objective, forward: Forward, stopping: Callable[[], bool]) -> Line:
        return evaluate(objective, forward, self.records, stopping)


def load_sets(given: Sequence[str], objective: Objective, reader: CorpusReader, scores: Scores) -> list[HeldOut]:
    """The sets of --eval-data, each of which is PATH or NAME=PATH. One that has `scores` keeps their cut."""
    sets: list[HeldOut] = []
    for name, path in map(split_name, given):
        if any(name == other.name for other in sets):
            raise UserError(f"two sets of --eval-data are named {name!r}. Name them yourself, as NAME=PATH.")
        held_out = load_set(name, path, objective, reader)
        if name in scores.sets and (scored := scores.sets[name][-1]["digest"]) != held_out.digest:
            packed = load_set(name, path, objective, replace(reader, packed=True))
            held_out = packed if packed.digest == scored else held_out
        sets.append(held_out)
    return sets


def load_set(name: str, path: Path, objective: Objective, reader: CorpusReader, *, enlarge: bool = False) -> HeldOut:
    records = objective.held_out_examples(list(reader.read("--eval-data", path)), enlarge=enlarge)
    if not count_labels(records):
        raise UserError(f"{path} has nothing to predict: no record of it has a label. Give more text.")
    records.sort(key=lambda record: (len(record.ids), _checksum([record])))  # One order, and little padding.
    return HeldOut(name, records, f"{_checksum(records):08x}")


def held_out_records(path: Path, objective: Objective, max_length: int) -> list[Record]:
    """The examples of one set, for scoring a model outside a run."""
    reader = CorpusReader(objective.model.tokenizer, objective.model.expected, max_length)
    return load_set(path.name, path, objective, reader).records


def _checksum(records: Iterable[Record]) -> int:
    return zlib.crc32(b"".join(record.ids.tobytes() + record.labels.tobytes() for record in records))
