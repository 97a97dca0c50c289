"""A run that resumes keeps its own value for each setting that the user does not give."""

import json

from tests.shards import fill
from tests.trainers import Job


def stored(job):
    return json.loads((job.run / "settings.json").read_text())


def resume(job, *words, status=0):
    return job.command("train", "--out", job.run, "--exit-when-idle=0", *words).finish(status)


def test_the_run_folder_is_all_that_a_resume_needs(processes, tmp_path):
    options = {"weight_decay": 0.2, "dropout": 0.3, "seed": 4, "keep_checkpoints": 7, "schedule": "cosine"}
    told, bare = (Job(processes, tmp_path / name, **options) for name in ("told", "bare"))
    for job in (told, bare):
        fill(job.spool, [8])
        job.train()
        fill(job.spool, [8], first=8)
    before = stored(bare)
    told.train()
    assert "changed since" not in resume(bare).log
    assert bare.history() == told.history() and len(bare.metrics) == 4 and stored(bare) == before


def test_what_is_given_wins_even_if_it_is_the_default_and_none_takes_a_limit_away(job):
    fill(job.spool, [40])
    job.train(weight_decay=0.2, max_tokens=100, schedule="constant")
    steps = len(job.metrics)
    assert "raise --max-tokens" in resume(job, "--weight-decay=0.01").log and len(job.metrics) == steps < 10
    resume(job, "--max-tokens=none")
    assert len(job.metrics) == 10 and (stored(job)["weight_decay"], stored(job)["max_tokens"]) == (0.01, None)


def test_switching_continual_on_takes_its_schedule_and_replay_too(job):
    fill(job.spool, [20])
    job.train(max_steps=2)
    resume(job, "--continual", "--no-screen")
    assert [stored(job)[name] for name in ("max_steps", "schedule", "replay")] == [None, "constant", 0.5]
    assert sum(line["samples"] for line in job.metrics) == 20


def test_a_new_run_is_told_what_it_lacks_and_nothing_is_made(job):
    assert "a new run needs --model" in resume(job, "--spool", job.spool, status=2).log
    assert "Name text as INPUT" in resume(job, "--model", job.model, status=2).log
    assert not job.run.exists()
