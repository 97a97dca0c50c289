"""`status`, on real runs in each state."""

import json
import os
import shutil
import signal
import sys
import time

import pytest

from tests import faults
from tests.reports.runs import lengthen, status_of, train_with_an_odd_shard, words_of
from tests.shards import fill, record, write_shard
from tests.support import read_lines, wait_until


def test_a_run_through_its_states(job, tmp_path):
    fill(job.spool, [8] * 6)
    trainer = job.start(faults.hold_step(3, tmp_path / "gate"), max_steps=14)
    trainer.wait_for("held")
    wait_until(lambda: job.checkpoints)
    status = status_of(job)
    assert (status["state"], status["step"], status["loss"]) == ("training", 2, job.metrics[1]["loss"])
    assert status["shards_ready"] >= 2 and status["shards_trained"] == 1 and not status["producer_is_bottleneck"]
    assert "bottleneck" not in words_of(job)

    (tmp_path / "gate").touch()
    trainer.wait_for(lambda: status_of(job)["state"] == "waiting")
    status = status_of(job)
    assert (status["step"], status["shards_ready"], status["producer_is_bottleneck"]) == (12, 0, True)
    assert status_of(job)["wait_share"] > status["wait_share"]  # The wait that is going on counts.
    assert "It has trained all that it was given" in words_of(job)

    trainer.wait_for("checkpoint of step 12 written")
    trainer.signal_group(signal.SIGKILL)
    trainer.wait()
    assert status_of(job)["state"] == "crashed" and "resumes from step 12" in words_of(job)
    assert status_of(job)["seconds_left"] is None and "time left" not in words_of(job)

    job.train(max_steps=14)
    assert status_of(job)["state"] == "stopped" and ", once it resumes" in words_of(job)
    fill(job.spool, [8], first=100)
    job.train(max_steps=14)
    status = status_of(job)
    assert (status["state"], status["step"], status["last_step"], status["seconds_left"]) == ("finished", 14, 14, 0)


def test_the_figures(job, tmp_path):
    fill(job.spool, [8, 8, 4])
    write_shard(job.spool / "foreign", [{"input_ids": [2, 999]}])
    job.train(eval_data=f"old={fill(tmp_path, [5])[0]}")
    fill(job.spool, [4, 4], first=100)
    os.utime(job.run / "latest", (0, time.time() - 7500))

    status, steps, scores = status_of(job), job.metrics, read_lines(job.run / "eval.jsonl")
    total = {key: sum(step[key] for step in steps) for key in ("seconds", "wait_seconds", "tokens", "labels")}
    expected = {
        "step": 5,
        "loss": steps[-1]["loss"],
        "mean_loss": sum(step["loss"] * step["labels"] for step in steps) / total["labels"],
        "tokens_per_second": total["tokens"] / total["seconds"],
        "wait_share": total["wait_seconds"] / total["seconds"],
        "seconds_left": 995 * total["seconds"] / 5,
        "shards_ready": 2,
        "shards_trained": 3,
        "shards_quarantined": 1,
        "checkpoint_step": 5,
        "best_step": min(scores, key=lambda line: line["loss"])["step"],
    }
    assert {key: status[key] for key in expected} == pytest.approx(expected)
    assert status["held_out"] == {
        "old": {"step": 5, "loss": scores[-1]["loss"], "first_step": 0, "first_loss": scores[0]["loss"]}
    }
    assert 7500 <= status["checkpoint_age_seconds"] < 7800
    assert status["recent_loss"] == {"loss": pytest.approx(steps[-1]["loss"]), "first_step": 5, "last_step": 5}
    assert f"{steps[-1]['loss']:.4f} at step 5\n" in words_of(job)
    assert "2 ready, 0 claimed, 3 trained, 1 quarantined" in (words := words_of(job)) and "step 5, 2 h " in words

    shutil.rmtree(job.spool)  # As on another machine.
    assert status_of(job)["shards_ready"] is None and " 3 trained" in words_of(job)


def test_the_time_left_follows_a_request_to_finish(job):
    fill(job.spool, [80])
    job.train(max_steps=30)
    a_step = status_of(job)["seconds_left"] / 10
    for words, steps in ((["--steps=7"], 7), (["--steps=5000"], 10), ([], 2)):
        (job.run / "finish.json").unlink(missing_ok=True)
        job.command("finish", job.run, *words).finish()
        assert status_of(job)["seconds_left"] == pytest.approx(a_step * steps)

    for size in (4, 80):  # After one step of the decay, and after the last.
        fill(job.spool, [size], first=100 + size)
        job.train(max_steps=30)
        assert status_of(job)["last_step"] == 22
    assert job.metrics[-1]["step"] == 22


def test_a_crash_counts_the_steps_done_and_a_refusal_is_a_stop_with_its_reason(job):
    fill(job.spool, [80])
    job.train(faults.die_in_step(4), status=-signal.SIGKILL)
    with (job.run / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n{"step": 4, "lo')
    status = status_of(job)
    assert (status["state"], status["step"], status["checkpoint_age_seconds"]) == ("crashed", 3, None)

    job.train(faults.poison_steps(range(2, 50)), status=2)
    status = status_of(job)
    assert (status["state"], status["loss"], status["loss_step"]) == ("stopped", job.metrics[0]["loss"], 1)
    assert "10 steps in a row" in status["error"] and status["error"] in words_of(job)


def test_a_run_that_is_starting_and_a_folder_that_is_no_run(job, processes):
    assert "is not a run folder" in job.command("status", job.spool).finish(2).log
    holding = "import fcntl, os, sys; fcntl.flock(f := open(sys.argv[1], 'w'), fcntl.LOCK_EX); os.write(2, b'held')"
    job.run.mkdir()
    processes.start(
        sys.executable, "-c", f"{holding}; __import__('signal').pause()", job.run / ".trainer.lock"
    ).wait_for("held")
    status = status_of(job)
    assert (status["state"], status["step"], status["loss"], status["seconds_left"]) == ("training", 0, None, None)
    assert "none yet" in words_of(job)
    assert status["verdict"]["text"] == "No verdict yet: no step has been trained."  # Something may yet be held out.
    job.command("report", job.run).finish()
    assert "no last step" not in (job.run / "report.html").read_text()


@pytest.mark.parametrize("environment", [{}, {"WORLD_SIZE": "2", "RANK": "0"}], ids=["alone", "under torchrun"])
def test_a_trainer_that_is_still_importing_torch_has_a_run(job, processes, tmp_path, environment):
    (tmp_path / "torch.py").write_text("import os, signal; os.write(2, b'importing'); signal.pause()")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import mlm_pretrain.__main__"
    processes.start(sys.executable, "-c", code, "train", *job.flags(), env=environment).wait_for("importing")
    status = status_of(job)
    assert (status["state"], status["step"]) == ("training", 0)
    job.command("report", job.run).finish()
    assert "in use by another trainer" in job.train(status=2).log


def test_flagged_shards_are_listed_and_their_names_stay_text(job):
    name = '\x1b[2J\n"outcome": "quarantined"'
    train_with_an_odd_shard(job, name)
    status = status_of(job)
    assert [(shard["name"], shard["source"], shard["last_step"]) for shard in status["flagged"]] == [
        (name, "forum", 84)
    ]
    assert (status["shards_trained"], status["shards_quarantined"]) == (21, 0)
    assert "\\x1b[2J\\n" in (words := words_of(job)) and "far above" in words and "\x1b" not in words


@pytest.mark.parametrize("slow_steps", [{1, 3}, {2}])
def test_only_a_wait_after_the_first_step_of_a_start_blames_the_producer(job, slow_steps):
    for first in (0, 100):
        fill(job.spool, [8], first=first)
        job.train()
    steps, delay = job.metrics, 0
    for step in steps:
        delay += (wait := 20 * (step["step"] in slow_steps))
        step |= {"seconds": step["seconds"] + wait, "wait_seconds": wait, "time": step["time"] + delay}
        delay += step["step"] == 2  # A real start takes longer than a fork.
    (job.run / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
    assert status_of(job)["producer_is_bottleneck"] == ("bottleneck" in words_of(job)) == (2 in slow_steps)


def test_a_long_run_needs_nothing_heavy_and_a_slow_producer_shows_between_waits(job, processes):
    lengthen(job, 12_500, 10)
    done = processes.run(sys.executable, "-X", "importtime", "-m", "mlm_pretrain", "status", job.run, "--json")
    loaded = {line.rpartition("|")[2].strip() for line in done.log.splitlines()}
    assert "argparse" in loaded and loaded.isdisjoint(["torch", "bert4torch", "transformers", "huggingface_hub"])
    expected = {"step": 12_500, "tokens_per_second": 5000, "wait_share": 0.25, "seconds_left": 12_500}
    expected |= {"shards_trained": 1250, "producer_is_bottleneck": True}
    assert json.loads(done.out).items() >= expected.items()
    assert "over steps 12,401–12,500" in (words := words_of(job)) and "tokens/s over the last 1,000 steps" in words

    write_shard(job.spool / "caught up", [record(0)])
    assert not status_of(job)["producer_is_bottleneck"]
