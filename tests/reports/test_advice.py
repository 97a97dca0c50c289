"""Each piece of advice, followed word for word."""

import json
import shlex
import shutil

import pytest

from tests import faults
from tests.guards.texts import PROSE, feed, in_cyrillic, junk, move_back, reader, records
from tests.reports.following import User, obey, sentence, to_rest
from tests.reports.runs import always, status_of
from tests.shards import fill, write_shard
from tests.stream.runs import pretrain, state_json, whole_state
from tests.support import soak


@pytest.fixture
def user(request, processes, tmp_path):
    user = User(processes, tmp_path, getattr(request, "param", "own"))
    user.write("a.txt", PROSE[:15_000])
    return user


def loss_of(job, model, data):
    return json.loads(job.command("eval", model, "--data", data, "--json").finish().out)["loss"]


def exported(job, text, start):
    return obey(job, sentence(text, start)).out.strip().removesuffix(".").partition(" to ")[2]


@pytest.mark.parametrize("user", ["own", "shared"], indirect=True)
@pytest.mark.slow
def test_a_run_that_was_rewound_gets_its_lost_records_back(user):
    user.train(keep_checkpoints=99)
    job, given = user.job, user.records
    assert user.verdict["kind"] == "better" and "`" not in user.verdict["text"]
    steps = len(job.metrics)

    out = job.command("rewind", job.run, "--to", 16).finish().out
    kept, text = user.records, user.verdict["text"]
    assert "at step 16 (" in text and f"from step {steps} to 16, as it was rewound" in text
    assert f"{given - kept} records were lost" in text and "rate" not in text and "ew text" not in text
    assert sentence(text, "after all") == sentence(out, "after all")
    user.follow(text, "To train the lost records")
    assert user.records == kept + given and user.verdict["kind"] == "better" and "`" not in user.verdict["text"]


@pytest.mark.slow
def test_a_shard_that_was_undone_whole_counts_as_lost(user):
    user.train()
    job, given = user.job, user.records
    user.write("b.txt", PROSE[15_000:25_000])
    rested = len(job.metrics)
    user.train(keep_checkpoints=99)
    later, words = user.records - given, [line["tokens"] - 2 * line["samples"] for line in job.ledger]
    out = job.command("rewind", job.run, "--to", rested).finish().out
    assert f"{later} records were lost" in user.verdict["text"]
    user.follow(out, "To go on from here")
    assert len(job.metrics) == rested  # It was at rest there, and so has nothing to repeat.
    user.follow(user.verdict["text"], "To train the lost records")
    again = job.ledger[-1]  # The two files are now cut as one text, which moves some separators.
    assert again["tokens"] - 2 * again["samples"] == pytest.approx(sum(words), rel=0.005)


@pytest.mark.slow
def test_a_rewind_into_the_repeats_goes_on_with_them(user):
    user.train(keep_checkpoints=99, checkpoint_every_steps=7)
    job, ended = user.job, whole_state(user.job)
    out = job.command("rewind", job.run, "--to", 35).finish().out
    assert not job.metrics[-1]["samples"] and state_json(job)["delivery"]
    text = user.verdict["text"]
    assert "The model is of step 35, which was not scored" in text and "lost" not in text
    assert sentence(text, "repeating its text").partition("`")[2] == sentence(out, "To go on").partition("`")[2]
    user.follow(text, "It has not finished repeating")
    assert whole_state(job) == ended


@pytest.mark.slow
def test_a_rollback_within_the_repeats_leaves_no_trace(user, processes, tmp_path):
    user.train(max_steps=25)
    job, calm = user.job, User(processes, tmp_path / "calm", "own")
    calm.write("a.txt", PROSE[:15_000])
    calm.train()
    assert not job.metrics[-1]["samples"]
    log = to_rest(job, "train", "--out", job.run, "--max-steps=none", before=[faults.erode_weights(1)], status=2).log
    assert "the last good model, of step 25" in log and len(job.metrics) == 25
    to_rest(job, "train", "--out", job.run)
    assert job.weights == calm.job.weights


@pytest.mark.parametrize(("user", "has_steps"), [("own", False), ("shared", True)], indirect=["user"])
@pytest.mark.slow
def test_the_command_after_a_rollback(user, has_steps):
    if has_steps:
        user.train()
        user.write("b.txt", PROSE[15_000:25_000])
    log = user.train(lr=3, status=2).log
    assert "as the model went bad" in user.verdict["text"] and "`" not in user.verdict["text"]
    user.follow(log, "To correct that")
    assert user.verdict["kind"] == "better" and user.job.metrics[-1]["lr"] == (0.003 if has_steps else 0.0005)
    assert [line["outcome"] for line in user.job.ledger] == ["trained"] * (1 + has_steps)


@pytest.mark.slow
def test_a_rate_that_is_too_low(user):
    user.train(lr=5e-5)
    assert user.verdict["kind"] == "no-gain"
    user.follow(user.verdict["text"], "For a higher rate")
    assert user.verdict["kind"] == "better" and user.job.metrics[-1]["lr"] == 1.5e-4


@pytest.mark.slow
def test_a_run_that_skipped_most_of_its_steps_is_not_told_to_raise_its_rate(user):
    user.train(faults.poison_steps(range(1, 9)), replay=0, lr=1e-3)
    given, text = user.records, user.verdict["text"]
    assert user.verdict["kind"] == "no-gain" and "steps were skipped" in text and "rate" not in text.split("`")[0]
    user.follow(text, "To train the lost records")
    assert user.records == 2 * given and user.verdict["kind"] == "improving"


@pytest.mark.slow
def test_too_little_text(processes, tmp_path):
    job = reader(processes, tmp_path, continual=True, lr=8e-4)
    write_shard(job.spool / ".held-out/1", records(PROSE, 1, first=3000))
    feed(job, "little", count=8)
    job.train()
    verdict = status_of(job)["verdict"]
    assert verdict["kind"] == "no-gain" and verdict["text"].endswith("may be chance. Add more text.")
    write_shard(job.spool / ".held-out/2", records(PROSE, 40, first=3001))
    feed(job, "more", count=800, first=8)
    job.train()
    assert status_of(job)["verdict"]["kind"] == "better"


@pytest.mark.slow
@pytest.mark.parametrize("user", ["own", soak("shared")], indirect=True)
def test_a_run_that_did_harm_is_made_anew(user, processes, tmp_path):
    feed(teacher := reader(processes, tmp_path / "teacher"), "text", count=960, first=1000)
    teacher.train()
    user.train(faults.erode_weights(0.06), model=teacher.run / "latest", replay=0)
    given, before = user.records, user.losses
    assert user.verdict["kind"] == "worse"
    user.follow(user.verdict["text"], "For a new run")
    assert user.records == given and user.job.metrics[-1]["lr"] == 0.0005
    assert user.verdict["kind"] != "worse" and all(user.losses[name] < loss for name, loss in before.items())


def test_harm_that_the_trainer_took_back_is_no_good_news(job):
    pretrain(job).settings |= {"continual": True, "screen": False}
    write_shard(job.spool / ".held-out/1", [always(7)] * 50)
    write_shard(job.spool / "train", [always(8)] * 60)
    job.train()
    verdict = status_of(job)["verdict"]
    assert verdict["kind"] == "no-gain" and "of these weights from the first model" in verdict["text"]
    assert "For a new run at a lower rate" in verdict["text"]
    job.command("export", job.run, "--to", job.folder / "out").finish()
    assert verdict["text"].partition(" For a new run")[0] in (job.folder / "out/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("user", [soak("own"), "shared"], indirect=True)
def test_text_that_is_forgotten_is_mixed_in_anew(user):
    user.train(continual=False, max_steps=1000)
    assert user.verdict["kind"] == "improving"
    given, (first,) = user.records, user.losses
    user.follow(user.verdict["text"], "To go over the same text")
    assert user.records == 2 * given
    user.write("b.txt", in_cyrillic(PROSE[20_000:70_000]))
    user.train(continual=False, max_steps=1000)
    before = user.losses[first]
    assert user.verdict["set"] == first
    user.follow(user.verdict["text"], "To mix that text in anew")
    assert user.losses[first] < before - 0.2 and user.job.metrics[-1]["replayed"]


def test_the_better_checkpoint_of_a_run_that_has_overfitted(job, tmp_path):
    held = write_shard(tmp_path / "held", [always(7)] * 50)
    for word, steps in ((7, 30), (8, 20)):
        write_shard(job.spool / "train", [always(word)] * 4 * steps)
        job.train(eval_data=held, schedule="constant")
    verdict = status_of(job)["verdict"]
    assert verdict["kind"] == "overfitting"
    assert loss_of(job, exported(job, verdict["text"], "To keep step"), held) < loss_of(job, job.run, held)


@pytest.mark.parametrize("is_continual", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_general_text_that_has_got_worse(job, tmp_path, is_continual):
    pretrain(job).settings |= {"continual": is_continual, "screen": False}
    write_shard(job.spool / ".held-out/1", [always(7)] * 50)
    write_shard(job.spool / "train", [always(7)] * 60)
    general = write_shard(tmp_path / "general", [always(8)] * 50)
    job.train(eval_data=general)
    verdict, before = status_of(job)["verdict"], loss_of(job, job.run, general)
    assert (verdict["kind"], verdict["set"]) == ("worse", "general")
    if is_continual:
        model = exported(job, verdict["text"], "To win some of it back")
    else:
        assert "resume with `--anchor PATH`" in verdict["text"]
        write_shard(job.spool / "more", [always(7)] * 120)
        job.train(anchor=write_shard(tmp_path / "like-it", [always(8)] * 40))
        model = job.run
    assert loss_of(job, model, general) < before


@pytest.mark.parametrize("end", ["max_steps", "max_tokens", "finish"])
def test_shards_that_an_end_has_left_waiting(job, end):
    fill(job.spool, [16])
    job.train(**{"max_steps": {"max_steps": 4}, "max_tokens": {"max_tokens": 1}}.get(end, {}))
    if end == "finish":
        job.command("finish", job.run, "--steps=1").finish()
    fill(job.spool, [8], first=100)
    to_rest(job, "train", "--out", job.run)
    assert status_of(job)["state"] == "finished"
    obey(job, sentence(status_of(job)["verdict"]["text"], "Shards are waiting"))
    assert sum(line["samples"] for line in job.metrics) == 24


def test_a_warm_up_that_is_too_long_and_a_run_with_nothing_held_out(job, tmp_path):
    fill(job.spool, [12])
    job.train(warmup_steps=500, schedule="constant")
    status = status_of(job)
    assert "`--eval-data FILE`" in status["verdict"]["text"]
    write_shard(job.spool / "more", [always(7)] * 100)
    flags = shlex.split(status["warm_up"].split("`")[1])
    held = write_shard(tmp_path / "held", [always(7)] * 50)
    job.command("train", "--out", job.run, *flags, "--eval-data", held, "--exit-when-idle=0").finish()
    status = status_of(job)
    assert (status["warm_up"], status["lr"], status["verdict"]["kind"]) == (None, 0.01, "improving")


@pytest.mark.slow
def test_a_run_whose_text_is_in_quarantine(processes, tmp_path):
    job = User(processes, tmp_path, "shared").job
    write_shard(job.spool / "junk", records(junk("base64"), 160))
    job.train()
    assert f"1 shard was quarantined. The reasons are in {job.spool}/quarantine" in status_of(job)["verdict"]["text"]
    assert "move its files back into the spool" in (job.spool / "quarantine/junk.reason.txt").read_text()
    move_back(job)
    obey(job, sentence(status_of(job)["verdict"]["text"], "Shards are waiting"))
    assert sum(line["samples"] for line in job.metrics) == 160


def test_the_verdict_is_on_the_saved_model_and_counts_its_skipped_steps(job, tmp_path):
    write_shard(job.spool / "train", [always(7)] * 80)
    job.settings |= {"eval_data": write_shard(tmp_path / "held", [always(7)] * 50), "eval_every_steps": 5}
    job.train(faults.poison_steps({3}), max_steps=10)
    saved = status_of(job)["verdict"]["text"]
    assert "at step 10 (" in saved and "1 step was skipped. 4 records were lost." in saved
    shutil.copytree(job.run / "checkpoints", tmp_path / "saved")
    job.train(faults.poison_steps({3}))
    shutil.rmtree(job.run / "checkpoints")  # As after a crash: the journals have gone on beyond the checkpoint.
    shutil.copytree(tmp_path / "saved", job.run / "checkpoints")
    assert status_of(job)["verdict"]["text"].startswith(saved.partition(" Shards")[0])
