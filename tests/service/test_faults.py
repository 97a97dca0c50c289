"""A full disk, a damaged checkpoint, numbers that are not finite, and settings that do not fit."""

import errno
import functools
import json
import os
import resource
import shutil
import signal
import subprocess

import pytest
import torch
from safetensors.torch import load

from tests import faults
from tests.shards import fill, shard_files, write_model
from tests.trainers import Job


def limit_files(trainer, size):
    resource.prlimit(trainer.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_checkpoint_that_cannot_be_written_holds_everything_up_until_it_can(job):
    fill(job.spool, [4])
    trainer = job.start(checkpoint_min_seconds=0)
    trainer.wait_for("checkpoint of step 1 written")
    whole = job.weights
    limit_files(trainer, len(whole) // 2)
    fill(job.spool, [4], first=4)
    trainer.wait_for("the disk is full")
    fill(job.spool, [4], first=8)
    tries = trainer.log.count("the disk is full")
    trainer.wait_for(lambda: trainer.log.count("the disk is full") > tries)

    assert job.checkpoints == [1] and job.weights == whole
    assert "train_000004.dat" in shard_files(job.spool / ".claimed"), "nothing is deleted"
    assert (job.spool / "train_000008.json").exists(), "nothing is claimed"
    limit_files(trainer, resource.RLIM_INFINITY)
    trainer.wait_for(lambda: job.checkpoints == [1, 2, 3] and not shard_files(job.spool))


def test_stopping_on_a_full_disk_says_so_and_loses_nothing(job):
    fill(job.spool, [8])
    trainer = job.start(functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (9000, 9000)))
    trainer.wait_for("the disk is full")
    trainer.signal_group(signal.SIGTERM)
    assert "No shard was deleted" in trainer.finish(2).log
    job.train()
    assert [line["step"] for line in job.metrics] == [1, 2] and len(job.ledger) == 1


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill_up(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "ballast").write_bytes(bytes(4 << 20))


def test_older_checkpoints_make_room_on_a_disk_that_is_really_full(processes, small_disk, tmp_path):
    job = Job(processes, small_disk, spool=tmp_path / "spool", checkpoint_every_steps=1)
    fill(job.spool, [12])
    job.train()
    fill_up(small_disk)
    fill(job.spool, [4], first=12)
    assert "to make room" in job.train().log
    assert job.checkpoints[-2:] == [3, 4] and 1 not in job.checkpoints


def test_metrics_and_claims_wait_out_a_disk_that_is_really_full(processes, small_disk, tmp_path):
    job = Job(processes, small_disk, poll_seconds=0.1)
    fill(job.spool, [200])
    (bad,) = fill(small_disk / "aside", [1], first=200)
    (small_disk / "aside/train_000200.dat").write_bytes(b"x" * 512)
    trainer = job.start(faults.hold_step(1, tmp_path / "gate"))
    trainer.wait_for("held")
    fill_up(small_disk)
    for path in sorted(bad.parent.iterdir()):
        path.rename(job.spool / path.name)
    trainer.wait_for("no shard can move")
    (tmp_path / "gate").touch()
    trainer.wait_for("is not written")
    (small_disk / "ballast").unlink()
    trainer.wait_for(lambda: job.checkpoints == [50] and len(job.ledger) == 2)
    assert [line["step"] for line in job.metrics] == list(range(1, 51))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "weights altered": lambda folder: flip_a_bit(folder / "model.safetensors"),
    "optimizer truncated": lambda folder: os.truncate(folder / "trainer/optimizer.safetensors", 100),
    "state emptied": lambda folder: os.truncate(folder / "trainer/state.json", 0),
    "checksums emptied": lambda folder: os.truncate(folder / "trainer/SHA256SUMS", 0),
    "tokenizer missing": lambda folder: (folder / "tokenizer.json").unlink(),
    "removed by the user": shutil.rmtree,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_and_counts_what_is_lost(job, damage):
    fill(job.spool, [6] * 5)
    job.train(max_steps=2)
    job.train(max_steps=5)
    for step in job.checkpoints:
        if step > 2:
            DAMAGE[damage](job.run / f"checkpoints/step-{step}")

    # Steps 3 to 5 had the last 4 records of the second shard, all of the third, and 2 of the fourth, which is kept.
    log = job.train().log
    assert "10 records cannot be replayed" in log and "resuming at step 2" in log
    assert [(line["claim"], line["lost"]) for line in job.ledger] == [(1, 0), (2, 4), (3, 6), (4, 0), (5, 0)]
    assert [(line["step"], line["samples"]) for line in job.metrics] == [(step, 4) for step in range(1, 6)]
    assert "cannot be replayed" not in job.train().log


def test_archived_shards_are_replayed_after_a_fall_back(job):
    fill(job.spool, [6] * 4)
    job.train(keep_shards=True)
    before = job.history()
    flip_a_bit(job.run / "latest/model.safetensors")
    assert "is damaged: model.safetensors has changed" in job.train(keep_shards=True).log
    assert job.history() == before


def test_with_no_whole_checkpoint_it_does_not_start_over_in_silence(job):
    fill(job.spool, [4])
    job.train()
    flip_a_bit(job.run / "latest/model.safetensors")
    assert "no whole checkpoint" in job.train(status=2).log
    assert job.checkpoints == [1]


@pytest.mark.parametrize("name", ["settings.json", "latest/trainer/state.json"])
def test_a_later_releases_run_is_refused_and_left_alone(job, name):
    job.train()
    path = job.run / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "Upgrade mlm-pretrain" in job.train(status=2).log
    assert job.checkpoints == [0]


def test_a_step_that_is_not_finite_is_skipped_and_counted(job):
    fill(job.spool, [16])
    log = job.train(faults.poison_steps({2}), checkpoint_every_steps=1, keep_checkpoints=9).log
    assert "skipped step 2" in log and "train_000000" in log
    assert [line["loss"] is None for line in job.metrics] == [False, True, False, False]
    assert job.checkpoints == [1, 3, 4] and job.ledger[0]["lost"] == 4
    assert all(torch.isfinite(tensor).all() for tensor in load(job.weights).values())


def test_ten_in_a_row_exit_2_and_their_shards_survive(processes, tmp_path):
    calm, job = (Job(processes, tmp_path / name, checkpoint_every_steps=1) for name in ("calm", "job"))
    for one in (calm, job):
        fill(one.spool, [4] * 14)
    calm.train()
    assert "10 steps in a row, up to step 12" in job.train(faults.poison_steps(range(3, 99)), status=2).log
    assert job.checkpoints == [1, 2]
    job.train()
    assert job.history() == calm.history()


def test_a_run_that_ends_in_a_streak_saves_the_step_before_it(job):
    fill(job.spool, [4] * 4)
    assert "stopped at step 2" in job.train(faults.poison_steps({3, 4})).log
    assert job.checkpoints[-1] == 2 and len(shard_files(job.spool)) == 8


def test_a_second_trainer_on_the_run_is_refused(job):
    first = job.start()
    first.wait_for("steps of warm-up")
    assert "in use by another trainer" in job.train(status=2).log
    assert "is being trained" in job.command("release", job.run).finish(2).log
    fill(job.spool, [4])
    first.wait_for("checkpoint of step 1")


def test_resuming_with_settings_that_do_not_fit_is_refused(job, tmp_path):
    fill(job.spool, [20])
    job.train(max_steps=2)
    before = job.history()
    other = write_model(tmp_path / "other", hidden_size=32)
    changes = {"model": other, "tokenizer": other.parent, "batch_size": 3, "grad_accum": 1, "seed": 5}
    changes |= {"recipe": "stock", "lowercase": False, "max_length": 99, "spool": tmp_path / "elsewhere"}
    for name, value in changes.items():
        assert f"--{name.replace('_', '-')}" in job.train(status=2, **{name: value}).log

    write_model(job.model.parent, hidden_size=32)
    assert "--model" in job.train(status=2).log
    assert job.history() == before


def test_a_run_that_has_trained_nothing_takes_new_settings(job, tmp_path):
    job.train()
    fill(job.spool, [4])
    assert "starts afresh" in job.train(model=write_model(tmp_path / "other", hidden_size=32)).log
    assert json.loads((job.run / "latest/config.json").read_text())["hidden_size"] == 32


def test_a_project_that_was_moved_resumes(processes, job, tmp_path):
    fill(job.spool, [12])
    job.train(max_steps=1)
    moved = Job(processes, job.folder.rename(tmp_path / "moved"))
    moved.train()
    assert [(line["samples"], line["first_step"], line["last_step"]) for line in moved.ledger] == [(12, 1, 3)]


def test_a_spool_that_is_not_mounted_is_refused_until_it_is_back_or_given_up(job, tmp_path):
    fill(job.spool, [12])
    job.train(max_steps=1)
    job.spool.rename(tmp_path / "unmounted")
    job.spool.mkdir()
    assert "Is the spool mounted?" in job.train(status=2).log
    (tmp_path / "unmounted").rename(job.spool)
    job.train(max_steps=2)

    shutil.rmtree(job.spool / ".claimed")
    job.command("release", job.run).finish()
    fill(job.spool, [4], first=12)
    job.train()
    assert [(line["name"], line["samples"]) for line in job.ledger] == [("train_000012", 4)]


def test_a_copy_of_a_run_does_not_take_the_originals_claims(job, tmp_path):
    fill(job.spool, [12])
    job.train(max_steps=1)
    copy = shutil.copytree(job.run, tmp_path / "copy", symlinks=True)
    assert "copies of one run" in job.train(out=copy, status=2).log
    assert "copies of one run" in job.command("release", copy).finish(2).log
    job.train(out=copy, spool=tmp_path / "its own")
    job.train()
    assert [line["samples"] for line in job.ledger] == [12]


def test_older_checkpoints_are_pruned_one_at_a_time_to_make_room(job):
    fill(job.spool, [20])
    job.train(faults.room_for_checkpoints(3), checkpoint_every_steps=1, keep_checkpoints=9)
    assert job.checkpoints == [3, 4, 5]


def test_another_error_after_a_full_disk_is_a_crash_and_no_hang(job):
    fill(job.spool, [4] * 20)
    log = job.train(faults.failing_checkpoints([errno.ENOSPC, errno.EIO]), status=1).log
    assert "Input/output error" in log and len(shard_files(job.spool)) == 80


def test_a_tokenizer_that_changed_under_its_name_is_refused(job):
    fill(job.spool, [4])
    job.train(tokenizer=job.model.parent)
    vocabulary = job.model.with_name("vocab.txt")
    vocabulary.write_text(vocabulary.read_text().replace("w7\n", "seven\n"))
    assert "--tokenizer" in job.train(tokenizer=job.model.parent, status=2).log


def test_a_resume_needs_neither_the_first_model_nor_the_same_cut(processes, tmp_path):
    calm, job = (Job(processes, tmp_path / name, dropout=0, schedule="constant") for name in ("calm", "job"))
    for one in (calm, job):
        fill(one.spool, [24])
    calm.train()
    job.train(max_steps=2)
    shutil.rmtree(job.model.parent)
    assert "--batch-size from 2 to 4" in job.train(batch_size=4, grad_accum=1).log
    assert [line["loss"] for line in job.metrics] == pytest.approx([line["loss"] for line in calm.metrics], abs=1e-5)


def test_a_folder_with_someone_elses_checkpoints_is_refused(job):
    (job.run / "checkpoints/step-5").mkdir(parents=True)
    assert "another --out" in job.train(status=2).log


def test_running_out_of_memory_exits_2_and_suggests_another_cut(job):
    fill(job.spool, [4])
    assert "--batch-size 1 --grad-accum 4" in job.train(faults.out_of_memory(), micro_batch_tokens="none", status=2).log
    job.train(batch_size=1, grad_accum=4)
    assert len(job.ledger) == 1
