"""Held-out scores, the best checkpoint, and what the ledger says of each shard's loss."""

import errno
import json
import math
import re
import shutil
import signal

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import faults
from tests.shards import CLS, MASK, SEP, fill, record, shard_files, write_shard
from tests.support import read_lines
from tests.trainers import Job


def evaluations(job):
    return read_lines(job.run / "eval.jsonl")


def always(word):
    """A record whose masks all hide one word."""
    return {"input_ids": [CLS, *[MASK] * 20, SEP], "masked_lm_labels": [0, *[word] * 20, 0]}


def peer_scores(folder, serials):
    ids, labels = (torch.tensor([record(n)[key] for n in serials]) for key in ("input_ids", "masked_lm_labels"))
    peer = transformers.AutoModelForMaskedLM.from_pretrained(folder).eval()
    output = peer(input_ids=ids, attention_mask=ids != 0, labels=labels.masked_fill(labels == 0, -100))
    correct = (output.logits.argmax(-1) == labels)[labels != 0]
    loss = output.loss.item()
    return {
        "loss": loss,
        "perplexity": math.exp(loss),
        "accuracy": correct.float().mean().item(),
        "labels": len(correct),
    }


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "news.txt").write_text("\n\n".join(f"w{n} w{n + 1} w{n + 3} w9 w8 w7" for n in range(10, 110)))
    return path


def test_evaluating_changes_nothing_and_is_the_same_for_any_cut_mask_rate_or_seed(processes, tmp_path, text):
    plain, job, other = (Job(processes, tmp_path / name, eval_every_steps=2) for name in ("plain", "job", "other"))
    for one in (plain, job):
        fill(one.spool, [9, 11], labelled=False)
    fill(tmp_path / "old", [9, 9], first=500)
    before = shard_files(tmp_path / "old")
    plain.train()
    job.command(
        "train", *job.flags(exit_when_idle=0), "--eval-data", text, "--eval-data", f"books={tmp_path}/old"
    ).finish()

    assert job.history() == plain.history() and shard_files(tmp_path / "old") == before
    assert [(line["step"], line["name"]) for line in evaluations(job)] == [
        (step, name) for step in (0, 2, 4, 5) for name in ("news", "books")
    ]
    news = evaluations(job)[-2]
    assert 0.12 < news["labels"] / 600 < 0.18
    other.train(model=job.run, eval_data=text, batch_size=5, mask_rate=0.5, seed=3)
    assert evaluations(other) == [news | {"step": 0}]
    alone = json.loads(job.command("eval", job.run, "--data", text, "--json").finish().out)
    assert alone == {key: news[key] for key in ("loss", "perplexity", "accuracy", "labels")}


def test_eval_equals_transformers_on_labelled_shards(job, tmp_path):
    for number in range(3):  # The same records three times, so that some are predicted.
        write_shard(job.spool / str(number), [record(serial) for serial in range(21)] * 3)
    job.train(lr=0.03)
    (stem,) = fill(tmp_path / "held", [21])
    scores = json.loads(job.command("eval", job.run / "latest", "--data", f"{stem}.dat", "--json").finish().out)
    assert scores == pytest.approx(peer_scores(job.run / "latest", range(21)), rel=1e-5) and scores["accuracy"] > 0


def test_the_best_checkpoint_outlives_pruning_and_crashes(job, tmp_path):
    write_shard(tmp_path / "held", [always(7)])
    job.settings |= {"eval_data": tmp_path / "held", "eval_every_steps": 2, "keep_checkpoints": 1}
    write_shard(job.spool / "like it", [always(7)] * 16)
    job.train()
    write_shard(job.spool / "unlike it", [always(8)] * 200)
    job.train(faults.die_in_step(25), checkpoint_every_steps=10, status=-signal.SIGKILL)
    job.train()

    lines = evaluations(job)
    assert [line["step"] for line in lines] == list(range(0, 55, 2))
    best = min(lines, key=lambda line: line["loss"])
    assert 4 <= best["step"] < 20 and job.checkpoints == [best["step"], 54]
    scores = json.loads(job.command("eval", job.run / "best", "--data", tmp_path / "held", "--json").finish().out)
    assert scores["loss"] == best["loss"]


def test_of_bests_that_come_fast_only_the_last_is_written_and_the_run_is_the_same(processes, tmp_path):
    held, written, models = write_shard(tmp_path / "held", [always(7)]), {}, {}
    for seconds in (0, 3600):
        job = Job(processes, tmp_path / str(seconds), eval_data=held, eval_every_steps=2, checkpoint_every_steps=1000)
        write_shard(job.spool / "a", [always(7)] * 48)
        write_shard(job.spool / "b", [always(8)] * 120)
        log = job.train(faults.slow_checkpoints(seconds and 3), checkpoint_min_seconds=seconds).log
        written[seconds] = [int(step) for step in re.findall(r"checkpoint of step (\d+) written", log)]
        models[seconds] = (job.run / "best/model.safetensors").read_bytes(), job.weights
    best = min(evaluations(job), key=lambda line: line["loss"])["step"]
    assert written[3600] == [0, best, 42] and len(written[0]) > 6
    assert models[3600] == models[0]


def test_a_best_that_waits_is_written_while_the_run_goes_on(job, tmp_path):
    job.settings |= {"eval_data": write_shard(tmp_path / "held", [always(7)]), "checkpoint_every_steps": 10**6}
    write_shard(job.spool / "a", [always(7)] * 16)
    write_shard(job.spool / "b", [always(8)] * 4000)
    trainer = job.start(faults.slow_steps(0.1), eval_every_steps=2, checkpoint_min_seconds=3600)
    trainer.wait_for("step 40 on held")
    best = min(evaluations(job), key=lambda line: line["loss"])["step"]
    assert 0 < best < 40
    trainer.wait_for(f"checkpoint of step {best} written")
    assert len(job.metrics) < 1000, "it did not wait for the end"


def test_a_best_that_waits_is_written_after_an_error_or_said_to_be_lost(job, tmp_path):
    job.settings |= {"eval_data": write_shard(tmp_path / "held", [always(7)]), "eval_every_steps": 2}
    job.settings |= {"checkpoint_every_steps": 1000, "checkpoint_min_seconds": 3600}
    write_shard(job.spool / "a", [always(7)] * 80)
    troubles = faults.slow_checkpoints(1), faults.poison_steps(range(5, 20))
    log = job.train(*troubles, faults.failing_checkpoints([0, errno.EIO]), status=2).log
    assert "the last checkpoint was not written" in log and job.checkpoints == [0]
    job.train(*troubles, status=2)
    assert (job.run / "best").resolve().name == "step-4"


def test_the_best_model_is_kept_when_the_held_out_data_changes(job, tmp_path):
    job.settings |= {"eval_data": write_shard(tmp_path / "held", [always(7)]), "keep_checkpoints": 1}
    for word, records in ((7, 16), (8, 200)):
        write_shard(job.spool / "train", [always(word)] * records)
        job.train()
    best = (job.run / "best/model.safetensors").read_bytes()
    write_shard(tmp_path / "held", [always(8)])
    assert "held-out data has changed" in job.train().log
    assert job.checkpoints == [54] and (job.run / "best").resolve().name == "step-54"
    assert (job.run / "milestones/step-4/model.safetensors").read_bytes() == best


def test_a_stop_in_the_last_step_does_not_cost_the_last_evaluation(job, tmp_path):
    fill(job.spool, [8])
    trainer = job.start(faults.hold_step(2, tmp_path / "gate"), max_steps=2, eval_data=fill(tmp_path, [3])[0])
    trainer.wait_for("held\n")
    trainer.signal_group(signal.SIGTERM)
    trainer.wait_for("stopping cleanly")
    (tmp_path / "gate").touch()
    trainer.finish()
    assert [line["step"] for line in evaluations(job)] == [0, 2]


def test_a_whole_run_in_the_cpus_own_precision_follows_fp32(processes, tmp_path, objective):
    assert_a_whole_run_follows_fp32_on_the_cpu(processes, tmp_path, objective, "cpu")


def assert_a_whole_run_follows_fp32_on_the_cpu(processes, tmp_path, objective, device):
    """Training, a resume and evaluation, in the device's own precision and with activation checkpointing."""
    options = {"objective": objective, "dropout": 0, "schedule": "constant"}
    options["eval_data"] = fill(tmp_path, [9], labelled=False, first=100)[0]
    plain, job = (Job(processes, tmp_path / name, **options) for name in ("plain", "job"))
    for one in (plain, job):
        fill(one.spool, [24], labelled=False)
    plain.train()
    for max_steps in (3, 6):
        log = job.train(device=device, precision="auto", activation_checkpointing=True, max_steps=max_steps).log
        assert f"on {device}" in log and "warning" not in log
    assert [s["loss"] for s in job.metrics] == pytest.approx([s["loss"] for s in plain.metrics], abs=0.05)
    assert evaluations(job)[0]["loss"] == pytest.approx(evaluations(plain)[0]["loss"], abs=1e-4)


def test_sets_that_cannot_be_used_are_refused_before_training(job, tmp_path):
    fill(job.spool, [4])
    write_shard(tmp_path / "foreign", [{"input_ids": [2, 999]}])
    write_shard(tmp_path / "blank", [{"input_ids": [2, 9], "masked_lm_labels": [0, 0]}])
    reasons = {
        job.spool: "would be trained",
        "foreign": "has id 999",
        "blank": "nothing to predict",
        "no.txt": "no.txt",
    }
    for path, reason in reasons.items():
        assert reason in job.train(eval_data=tmp_path / path, status=2).log
    assert job.metrics == [] and len(list(job.spool.glob("train*"))) == 4


def test_the_ledger_gives_each_shard_its_own_loss_though_they_share_steps(job, tmp_path):
    job.train()
    start = shutil.copytree(job.run / "latest", tmp_path / "start")
    shutil.rmtree(job.run)
    for first, size in ((0, 3), (3, 6), (9, 2)):
        write_shard(job.spool / f"{first}-{first + size}", [record(first + n) for n in range(size)], source="books")
    job.train(model=start, lr=0, dropout=0)

    done = 0
    for line in job.ledger:
        expected = peer_scores(start, range(*map(int, line["name"].split("-"))))
        assert (line["loss"], line["labels"]) == pytest.approx((expected["loss"], expected["labels"]), abs=1e-5)
        assert (line["first_step"], line["last_step"]) == (done // 4 + 1, math.ceil((done + line["samples"]) / 4))
        assert line["source"] == "books"
        done += line["samples"]
    assert done == 11


def test_a_shard_whose_loss_stands_out_is_flagged(job):
    for number in range(20):
        write_shard(job.spool / f"usual {number}", [always(7)] * 16)
    job.train()
    write_shard(job.spool / "odd", [always(50)] * 16)
    assert "flagged odd: its loss" in job.train().log
    write_shard(job.spool / "usual again", [always(7)] * 16)
    job.train()
    assert [line["name"] for line in job.ledger if line["flagged"]] == ["odd"]


def test_tensorboard_shows_each_step_once_after_a_crash(job, tmp_path):
    fill(job.spool, [24])
    job.settings |= {"tensorboard": True, "eval_data": fill(tmp_path / "held", [5])[0], "checkpoint_every_steps": 2}
    job.train(faults.die_in_step(6), status=-signal.SIGKILL)
    job.train()
    events = EventAccumulator(str(job.run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx([s["loss"] for s in job.metrics])
    assert events.Scalars("eval/train_000000/loss")[-1].value == pytest.approx(evaluations(job)[-1]["loss"])


def test_a_set_that_grows_says_so_and_its_best_is_kept_though_that_was_the_newest(job, tmp_path):
    job.settings |= {"eval_data": write_shard(tmp_path / "held", [always(7)]), "keep_checkpoints": 1}
    write_shard(job.spool / "train", [always(7)] * 16)
    job.train()
    best = (job.run / "best/model.safetensors").read_bytes()
    assert best == job.weights
    write_shard(tmp_path / "held", [always(7), always(8)])
    write_shard(job.spool / "train", [always(7), always(8)] * 20)
    log = job.train().log
    assert "held is not what was scored until step 4" in log and f"kept in {job.run}/milestones/step-4" in log
    assert job.checkpoints == [14] and (job.run / "milestones/step-4/model.safetensors").read_bytes() == best
