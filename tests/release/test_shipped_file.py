"""A run that began under the release's pretrain.toml goes on under today's."""

import itertools
from pathlib import Path

import pytest

from tests.release.versions import flags
from tests.shards import fill
from tests.support import read_lines

pytestmark = pytest.mark.slow


def test_the_run_keeps_its_step_and_its_rate_does_not_jump(released, today, models):
    words = flags(spool="spool", out="run", model=models / "bert", device="cpu", exit_when_idle=0)
    fill(Path("spool"), [336])
    released.run("train", "--config", released.code / "pretrain.toml", *words)
    fill(Path("spool"), [280], first=336)
    log = today.run("train", "--config", today.code / "pretrain.toml", *words, "--no-screen").log

    steps = read_lines(Path("run/metrics.jsonl"))
    assert [line["samples"] + line.get("replayed", 0) for line in steps] == [112] * 7
    assert sum(line["samples"] for line in steps) == 616
    assert all(0 < after["lr"] - before["lr"] <= 1e-4 / 20 for before, after in itertools.pairwise(steps))
    for said in ("keeps its step of 7 × 16", "--continual from false to true", "--max-steps from 125000 to (not set)"):
        assert said in log
