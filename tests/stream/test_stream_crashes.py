"""Under --continual too, a run that is killed at any moment ends exactly as one that was left alone."""

import random
import signal
import time
from functools import partial

import pytest

from mlm_pretrain.run.checkpoints import read_progress
from tests import faults
from tests.distributed.launching import start_ranks, train_ranks
from tests.shards import fill, shard_files
from tests.stream.runs import continual, pretrain, whole_state
from tests.support import read_lines, soak

KILLED = -signal.SIGKILL


def eventful(processes, folder):
    """A run that keeps a first model and an anchor, mixes shards that retire, and outgrows its replay sample."""
    job = continual(processes, folder, max_steps=3, checkpoint_every_steps=1, keep_checkpoints=1, exit_when_idle=0)
    fill(job.spool, [3] * 6, labelled=False)
    job.settings["anchor"] = fill(folder / "general", [3], first=1000)[0]
    return pretrain(job)


def outcome(job):
    extent = read_progress(job.run / "latest").replay
    levels = [
        (job.run / f"replay/level-{number:02d}.tokens").read_bytes()[:size]
        for number, (_, size) in enumerate(extent.levels, extent.lowest)
        if size
    ]
    listing = sorted(path.relative_to(job.run) for path in job.run.rglob("*") if path.parent.name != "replay")
    return whole_state(job), levels, listing, (job.run / "first/model.safetensors").read_bytes(), shard_files(job.spool)


@pytest.mark.slow
def test_every_file_operation_is_a_safe_place_to_die(processes, tmp_path, choose):
    calm, small = eventful(processes, tmp_path / "calm"), faults.small_samples(6)
    calm.train(small, faults.trace_files(calm.folder, tmp_path / "trace"))
    trace = [line for line in read_lines(tmp_path / "trace") if line["thread"]]
    done = {(line["operation"], word) for line in trace for path in line["paths"] for word in path.split("/")}
    assert done >= {("open", "replay"), ("os.remove", "replay"), ("open", "anchor"), ("os.rename", "first")}
    points = sorted((line["thread"], line["number"]) for line in trace)
    assert len({thread for thread, _ in points}) == 4

    reached = 0
    for thread, number in (chosen := choose(points, 30)):
        job = eventful(processes, tmp_path / f"{thread}-{number}")
        reached += job.start(small, faults.die_at_operation(job.folder, thread, number)).wait(60) == KILLED
        job.train(small)
        assert outcome(job) == outcome(calm), f"killed at operation {number} of {thread}"
    assert reached >= len(chosen) - 4  # How far the claims and the loader got ahead varies.


@pytest.mark.slow
def test_dying_while_the_sample_is_cut_back_is_safe_too(processes, tmp_path, choose):
    def crashed(name):
        job = continual(processes, tmp_path / name, max_steps=2)
        fill(job.spool, [40], labelled=False)
        job.train(small)
        job.settings |= {"max_steps": 8, "exit_when_idle": 0}
        job.train(small, faults.die_in_step(5), status=KILLED)
        return job

    small, calm = faults.small_samples(20), continual(processes, tmp_path / "calm", max_steps=8)
    fill(calm.spool, [40], labelled=False)
    calm.train(small)
    crashed("traced").train(small, faults.trace_files(tmp_path / "traced", tmp_path / "trace"))
    cuts = [line for line in read_lines(tmp_path / "trace") if line["thread"] == "MainThread"]
    cuts = [line["number"] for line in cuts if "/replay/" in line["paths"][0]]
    assert len(cuts) >= 4
    for number in choose(cuts, 3):
        job = crashed(str(number))
        job.start(small, faults.die_at_operation(job.folder, "MainThread", number)).finish(KILLED)
        job.train(small)
        assert whole_state(job) == whole_state(calm), f"killed at operation {number}"


def test_the_sample_is_on_the_disk_before_the_checkpoint_that_counts_on_it(job, tmp_path):
    fill(job.spool, [8])
    job.train(faults.trace_files(job.folder, tmp_path / "trace"))
    trace = [(line["operation"], *line["paths"]) for line in read_lines(tmp_path / "trace")]
    shown = trace.index(("os.rename", str(job.run / "checkpoints/.writing"), str(job.run / "checkpoints/step-1")))
    levels = list(job.run.glob("replay/level-*"))
    assert len(levels) >= 2
    for path in (*levels, job.run / "replay", job.run / "checkpoints/.writing/trainer/live.safetensors"):
        assert ("fsync", str(path)) in trace[:shown]


@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_to_the_sample_as_it_was(processes, tmp_path):
    options = {"checkpoint_every_steps": 10, "checkpoint_min_seconds": 3600}
    calm, job = (continual(processes, tmp_path / name, **options) for name in ("calm", "job"))
    for one in (calm, job):
        fill(one.spool, [200], labelled=False)
    calm.train(faults.small_samples(100))
    job.train(faults.small_samples(100), max_steps=40)
    then, now = (read_progress(job.run / f"checkpoints/step-{step}").replay for step in (20, 40))
    assert then.lowest < now.lowest
    for step in (30, 40):
        (job.run / f"checkpoints/step-{step}/trainer/live.safetensors").write_bytes(b"")
    assert "resuming at step 20" in job.train(faults.small_samples(100)).log
    assert whole_state(job) == whole_state(calm)


@pytest.mark.parametrize("kills", [pytest.param(4, marks=pytest.mark.slow), pytest.param(200, marks=pytest.mark.soak)])
def test_random_kills(processes, tmp_path, kills, objective):
    options = {"checkpoint_every_steps": 7, "checkpoint_min_seconds": 0, "objective": objective}
    options["anchor"] = fill(tmp_path, [9], labelled=False, first=100_000)[0]
    calm, job = (continual(processes, tmp_path / name, **options) for name in ("calm", "job"))
    rng, small = random.Random(0), faults.small_samples(50)
    sizes = [rng.randint(1, 40) for _ in range(2 + 2 * kills)]
    for one in (calm, job):
        fill(one.spool, sizes, labelled=False)
    began = time.monotonic()
    calm.train(small)
    span = (time.monotonic() - began) / kills

    for _ in range(kills):
        trainer = job.start(small)
        trainer.wait_for("steps of warm-up")
        time.sleep(rng.uniform(0, span))
        trainer.signal_group(signal.SIGKILL)
        trainer.finish(KILLED)
    job.train(small)
    assert whole_state(job) == whole_state(calm)
    assert shard_files(job.spool) == []


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["mlm", soak("causal")])
def test_ranks_train_as_one_does_and_resume_exactly(processes, tmp_path, objective):
    make = partial(continual, processes, dropout=0, objective=objective, checkpoint_every_steps=5)
    alone, calm, job = (make(tmp_path / name) for name in ("alone", "calm", "job"))
    for one in (alone, calm, job):
        fill(one.spool, [20] * 6, labelled=False)
    alone.train()
    train_ranks(calm, 2)
    for rank in start_ranks(job, 2, faults.die_in_step(24)):
        rank.wait(60)
    assert job.checkpoints[-1] >= 15, "by when the average differs from the live weights"
    train_ranks(job, 2)
    assert whole_state(job) == whole_state(calm)
    assert [line["loss"] for line in calm.metrics] == pytest.approx([line["loss"] for line in alone.metrics], abs=1e-3)
