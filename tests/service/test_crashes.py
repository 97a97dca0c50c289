"""Killed at any moment and restarted, a run ends exactly as one that was left alone."""

import random
import shutil
import signal
import time
from pathlib import Path

import pytest

from tests import faults
from tests.shards import fill, record, shard_files, write_shard
from tests.support import combinations, read_lines
from tests.trainers import Job

KILLED = -signal.SIGKILL


def eventful(processes, folder):
    """A short run with dropout, masking by the trainer, a quarantine, pruning, a milestone and a claim given back."""
    job = Job(processes, folder, max_steps=3, checkpoint_every_steps=1, keep_checkpoints=1, exit_when_idle=0)
    fill(job.spool, [5, 5, 5, 5], labelled=False)
    write_shard(job.spool / "train_000002", [record(1), {"input_ids": [2, 9999, 3]}])
    job.settings |= {"milestone_steps": 2, "seed": 1}  # This seed reaches the bad shard.
    return job


def outcome(job):
    def listing(folder):
        paths = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
        return sorted(str(Path(".claimed", *p.parts[2:]) if p.parts[0] == ".claimed" else p) for p in paths)

    return job.history(), listing(job.spool), listing(job.run)


def crash_points(job, trace):
    job.train(faults.trace_files(job.folder, trace))
    return sorted((line["thread"], line["number"]) for line in read_lines(trace) if line["thread"])


@pytest.mark.slow
def test_every_file_operation_is_a_safe_place_to_die(processes, tmp_path, choose):
    calm = eventful(processes, tmp_path / "calm")
    points = crash_points(calm, tmp_path / "trace")
    assert {line["outcome"] for line in calm.ledger} == {"trained", "quarantined"}
    assert len(points) > 80 and len({thread for thread, _ in points}) == 3

    reached = 0
    for thread, number in (chosen := choose(points, 30)):
        job = eventful(processes, tmp_path / f"{thread}-{number}")
        reached += job.start(faults.die_at_operation(job.folder, thread, number)).wait(60) == KILLED
        job.train()
        assert outcome(job) == outcome(calm), f"killed at operation {number} of {thread}"
    assert reached >= len(chosen) - 3  # How far the claims got ahead of the last step varies.


@pytest.mark.slow
def test_dying_while_resuming_is_safe_too(processes, tmp_path, choose):
    def interrupted(name):
        job = eventful(processes, tmp_path / name)
        job.settings |= {"checkpoint_every_steps": 100, "milestone_steps": 100}
        return job

    calm = interrupted("calm")
    calm.train()
    job = interrupted("job")
    job.train(faults.die_in_step(3), status=KILLED)
    with (job.run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "lo')
    crashed = shutil.copytree(job.folder, tmp_path / "crashed", symlinks=True)

    job.train(faults.trace_files(job.folder, tmp_path / "trace"))
    for number in choose(faults.main_thread_operations(tmp_path / "trace"), 10):
        shutil.rmtree(job.folder)
        shutil.copytree(crashed, job.folder, symlinks=True)
        job.start(faults.die_at_operation(job.folder, "MainThread", number)).wait(60)
        job.train()
        assert outcome(job) == outcome(calm), f"killed at operation {number}"


def test_nothing_is_deleted_or_shown_before_what_it_rests_on_is_on_the_disk(job, tmp_path):
    """A killed process keeps its unflushed writes, and a power cut does not, so this checks the order of fsyncs."""
    fill(job.spool, [4])
    job.train(faults.trace_files(job.folder, tmp_path / "trace"))
    trace = [(line["operation"], *line["paths"]) for line in read_lines(tmp_path / "trace")]
    staging, checkpoint = job.run / "checkpoints/.writing", job.run / "checkpoints/step-1"
    shown = trace.index(("os.rename", str(staging), str(checkpoint)))
    deleted = next(at for at, line in enumerate(trace) if ".trash-1" in line[-1])

    parts = [staging / path.relative_to(checkpoint) for path in checkpoint.rglob("*")]
    for path in (*parts, staging, job.run / "metrics.jsonl", job.run / "shards.jsonl"):
        assert ("fsync", str(path)) in trace[:shown]
    assert ("fsync", str(checkpoint.parent)) in trace[shown:deleted]


@combinations(
    [("default", "mlm"), ("stock", "mlm"), ("fast", "causal")],
    recipe=["default", "stock", "fast"],
    objective=["mlm", "causal"],
)
def test_a_resume_deep_in_a_shard_seeks_and_is_exact(processes, tmp_path, recipe, objective):
    options = {"checkpoint_every_steps": 10, "recipe": recipe, "objective": objective}
    calm, job = (Job(processes, tmp_path / name, **options) for name in ("calm", "job"))
    for one in (calm, job):
        fill(one.spool, [150], labelled=False)
    calm.train()
    job.train(faults.die_in_step(33), status=KILLED)
    resumed_at = job.checkpoints[-1]
    job.train(faults.note_records(tmp_path / "seen"))
    assert job.history() == calm.history()
    assert read_lines(tmp_path / "seen")[0][0] == 4 * resumed_at >= 80, "no earlier record is read"


@combinations([(6, "mlm")], kills=[6, 200], objective=["mlm", "causal"])
def test_random_kills(processes, tmp_path, kills, objective):
    options = {"checkpoint_every_steps": 7, "checkpoint_min_seconds": 0, "max_steps": 100_000, "objective": objective}
    calm, job = (Job(processes, tmp_path / name, **options) for name in ("calm", "job"))
    rng = random.Random(0)
    sizes = [rng.randint(1, 60) for _ in range(2 + 2 * kills)]
    for one in (calm, job):
        fill(one.spool, sizes, labelled=False)
    began = time.monotonic()
    calm.train()
    span = (time.monotonic() - began) / kills

    for _ in range(kills):
        trainer = job.start()
        if rng.random() < 0.8:  # The rest die while they start.
            trainer.wait_for("steps of warm-up")
        time.sleep(rng.uniform(0, span))
        trainer.signal_group(signal.SIGKILL)
        trainer.finish(KILLED)
    job.train()
    assert job.history() == calm.history()
    assert shard_files(job.spool) == []
