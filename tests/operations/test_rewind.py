"""`rewind`, and the older checkpoints that --continual keeps for it."""

import json
import os
import shutil
import signal

import pytest

from mlm_pretrain.run.checkpoints import Checkpoints, step_of
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.progress import Progress
from tests import faults
from tests.reports.following import obey, sentence
from tests.reports.runs import status_of
from tests.shards import fill
from tests.stream.runs import continual, whole_state
from tests.support import read_lines


def trained(processes, folder, **settings):
    """For 29 steps, and then repeats if a set is held out, with a checkpoint at every fifth and the last."""
    options = {
        "checkpoint_every_steps": 5,
        "checkpoint_min_seconds": 3600,
        "keep_checkpoints": 99,
        "milestone_steps": 20,
    }
    options["eval_data"] = fill(folder / "held", [9], first=900)[0]
    job = continual(processes, folder, **options | settings)
    fill(job.spool, [20] * 6, labelled=False)
    job.train()
    return job


def rewind(job, step, *before):
    return job.command("rewind", job.run, "--to", step, before=before)


def test_all_goes_back_and_the_kept_shards_give_the_same_run_again(processes, tmp_path):
    job, early = (
        trained(processes, tmp_path / "job", keep_shards=True),
        trained(processes, tmp_path / "early", max_steps=10),
    )
    ended, last, steps = whole_state(job), job.weights, len(job.metrics)
    out = rewind(job, 10).finish().out
    assert whole_state(job) == whole_state(early) and job.checkpoints[-1] == 10
    assert sum(path.stat().st_size for path in job.run.glob("replay/*.index")) == 16 * (8 + 9 * 4)
    assert step_of((job.run / "best").resolve()) <= 10 >= read_lines(job.run / "eval.jsonl")[-1]["step"]
    assert "undoes 6 shards" in out and out.count("it still exists") == 6
    assert (job.run / f"undone/step-{steps}/model.safetensors").read_bytes() == last
    job.train()
    assert whole_state(job) == ended


def test_it_says_which_shards_are_gone_and_they_can_be_sent_again(processes, tmp_path):
    job = trained(processes, tmp_path / "job", eval_data=None)
    out = rewind(job, 5).finish().out
    assert out.count("it was deleted") == 6
    assert sum(int(line.split(": ")[1].split()[0]) for line in out.splitlines() if line.startswith("  ")) == 120 - 24
    assert sum(line["samples"] - line["lost"] for line in job.ledger) == sum(s["samples"] for s in job.metrics) == 24
    gone = min({f"train_{20 * n:06d}" for n in range(6)} - {line["name"] for line in job.ledger})
    fill(job.spool, [20], labelled=False, first=int(gone[6:]))
    assert "copied twice" not in job.train().log and len(job.metrics) == 10


def test_it_refuses_a_step_without_a_checkpoint_a_damaged_one_and_a_live_run(processes, tmp_path):
    job = trained(processes, tmp_path / "job", keep_checkpoints=2, eval_data=None)
    assert "Give --to one of 25, 29" in rewind(job, 7).finish(2).log
    assert "--model" in rewind(job, 20).finish(2).log
    (job.run / "checkpoints/step-25/model.safetensors").write_bytes(b"")
    assert "is damaged" in rewind(job, 25).finish(2).log
    job.start().wait_for("waiting for shards")
    assert "is being trained" in rewind(job, 25).finish(2).log and job.checkpoints == [25, 29]


def moved(job, spool):
    """To a folder whose name needs quoting, and the spool on to `spool` there."""
    job.folder.rename(folder := job.folder.with_name("new place"))
    job.run, job.spool = folder / "run", (folder / "spool").rename(folder / spool)
    return ["--spool", job.spool] * (spool != "spool")


@pytest.mark.parametrize("spool", ["spool", "renamed"])
@pytest.mark.slow
def test_a_run_that_was_moved_with_its_spool_is_rewound_and_goes_on(processes, tmp_path, spool):
    job = trained(processes, tmp_path / "job", keep_shards=True, eval_data=None)
    ended = whole_state(job)
    if flags := moved(job, spool):
        assert "give --spool the place that it was moved to" in rewind(job, 10).finish(2).log
    out = job.command("rewind", job.run, "--to", 10, *flags).finish().out
    assert out.count("it still exists") == 6 and "lost" not in status_of(job)["verdict"]["text"]
    obey(job, sentence(out, "To go on from here"))
    assert whole_state(job) == ended


@pytest.mark.parametrize("spool", ["spool", "renamed"])
@pytest.mark.slow
def test_a_run_that_was_moved_with_its_spool_gives_its_shards_back(processes, tmp_path, spool):
    job = trained(processes, tmp_path / "job", keep_shards=True, eval_data=None)
    flags = moved(job, spool)
    out = job.command("rewind", job.run, "--to", 10, *flags).finish().out
    (tmp_path / "job/spool").mkdir(parents=True)  # A producer that still runs makes the old one again.
    if flags:
        assert "If they are elsewhere, give that --spool" in rewind(job, 5).finish(2).log
    obey(job, sentence(out, "To leave one out"))
    assert len(list(job.spool.glob("*.json"))) == 6


def test_a_rate_that_was_raised_since_is_taken_back_on_the_way_on(processes, tmp_path):
    job = trained(processes, tmp_path / "job", keep_shards=True, eval_data=None, max_steps=10)
    job.train(lr=0.011, max_steps=20)
    obey(job, sentence(rewind(job, 10).finish().out, "To go on from here"))
    assert {line["lr"] for line in job.metrics[10:]} == {0.01}


@pytest.mark.slow
def test_every_file_operation_of_a_rewind_is_a_safe_place_to_die(processes, tmp_path, choose):
    job = trained(processes, tmp_path / "job", keep_shards=True, max_steps=29)
    ended = whole_state(job)
    shutil.copytree(job.folder, tmp_path / "saved", symlinks=True)
    rewind(job, 20, faults.trace_files(job.folder, tmp_path / "trace")).finish()
    numbers = faults.main_thread_operations(tmp_path / "trace")
    assert len(numbers) >= 25
    for number in choose(numbers, 10):
        shutil.rmtree(job.folder)
        shutil.copytree(tmp_path / "saved", job.folder, symlinks=True)
        rewind(job, 20, faults.die_at_operation(job.folder, "MainThread", number)).finish(-signal.SIGKILL)
        log = job.train().log
        assert whole_state(job) == ended and ("resuming at step 20" in log or "resuming at step 29" in log), number


def test_checkpoints_thin_out_with_age_and_last_week_is_always_there(tmp_path):
    run, hour = RunFolder(tmp_path), 3600
    run.metrics.write_text(json.dumps({"time": 1000}) + "\n")
    checkpoints = Checkpoints(run)
    checkpoints.recover()
    for now in range(3, 24 * 24, 3):
        checkpoints.add(Progress(step=now), lambda folder: None)
        os.utime(checkpoints.folders()[-1], (1000 + now * hour,) * 2)
        checkpoints.prune(3, 10**6, thin=True)
        days = [(now - step_of(folder)) / 24 for folder in checkpoints.folders()]
        assert len(days) <= 3 + 8
        assert now < 3 * 24 or any(1 <= age <= 2 for age in days)
        assert now < 8 * 24 or any(7 <= age <= 14 for age in days)
    checkpoints.prune(3, 10**6)
    assert len(checkpoints.folders()) == 3
