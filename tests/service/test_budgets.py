"""--max-hours, --max-tokens and --patience, and the rate of a run that goes on after all."""

import itertools
import json
import signal

import pytest

from tests import faults
from tests.evaluation.test_evaluation import always, evaluations
from tests.reports.runs import status_of
from tests.shards import fill, write_shard
from tests.stream.runs import continual
from tests.trainers import Job


def tokens(job):
    return list(itertools.accumulate(line["tokens"] for line in job.metrics))


def rates(job):
    return [line["lr"] for line in job.metrics]


def test_tokens_end_a_continual_run_at_once_and_for_good_until_they_are_raised(processes, tmp_path):
    job = continual(processes, tmp_path, max_tokens=1000)
    fill(job.spool, [200], labelled=False)
    assert "raise --max-tokens" in job.start().finish().log.splitlines()[-1]
    assert tokens(job)[-2] < 1000 <= tokens(job)[-1] and set(rates(job)[1:]) == {0.01}
    status, before = status_of(job), job.history()
    assert (status["state"], status["last_step"], status["checkpoint_step"]) == ("finished", *[len(job.metrics)] * 2)
    job.start().finish()
    assert job.history() == before
    job.start(max_tokens=2000).finish()
    assert tokens(job)[-2] < 2000 <= tokens(job)[-1]


def test_a_decay_ends_with_the_tokens_and_a_kill_changes_nothing(processes, tmp_path):
    calm, job = (Job(processes, tmp_path / name, max_tokens=66 * 88, schedule="constant") for name in ("calm", "job"))
    for one in (calm, job):
        write_shard(one.spool / "train", [always(7)] * 400)  # 88 tokens a step
    calm.start().finish()
    assert rates(calm)[-7:] == pytest.approx([0.01, *(0.01 * left / 6 for left in range(6, 0, -1))])
    assert tokens(calm)[-1] == 66 * 88
    for step, every in ((63, 29), (6, 1)):  # One goes back to before the decay, and one into it.
        job.start(faults.die_in_step(step), checkpoint_every_steps=every).finish(-signal.SIGKILL)
    job.start().finish()
    assert job.history() == calm.history()


def spend(job, seconds):
    (job.run / "budget.json").write_text(json.dumps({"format_version": 1, "seconds": seconds, "end": None}))


def test_hours_add_up_over_starts_and_end_a_trainer_that_waits(processes, tmp_path):
    job = continual(processes, tmp_path, max_hours=1)
    fill(job.spool, [12], labelled=False)
    job.train()
    first = json.loads((job.run / "budget.json").read_text())["seconds"]
    job.train()
    assert json.loads((job.run / "budget.json").read_text())["seconds"] > first > 0
    assert status_of(job)["state"] == "stopped" and 3000 < status_of(job)["seconds_left"] < 3600 - first

    spend(job, 3598)
    assert "raise --max-hours" in job.start().finish().log and status_of(job)["state"] == "finished"
    fill(job.spool, [12], labelled=False, first=12)
    job.start().finish()
    assert len(job.metrics) == 2
    job.train(max_hours=2)
    assert len(job.metrics) == 5


@pytest.mark.parametrize("records", [400, 0])
def test_hours_end_in_a_decay_unless_there_is_no_data_for_one(job, records):
    job.settings |= {"max_hours": 1, "schedule": "constant"}
    fill(job.spool, [120])
    job.train()
    spend(job, 3600)
    fill(job.spool, [records] if records else [], first=120)
    log = job.start().finish().log
    assert rates(job)[30:] == pytest.approx([0.01, 0.02 / 3, 0.01 / 3] if records else [])
    assert ("no data for the last 3 steps" in log) == (not records) and status_of(job)["state"] == "finished"


@pytest.mark.parametrize("is_continual", [True, False])
def test_patience_counts_evaluations_since_the_best_through_a_restart(job, tmp_path, is_continual):
    job.settings |= {"continual": is_continual, "replay": 0, "screen": False, "schedule": "constant", "lr": 0.01}
    job.settings |= {
        "eval_data": write_shard(tmp_path / "held", [always(7)] * 50),
        "eval_every_steps": 10,
        "patience": 3,
    }
    for word, steps in ((7, 10), (8, 13), (8, 1), (8, 1), (8, 1)):  # Rests do not use patience up.
        write_shard(job.spool / "train", [always(word)] * 4 * steps)
        job.train()
    assert status_of(job)["state"] == "stopped"
    write_shard(job.spool / "train", [always(8)] * 400)
    last_line = job.start().finish().log.splitlines()[-1]
    best = min(evaluations(job), key=lambda line: line["loss"])["step"]
    stale = best // 10 * 10 + 30
    assert best >= 10 and len(job.metrics) == stale + (0 if is_continual else stale // 10)
    assert all(words in last_line for words in ("Worse than its start", f"To keep step {best},", "raise --patience"))

    warned = job.command("export", job.run, "--to", tmp_path / "latest").finish().log
    assert f"step {best} is clearly better" in warned and f"--checkpoint {best}" in warned
    assert job.command("export", job.run, "--to", tmp_path / "best", "--checkpoint", best).finish().log == ""


def test_patience_without_held_out_text_says_so(job):
    fill(job.spool, [12])
    assert job.train(patience=1).log.count("--patience has nothing to go by") == 1 and len(job.metrics) == 3


def test_a_rate_that_would_jump_rises_over_a_short_warm_up_and_resumes_exactly(processes, tmp_path):
    calm, job = (Job(processes, tmp_path / name) for name in ("calm", "job"))
    for one in (calm, job):
        fill(one.spool, [200])
        one.train(max_steps=20)
    assert "over a short warm-up" in calm.train().log
    planned = [0.01 * (1000 - done) / 999 for done in range(50)]
    assert planned[20] / rates(calm)[19] > 17
    rises = [after - before for before, after in itertools.pairwise(rates(calm)[19:38])]
    assert rises == pytest.approx([0.01 / 20] * 18, rel=0.05) and rates(calm)[38:] == pytest.approx(planned[38:])
    job.train(faults.die_in_step(8), checkpoint_every_steps=5, status=-signal.SIGKILL)
    job.train()
    assert job.history() == calm.history()

    fill(job.spool, [4], first=200)
    assert "short warm-up" not in job.train(lr=0.001).log and rates(job)[-1] == pytest.approx(0.001 * 950 / 999)


def test_a_run_that_ends_inside_its_warm_up_says_so(job):
    fill(job.spool, [12])
    remark = "no further than its warm-up: step 3 of 500, at a rate of 4.0e-05"
    assert remark in job.train(warmup_steps=500).log.splitlines()[-1] and remark in status_of(job)["warm_up"]
    assert "warm-up:" not in job.train(warmup_steps=3).log and status_of(job)["warm_up"] is None
