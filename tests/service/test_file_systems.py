"""Passing read errors, and the ways of network file systems."""

import errno

import pytest

from tests import faults
from tests.guards.texts import move_back
from tests.shards import fill, shard_files

EIO = errno.EIO


@pytest.mark.parametrize(
    ("suffix", "errors"),
    [
        (".dat", [EIO]),
        (".dat", [0] * 9 + [errno.ESTALE]),
        (".dat", [0] * 50 + [EIO, EIO]),
        (".dir", [EIO]),
        ("000000.json", [EIO]),
        ("model.safetensors", [EIO]),
    ],
    ids=["checksum", "check", "training", "index", "manifest", "checkpoint"],
)
def test_a_passing_read_error_costs_nothing(job, suffix, errors):
    fill(job.spool, [40])
    job.train(max_steps=4)
    log = job.train(faults.failing_reads(suffix, errors)).log
    assert "warning" not in log and [(line["outcome"], line["samples"]) for line in job.ledger] == [("trained", 40)]


def test_a_half_trained_shard_that_is_back_from_quarantine_repeats_no_record(job, tmp_path):
    fill(job.spool, [40])
    noting = faults.note_records(tmp_path / "noted")
    for last_step, trained in ((4, 16), (6, 8)):
        job.train(noting, max_steps=last_step)
        job.train(faults.failing_reads(".dat", [EIO] * 4))
        assert f"{trained} of its records are trained" in (job.spool / "quarantine/train_000000.reason.txt").read_text()
        move_back(job)
    assert "with 16 records left to train" in job.train(noting).log
    assert sorted(faults.noted_records(tmp_path / "noted", job.metrics)) == list(range(40))


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", ".dat"])
def test_a_file_that_nfs_keeps_ends_no_run_and_goes_later(job, name):
    job.settings |= {"checkpoint_every_steps": 1, "keep_checkpoints": 1, "milestone_steps": 3}
    fill(job.spool, [8] * 6)
    for last_step in (4, 8):
        job.train(faults.silly_renames(name), max_steps=last_step)
    assert job.checkpoints == [8] and list(job.folder.rglob(".nfs*"))
    job.train()
    assert [line["samples"] for line in job.ledger] == [8] * 6 and shard_files(job.spool) == []
    assert not list(job.folder.rglob(".nfs*"))


def test_a_file_system_without_flock_is_named(job):
    assert f"the file system of {job.run} has no working flock" in job.train(faults.without_flock(), status=2).log
