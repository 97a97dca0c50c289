"""Held-out records, from shards or from text, with masks that never change."""

import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlm_pretrain.common import REFUSED, BadShard, UserError, log
from mlm_pretrain.config.train import split_name
from mlm_pretrain.models.model import Model
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.text.objectives import Labeller
from mlm_pretrain.text.records import Expected, Record

MASK_RATE = 0.15  # whatever the run trains with, so that runs can be compared


class HeldOut(NamedTuple):
    name: str
    records: list[Record]
    digest: str  # of the records and their masks


def load_sets(given: Sequence[str], model: Model, max_length: int, spool: Path | None = None) -> list[HeldOut]:
    """Each of `given` is PATH or NAME=PATH. Text is cut into records of `max_length`, or what the model can take."""
    sets: list[HeldOut] = []
    for name, path in map(split_name, given):
        if any(name == other.name for other in sets):
            raise UserError(f"two sets of --eval-data are named {name!r}. Name them yourself, as NAME=PATH.")
        stems = find_stems(path)
        if spool and any(stem.parent.resolve() == spool.resolve() for stem in stems):
            raise UserError(f"--eval-data {path} is in the spool, so it would be trained and deleted. Move it out.")
        with tempfile.TemporaryDirectory() as scratch:
            stems = stems or _produce(path, Path(scratch), model, min(max_length, model.max_length))
            labeller = model.objective.labeller(model.tokenizer, MASK_RATE)
            records = [record for stem in stems for record in _read(stem, model.expected, labeller)]
        if not any(len(record.labelled) for record in records):
            raise UserError(f"{path} has nothing to predict: no record of it has a label. Give more text.")
        records.sort(key=lambda record: (len(record.ids), _checksum(*record)))  # One order, and little padding.
        sets.append(HeldOut(name, records, f"{_checksum(*(column for record in records for column in record)):08x}"))
    return sets


def _read(stem: Path, expected: Expected, label: Labeller) -> Iterator[Record]:
    try:
        with closing(Shard(stem, expected)) as shard:
            shard.check()
            for ids, labels, word_starts in (shard[index] for index in range(len(shard))):
                if labels is None:
                    yield label(ids, word_starts, np.random.default_rng(_checksum(ids)))
                else:
                    yield Record(ids, labels)
    except BadShard as error:
        raise UserError(f"{stem}: {error}") from None


def _checksum(*columns: np.ndarray) -> int:
    return zlib.crc32(b"".join(column.tobytes() for column in columns))


def _produce(text: Path, scratch: Path, model: Model, max_length: int) -> list[Path]:
    for name, data in model.tokenizer.files().items():
        (scratch / name).write_bytes(data)
    flags = {"spool": scratch / "spool", "tokenizer": scratch, "max-length": max_length, "mask": "none"}
    flags |= {"objective": model.objective.name, "max-ready": sys.maxsize, "workers": 1}
    command = [sys.executable, "-P", "-m", "producer", *(f"--{key}={value}" for key, value in flags.items())]
    # In a session of its own: a Ctrl-C that cut it short would leave a part of the set.
    done = subprocess.run([*command, text.absolute()], capture_output=True, text=True, start_new_session=True)
    if done.returncode == REFUSED:
        reason = done.stderr.rpartition("error: ")[2].strip()
        raise UserError(f"{text} cannot be evaluated on: {reason} (To use mlm-produce's flags, make shards first.)")
    if done.returncode:
        raise RuntimeError(f"the producer failed on {text}:\n{done.stderr}")
    for line in done.stderr.splitlines():
        if warning := line.partition(" warning: ")[2]:
            log.warning(warning)
    return find_stems(scratch / "spool")
