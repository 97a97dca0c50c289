"""The settings and the data of runs that take a moment."""

import shutil
from pathlib import Path

from tests.release import texts
from tests.release.versions import flags
from tests.shards import fill, write_shard

SIZES = [10, 5, 15, 10, 5, 10]  # 14 steps of 2 × 2. In any order, the sixth ends inside a shard, and the last is short.


def small_run(model, labelled=True, **changes):
    """Write a spool and a held-out shard. Return the trainer's settings."""
    fill(Path("spool"), SIZES, labelled)
    fill(Path("held"), [8], labelled, first=1000)
    settings = {"spool": "spool", "out": "run", "model": str(model), "max_length": 32, "device": "cpu"}
    return settings | {"batch_size": 2, "grad_accum": 2, "max_steps": 20, "exit_when_idle": 0} | changes


def produce(version, size, *words, **settings):
    """So many bytes of text, as short records in `spool`. The version's screen lets them pass."""
    texts.write(Path("text.txt"), texts.plain(texts.documents(size)))
    version.run("produce", "text.txt", *words, *flags(max_length=16, workers=1, **settings))


def add_bad_shard():
    write_shard(Path("spool/train_bad"), [{"input_ids": [2, 9999, 3]}])


def shipped_file(version, model):
    """The version's pretrain.toml as it is, here. A local folder has the name of the model that it would fetch."""
    if not (name := Path("google-bert/bert-base-chinese")).exists():
        shutil.copytree(model, name)
    return ["--config", shutil.copy(version.code / "pretrain.toml", ".")]
