"""The shards that are partly trained, which the ledger does not have yet."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mlm_pretrain.common import BadShard
from mlm_pretrain.run.checkpoints import read_progress
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.journal import Journal, Line, encode
from mlm_pretrain.run.progress import Progress, ShardSlice
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.format import Manifest

Names = Mapping[int, tuple[str, str | None]]  # each claim's name and source


class PartlyTrainedFile:
    """`.underway` lists them for `status` and the report. No resume rests on that file, so it is never flushed."""

    def __init__(self, run: RunFolder) -> None:
        self._path = run.underway
        self._shards: list[Line] = (Journal(self._path).first() or {}).get("shards", [])

    def note(self, progress: Progress, shard_slices: Sequence[ShardSlice] = (), gone: Collection[int] = ()) -> None:
        if not progress.open and not self._shards:
            return
        names = {shard["claim"]: (shard["name"], shard["source"]) for shard in self._shards}
        names |= {shard.claim: (shard.name, shard.source) for shard in shard_slices}
        self._shards = [shard for shard in _lines(progress, names) if shard["claim"] not in gone]
        # Only the file's first line counts: to cut or replace it would make ext4 write it out at every step.
        with suppress(OSError), open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(encode({"step": progress.step, "shards": self._shards}))


def partly_trained(run: RunFolder) -> list[Line]:
    """Lines like the ledger's, of what has been trained of each by the last step."""
    earliest = _last_step(run) - run.has_trainer()  # A live trainer writes a step's metrics before this file.
    note = Journal(run.underway).first()
    shards = note["shards"] if note and earliest <= note["step"] <= _last_step(run) else _of_last_checkpoint(run)
    return [shard if shard["name"] else shard | _in_spool(run, shard["claim"]) for shard in shards]


def _lines(progress: Progress, names: Names) -> list[Line]:
    return [
        dict(zip(("name", "source"), names.get(number, (None, None)), strict=True))
        | {"claim": number, "outcome": "partly trained", "samples": so_far.samples, "tokens": so_far.tokens}
        | {"labels": so_far.labels, "loss": so_far.mean_loss, "flagged": None, "lost": so_far.lost}
        | {"first_step": so_far.first_step, "last_step": progress.step}
        for number, so_far in sorted(progress.open.items())
    ]


def _last_step(run: RunFolder) -> int:
    return int(next(Journal(run.metrics).backwards(), {"step": 0})["step"])


def _of_last_checkpoint(run: RunFolder) -> list[Line]:
    """For a run whose `.underway` is missing, or is stale after a power cut."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return _lines(read_progress(run.checkpoints / f"step-{_last_step(run)}"), {})
    return []


def _in_spool(run: RunFolder, claim: int) -> Line:
    """A claim's name and source, unless it has been released or the spool is elsewhere."""
    settings = read_json(run.settings) or {}
    with suppress(OSError, ValueError, KeyError, BadShard):
        stem = Claims(Path(settings["spool"]), settings["run_id"]).stem(claim)
        return {"name": stem.name, "source": Manifest.read(stem).source}
    return {}
