"""The settings and the data of a run that takes a moment."""

from pathlib import Path

from tests.release import texts
from tests.shards import fill, write_shard

SIZES = [10, 5, 15, 10, 5, 10]  # 14 steps of 2 × 2. In any order, the sixth ends inside a shard, and the last is short.


def small_run(model, labelled=False, **changes):
    """Write a spool with a bad shard among the good ones, and held-out text. Return the trainer's settings."""
    fill(Path("spool"), SIZES, labelled)
    write_shard(Path("spool/train_bad"), [{"input_ids": [2, 9999, 3]}])
    texts.write(Path("held.txt"), texts.plain(texts.documents(1500)))
    settings = {"spool": "spool", "out": "run", "model": str(model), "max_length": 32, "device": "cpu"}
    settings |= {"batch_size": 2, "grad_accum": 2, "max_steps": 20, "precision": "fp32", "exit_when_idle": 0}
    return settings | changes
