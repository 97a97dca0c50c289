"""With no new records, the trainer goes over its latest text again while the held-out score improves."""

import json
import random
import signal

import pytest

from mlm_pretrain.stream.repeats import MOST_PASSES
from tests import faults
from tests.distributed.launching import train_ranks
from tests.shards import CLS, SEP, fill, record, shard_files, write_shard
from tests.stream.runs import continual, pretrain, steps_of, whole_state
from tests.support import read_lines, soak


def learnable(serials):
    """After its serial number, a record has one word many times."""
    words = (random.Random(serial).randrange(5, 25) for serial in serials)
    return [
        {"input_ids": [CLS, *record(serial)["input_ids"][1:4], *[word] * 18, SEP]}
        for serial, word in zip(serials, words, strict=True)
    ]


def deliver(job, first, count):
    write_shard(job.spool / f"train_{first:06d}", learnable(range(first, first + count)))


def scored(processes, folder, **settings):
    held_out = write_shard(folder / "held-out/set", learnable(range(9000, 9060)))
    return continual(processes, folder, **{"eval_data": held_out} | settings)


def losses(job):
    return {line["step"]: line["loss"] for line in read_lines(job.run / "eval.jsonl")}


def loss_of(job, link):
    return json.loads(job.command("eval", job.run / link, "--data", job.settings["eval_data"], "--json").finish().out)[
        "loss"
    ]


@pytest.mark.parametrize("objective", ["mlm", soak("causal")])
def test_it_repeats_while_that_helps_and_counts_each_record_once(processes, tmp_path, noted, objective):
    job = scored(processes, tmp_path, objective=objective)
    deliver(job, 0, 40)
    job.train(faults.note_records(noted))
    steps, curve = steps_of(job, noted), losses(job)
    assert sorted(serial for new, _ in steps for serial in new) == list(range(40))
    assert len(steps) > 40 and all(not new and len(old) == 8 for new, old in steps[9:])
    assert [line["samples"] for line in job.ledger] == [40] and shard_files(job.spool) == []
    assert curve[len(steps)] < 0.8 * curve[9]

    before = whole_state(job)
    job.train()
    assert whole_state(job) == before, "a run that is at rest stays so"


def test_with_nothing_held_out_there_are_no_repeats(job):
    deliver(job, 0, 40)
    job.train()
    assert [line["samples"] for line in job.metrics] == [8] + [4] * 8


def test_a_small_delivery_does_not_start_all_the_repeats_again(processes, tmp_path):
    job = scored(processes, tmp_path, lr=0.002)
    deliver(job, 0, 8)
    job.train()
    rested = len(job.metrics)
    assert rested == 1 + MOST_PASSES * 8 // 8 + 1, "the score is still improving at the bound"
    deliver(job, 100, 2)
    job.train()
    assert len(job.metrics) - rested == 1 + MOST_PASSES * 2 // 4 + 1


def test_new_records_come_before_repeats(processes, tmp_path):
    job, gate = scored(processes, tmp_path, lr=0.001, max_steps=40), tmp_path / "gate"
    deliver(job, 0, 40)
    trainer = job.start(faults.hold_step(12, gate))
    trainer.wait_for("held")
    deliver(job, 100, 40)
    trainer.wait_for(lambda: list(job.spool.glob(".claimed/*/*/train_000100.dat")))
    gate.touch()
    trainer.finish()
    new = "".join(str(line["samples"]) for line in job.metrics[9:])
    assert new.startswith("000") and new.find("4" * 10) in (3, 4), "one step may have been loaded ahead"


@pytest.mark.parametrize("lr", [0.01, 0.03])
def test_at_rest_the_model_is_as_good_as_the_best_and_no_step_is_undone(processes, tmp_path, lr):
    """These records are random, so learning them by heart soon makes the score worse."""
    held_out = fill(tmp_path, [60], labelled=False, first=9000)[0]
    job = pretrain(continual(processes, tmp_path / "job", eval_data=held_out, lr=lr, dropout=0))
    fill(job.spool, [12], labelled=False)
    job.train()
    last = read_lines(job.run / "eval.jsonl")[-1]
    assert last["blend"] > 0 and last["step"] == len(job.metrics) == job.checkpoints[-1]
    assert loss_of(job, "latest") == pytest.approx(last["loss"], abs=1e-6)
    assert last["loss"] <= 1.01 * loss_of(job, "best")
    assert sum(line["samples"] for line in job.metrics) == 12 and not (job.run / "rewinds.jsonl").exists()


@pytest.mark.slow
def test_a_kill_at_any_stage_changes_nothing(processes, tmp_path):
    held_out = fill(tmp_path, [60], labelled=False, first=9000)[0]
    options = {"eval_data": held_out, "lr": 0.03, "checkpoint_every_steps": 3}
    calm, job = (continual(processes, tmp_path / name, **options) for name in ("calm", "killed"))
    for one in (calm, job):
        fill(one.spool, [14], labelled=False)
    calm.train()
    kills = 0
    while job.start(faults.die_in_step(3 + kills), exit_when_idle=0).wait() == -signal.SIGKILL:
        kills += 1
    assert kills >= 4
    assert whole_state(job) == whole_state(calm) and losses(job) == losses(calm)


def test_a_corpus_that_has_outgrown_the_sample_is_not_repeated(processes, tmp_path):
    job = scored(processes, tmp_path)
    deliver(job, 0, 120)
    job.train(faults.small_samples(50))
    assert [line["samples"] for line in job.metrics[-2:]] == [4, 0], "the last step only settles the model"


@pytest.mark.slow
def test_two_ranks_repeat_as_one_does(processes, tmp_path):
    alone, shared = (scored(processes, tmp_path / name, dropout=0, lr=0.001) for name in "ab")
    for job in (alone, shared):
        deliver(job, 0, 8)
    alone.train()
    train_ranks(shared, 2)
    assert losses(shared) == pytest.approx(losses(alone), rel=1e-3) and len(alone.metrics) > 20
