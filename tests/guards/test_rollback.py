"""A ruined model is noticed, never saved, and blamed on the right thing."""

import json
import shutil
import signal

import pytest

from tests import faults
from tests.distributed.launching import train_ranks
from tests.guards.texts import PROSE, feed, held_out_loss, in_cyrillic, junk, move_back, outcomes, reader
from tests.reports.following import obey, sentence
from tests.shards import shard_files
from tests.stream.runs import whole_state
from tests.support import combinations, read_lines


def taught(job):
    """It has had 40 steps of prose."""
    feed(job, "first", count=640)
    job.train()
    return job


@pytest.mark.slow
def test_junk_that_is_not_screened_is_found_out_and_undone(job):
    before = held_out_loss(taught(job))
    for number, kind in enumerate(["base64", "repeated", "script"]):
        feed(job, kind, junk(kind), count=480)
        assert "the model went bad" in job.train().log
        assert "does not read as language" in (job.spool / f"quarantine/{kind}.reason.txt").read_text()
        feed(job, f"good-{number}", first=640 + 160 * number)
        job.train()
    assert held_out_loss(job) < before
    assert [line["name"] for line in job.ledger if line["outcome"] == "trained"] == [
        "first",
        "good-0",
        "good-1",
        "good-2",
    ]
    assert sum(line["samples"] for line in job.metrics) == 640 + 480


@combinations([("mlm", None), ("causal", True)], objective=["mlm", "causal"], continual=[None, True])
@pytest.mark.slow
def test_a_bad_rate_is_named_and_costs_no_record_and_no_checkpoint(processes, tmp_path, objective, continual):
    job = reader(processes, tmp_path / "job", objective, continual=continual, checkpoint_every_steps=2)
    for number in range(7):
        feed(job, f"good-{number}", first=160 * number)
    job.train(max_steps=15)
    weights, checkpoints = job.weights, job.checkpoints

    log = job.train(lr=3, status=2).log
    assert "again on other data" in log and "The likely cause is --lr 3, up from 0.01" in log
    assert (job.weights, job.checkpoints, len(job.metrics)) == (weights, checkpoints, 15)
    assert shard_files(job.spool / "quarantine") == [] and "quarantined" not in outcomes(job).values()
    status = json.loads(job.command("status", job.run, "--json", "--check").finish(1).out)
    assert (status["state"], status["flagged"], status["shards_quarantined"]) == ("diverged", [], 0)

    job.train()
    assert sum(line["samples"] for line in job.metrics) == 7 * 160 and shard_files(job.spool) == []
    job.command("status", job.run, "--check").finish()


def test_with_no_other_data_to_try_a_raised_setting_is_blamed_at_once(job):
    feed(taught(job), "only", first=640)
    assert "The likely cause is --weight-decay 300, up from 0.01" in job.train(weight_decay=300, status=2).log
    assert "only" not in outcomes(job) and len(shard_files(job.spool)) == 4


def test_a_run_that_is_bad_from_its_first_steps_saves_nothing(job):
    for number in range(3):
        feed(job, f"good-{number}", first=160 * number)
    log = job.train(lr=3, status=2).log
    assert "--lr 3, which is too high" in log and "No good step was saved" in log
    assert job.checkpoints == [] and len(shard_files(job.spool)) == 12


def poisoned(processes, folder, **settings):
    """Three good shards, and one that reads as prose but wrecks the weights."""
    job = reader(processes, folder, **{"checkpoint_min_seconds": 3600, "checkpoint_every_steps": 2} | settings)
    feed(job, "first", count=64)
    job.train()
    for number, name in enumerate(["good-1", "poison", "good-2"], 1):
        feed(job, name, count=32, first=64 * number)
    return job


def test_a_shard_that_did_it_is_quarantined_and_the_run_goes_on(processes, tmp_path):
    job = poisoned(processes, tmp_path / "job")
    log = job.train(faults.ruinous_shard("poison")).log
    assert outcomes(job) == {"first": "trained", "good-1": "trained", "good-2": "trained", "poison": "quarantined"}
    assert [line["step"] for line in job.metrics] == list(range(1, 9)) and held_out_loss(job) < 6.5
    (rewind,) = read_lines(job.run / "rewinds.jsonl")
    assert rewind["cause"] == "ruin" and f"went bad by step {rewind['from_step']}:" in rewind["reason"]
    assert f"Going back to step {rewind['to_step']}." in log
    move_back(job)
    job.train(faults.ruinous_shard("poison"))
    assert [line["outcome"] for line in job.ledger if line["name"] == "poison"] == ["quarantined"] * 2
    move_back(job)
    job.train()
    assert outcomes(job)["poison"] == "trained"


@pytest.mark.slow
def test_of_shards_that_are_mixed_only_the_guilty_one_stays_in_quarantine(processes, tmp_path):
    job = reader(processes, tmp_path / "job", continual=True, seed=1)
    feed(job, "first", count=64)
    job.train()
    for number, name in enumerate(["a", "b", "c", "poison"], 1):
        feed(job, name, count=32, first=64 * number)
    assert "is innocent" in job.train(faults.ruinous_shard("poison")).log
    assert [name for name, outcome in outcomes(job).items() if outcome != "trained"] == ["poison"]
    assert sum(line["samples"] for line in job.metrics) == 64 + 3 * 32


@pytest.mark.slow
def test_a_slow_divergence_is_not_taken_for_new_text_and_a_healthy_checkpoint_is_kept(processes, tmp_path):
    job = reader(processes, tmp_path / "job", "causal", keep_checkpoints=1)
    feed(job, "first", count=16 * 128)
    job.train()
    for number in range(8):
        feed(job, f"part-{number}", first=160 * number)
    log = job.train(faults.erode_weights(0.12), checkpoint_every_steps=1, status=2).log
    assert "has slipped too" in log and "forgetting" not in log
    slipped = held_out_loss(job)
    obey(job, sentence(log, "To correct that"))
    assert read_lines(job.run / "rewinds.jsonl")[-1]["cause"] == "rewind" and held_out_loss(job) < slipped - 0.3


@pytest.mark.slow
def test_a_run_that_began_on_junk_is_guarded_once_it_has_language(job):
    feed(job, "early", junk("base64"), count=32)
    job.train()
    feed(taught(job), "late", junk("repeated"), count=480)
    job.train()
    assert outcomes(job)["late"] == "quarantined"


@pytest.mark.slow
def test_junk_is_not_blamed_for_earlier_forgetting_nor_at_all_under_no_screen(job):
    feed(taught(job), "other", in_cyrillic(PROSE), count=160)
    job.train()
    feed(job, "harmless", junk("numbers"), count=32)
    job.train(lr=1e-9)
    feed(job, "wanted", junk("numbers"), count=480)
    job.train(screen=False)
    assert set(outcomes(job).values()) == {"trained"}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_going_back_leaves_no_trace_in_the_weights(processes, tmp_path, ranks):
    calm, job = (reader(processes, tmp_path / name, continual=True) for name in ("calm", "job"))
    for one in (calm, job):
        feed(one, "first", count=208)
        feed(one, "second", count=48, first=208)
        train_ranks(one, ranks, max_steps=20)
    train_ranks(calm, ranks)
    feed(job, "junk", junk("repeated"))
    train_ranks(job, ranks, faults.ruinous_shard("junk"), screen=False)
    assert outcomes(job)["junk"] == "quarantined" and job.weights == calm.weights


@combinations(
    [("default", None), ("default", True), ("fast", True)], recipe=["default", "stock", "fast"], continual=[None, True]
)
@pytest.mark.slow
def test_a_healthy_run_that_moves_to_another_language_never_goes_back(processes, tmp_path, recipe, continual):
    job = reader(processes, tmp_path / "job", recipe=recipe, continual=continual, checkpoint_every_steps=4)
    if recipe == "default" and not continual:
        job.settings["mask_rate"] = 0.95  # With little context to tell the language by, it surely forgets.
    log = ""
    for number, text in enumerate([PROSE, in_cyrillic(PROSE)]):
        feed(job, f"text-{number}", text, count=480)
        log += job.train().log
    assert "went bad" not in log and set(outcomes(job).values()) == {"trained"}
    if recipe == "default" and not continual:
        assert "forgetting the old" in log


def test_a_spike_is_skipped_and_counted_but_a_lasting_rise_is_not(processes, tmp_path):
    job = reader(processes, tmp_path / "job", continual=True, replay=0)
    feed(job, "text", count=16 * 60)
    log = job.train(faults.scale_gradients({30, *range(40, 61)}, 10**5)).log
    assert [line["step"] for line in job.metrics if "skipped" in line] == [30, 40, 41]
    assert "step 30, whose gradient is a spike" in log and job.ledger[0]["lost"] == 48
    assert json.loads(job.command("status", job.run, "--json").finish().out)["steps_skipped"] == 3


@pytest.mark.parametrize("rising", [31, 32])
def test_a_new_kind_of_text_is_no_spike_and_loses_no_record(processes, tmp_path, rising):
    job = reader(processes, tmp_path / "job", continual=True, replay=0)
    feed(job, "old", count=16 * 30)
    job.train()
    feed(job, "new", count=16 * 4, first=1000)
    job.train(faults.scale_gradients(range(rising - 30, 5), 10**5))
    assert len(job.metrics) == 34 and not any(line.get("lost") for line in job.ledger)


@pytest.mark.slow
def test_a_resume_skips_the_same_spike_and_a_plain_run_none(processes, tmp_path):
    calm, job, plain = (reader(processes, tmp_path / name, continual=True) for name in ("calm", "job", "plain"))
    for one in (calm, job, plain):
        feed(one, "text", count=16 * 30)
    calm.train(faults.scale_gradients({26}, 10**5), max_steps=30)
    job.train(max_steps=24)
    job.train(faults.scale_gradients({2}, 10**5), max_steps=30)
    assert "skipped" in job.metrics[25] and whole_state(job) == whole_state(calm)
    assert "skipped" not in plain.train(faults.scale_gradients({26}, 10**5), continual=False).log


def _copy(job, processes, folder):
    """The same run, at the same point, in another folder."""
    shutil.copytree(job.folder, folder, symlinks=True)
    twin = reader(processes, folder)
    twin.settings = job.settings | {"spool": twin.spool, "out": twin.run}
    return twin


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["shard", "setting"])
def test_every_file_operation_of_going_back_is_a_safe_place_to_die(processes, tmp_path, cause, choose):
    start = poisoned(processes, tmp_path / "start")
    fault, changes = ([faults.ruinous_shard("poison")], {}) if cause == "shard" else ([], {"lr": 10})
    calm = _copy(start, processes, tmp_path / "calm")
    calm.train(*fault, faults.trace_files(calm.folder, tmp_path / "trace"), status=2 * bool(changes), **changes)
    trace = [line for line in read_lines(tmp_path / "trace") if line["thread"] == "MainThread"]
    first = next(line["number"] for line in trace if "setback" in line["paths"][0])
    assert any("quarantine" in line["paths"][-1] for line in trace[first:])

    for line in choose(trace[first - 1 :], 10):
        job = _copy(start, processes, tmp_path / str(line["number"]))
        dying = faults.die_at_operation(job.folder, "MainThread", line["number"])
        job.start(*fault, dying, exit_when_idle=0, **changes).finish(-signal.SIGKILL)
        job.train(*fault, status=2 * bool(changes), **changes)
        assert job.weights == calm.weights, line
        if changes:
            job.train()
        assert sum(step["samples"] for step in job.metrics) == 128 + 32 * bool(changes), line
        assert len(shard_files(job.spool)) == 4 * (not changes), line
