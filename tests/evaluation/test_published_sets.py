"""Held-out sets that come through the spool: when they are scored, which model is best, and the verdict."""

import json
import shutil
import signal

import pytest

from tests import faults
from tests.evaluation.test_evaluation import always, evaluations
from tests.guards.texts import PROSE, junk, move_back, outcomes, reader, records
from tests.reports.runs import status_of, words_of
from tests.shards import file, shard_files, write_shard
from tests.stream.runs import pretrain
from tests.support import read_lines
from tests.trainers import Job


def publish(job, number, word, records=100):
    return write_shard(job.spool / f".held-out/2030-01-{number:02d}-1200", [always(word)] * records)


def feed(job, word, steps):
    write_shard(job.spool / f"train {word}", [always(word)] * 4 * steps)


def scored(job):
    return [(line["step"], int(line["name"].split("-")[1])) for line in evaluations(job)]


def loss_of(job, model, data):
    return json.loads(job.command("eval", model, "--data", data, "--json").finish().out)["loss"]


def test_a_set_is_copied_and_scored_on_arrival_as_the_run_goes_and_at_rest(job, processes):
    trainer = job.start(schedule="constant", eval_every_steps=40, poll_seconds=0.05)
    trainer.wait_for("waiting for shards")
    first = publish(job, 1, 7)
    feed(job, 7, 50)
    trainer.wait_for("at rest at step 50")
    assert scored(job) == [(step, 1) for step in (0, 16, 24, 32, 40, 50)]
    assert "Held-out loss went from" in trainer.log.splitlines()[-1] and status_of(job)["best_step"] == 50

    publish(job, 2, 8)
    trainer.wait_for(lambda: trainer.log.count("at rest at step 50") == 2)
    feed(job, 8, 20)
    trainer.wait_for("at rest at step 70")
    assert scored(job)[6:] == [(50, 2), (66, 1), (66, 2), (70, 1), (70, 2)]
    assert sum(line["samples"] for line in job.metrics) == 280 and len(shard_files(job.spool)) == 8
    assert ".held-out" not in trainer.log
    trainer.signal_group(signal.SIGTERM)
    trainer.finish()

    other = Job(processes, job.folder / "other", spool=job.spool)
    other.train()
    assert scored(other) == [(0, 1), (0, 2)]
    assert evaluations(job)[-2]["loss"] == loss_of(job, job.run, first)
    shutil.rmtree(job.spool / ".held-out")
    feed(job, 7, 1)
    job.train(schedule="constant")
    assert scored(job)[-2:] == [(71, 1), (71, 2)]


@pytest.mark.parametrize(("count", "masks"), [(5, 7), (100, 4), (400, 1)])
def test_a_small_set_of_the_producers_is_scored_under_several_masks(job, count, masks):
    write_shard(job.spool / ".held-out/1", [{"input_ids": [2, *[7] * 20, 3]}] * count, files=["a.txt"])
    for _ in range(2):
        feed(job, 7, 1)
        job.train()
    lines = evaluations(job)
    assert lines[0]["labels"] == 3 * count * masks and len({(line["labels"], line["digest"]) for line in lines}) == 1


def test_best_goes_by_all_sets_and_the_former_best_competes_on_a_new_one(job):
    pretrain(job).settings |= {"continual": True, "replay": 0, "screen": False, "keep_checkpoints": 1, "lr": 0.005}
    publish(job, 1, 7)
    feed(job, 7, 30)
    job.train()
    feed(job, 9, 60)  # Text that no set is like, so the model gets worse.
    job.train()
    best = status_of(job)["best_step"]
    second = publish(job, 2, 7, records=101)
    job.train()
    assert 0 < best == status_of(job)["best_step"] < 90
    assert evaluations(job)[-1]["earlier"] == pytest.approx(
        {"0": loss_of(job, job.settings["model"], second), str(best): loss_of(job, job.run / "best", second)}
    )

    for number in (3, 4, 5):
        publish(job, number, 9, records=100 + number)
    job.train()
    assert status_of(job)["best_step"] == 90 and not (job.run / "milestones").exists()


def test_forgetting_is_named_in_status_and_in_the_last_line(job):
    job.settings |= {"schedule": "constant", "lr": 0.003}
    publish(job, 1, 7)
    feed(job, 7, 20)
    assert "Still improving" in job.train().log.splitlines()[-1]
    publish(job, 2, 8)
    feed(job, 8, 60)
    assert "Forgetting set-1-2030-01-01" in job.train().log.splitlines()[-1]
    assert "Forgetting set-1" in words_of(job) and "--replay 0.5" in words_of(job)
    verdict = status_of(job)["verdict"]
    assert (verdict["kind"], verdict["set"]) == ("forgetting", "set-1-2030-01-01")


def test_a_run_scores_eight_sets_at_most_and_the_same_ones_after_a_restart(job):
    for number in range(1, 13):
        publish(job, number, 7, records=number)
    publish(job, 13, 7, records=12)  # as after --again
    for _ in range(2):
        feed(job, 7, 1)
        job.train()
    numbers = [[number for at, number in scored(job) if at == step] for step in (0, 1, 2)]
    assert numbers[0] == numbers[1] == numbers[2] and len(numbers[0]) == len(status_of(job)["held_out"]) == 8
    assert {1, 10, 11, 12} < set(numbers[0]) and len(shard_files(job.run / "held-out")) == 4 * 8


def test_a_set_that_cannot_be_scored_is_left_out_and_training_goes_on(job):
    write_shard(job.spool / ".held-out/foreign", [{"input_ids": [2, 999]}])
    file(publish(job, 1, 7), ".dat").write_bytes(b"cut")
    publish(job, 2, 8)
    feed(job, 8, 3)
    log = job.train().log
    assert log.count("is left out") == 2 and "has id 999" in log and scored(job) == [(0, 1), (3, 1)]


def test_a_set_that_is_still_being_copied_is_taken_once_it_is_whole(job):
    data = file(publish(job, 1, 7), ".dat")
    whole = data.read_bytes()
    data.write_bytes(whole[:100])
    trainer = job.start()
    trainer.wait_for("is left out")
    data.write_bytes(whole)
    trainer.wait_for("step 0 on set-1")


def test_a_new_run_is_not_judged_on_text_that_an_earlier_one_used_up(job):
    for day, producer, word in ((1, "gone", 7), (2, "my-own", 8)):
        write_shard(job.spool / f".held-out/2030-01-0{day}-120000-000000-abcdef-{producer}", [always(word)] * 9)
    for steps in (20, 1):
        write_shard(job.spool / "train_my-own_000000_abcdef", [always(8)] * 4 * steps)
        job.train()
    assert [step for step, number in scored(job) if number == 1] == [0]
    assert list(status_of(job)["held_out"]) == ["set-2-2030-01-02"] and status_of(job)["best_step"] == 21


def test_sets_are_named_by_their_origin_for_good_and_apart_from_any_other(job, tmp_path):
    origins = [
        ({"files": ["/data/texts/news.txt"]}, "texts/news.txt"),
        ({"files": ["/other/texts/news.txt"], "source": "all"}, "texts/news.txt-2"),
        ({"files": ["s3://b/医学/a b\n<i>.txt", "c"], "more_files": 3}, "医学/a_b_i_.txt-and-4-more"),
        ({"source": "news"}, "from/news"),
        ({"files": ["x" * 200]}, "from/" + "x" * 30),
        ({}, "set-6-2030-01-06"),
    ]
    for day, (origin, _) in enumerate(origins, 1):
        write_shard(job.spool / f".held-out/2030-01-0{day}", [always(7)] * day, **origin)
    job.settings["eval_data"] = f"news={write_shard(tmp_path / 'given', [always(8)])}"
    job.train()
    assert [line["name"] for line in evaluations(job)] == ["news", *(name for _, name in origins)]
    write_shard(job.spool / ".held-out/2029", [always(9)], **origins[0][0])
    feed(job, 7, 1)
    job.train()
    assert [*status_of(job)["held_out"]][1:] == [*(name for _, name in origins), "texts/news.txt-3"]


def test_a_set_that_was_copied_without_a_name_keeps_the_one_that_its_scores_have(job):
    publish(job, 1, 7)
    feed(job, 7, 2)
    job.train()
    (manifest,) = job.run.glob("held-out/*/*.json")
    manifest.write_text(json.dumps({"samples_num": 100, "source": "/data/texts"}))
    feed(job, 7, 2)
    job.train()
    assert scored(job) == [(0, 1), (2, 1), (4, 1)] and status_of(job)["best_step"] == 4


@pytest.fixture
def reading(processes, tmp_path):
    """A screened run that has scored a set of prose, and trained that set's shard."""
    job = reader(processes, tmp_path / "reading", continual=True, replay=0)
    write_shard(job.spool / ".held-out/1", records(PROSE, 40, first=3000), source="prose", shards=["prose"])
    write_shard(job.spool / "prose", records(PROSE, 160))
    return job


def publish_junk(job, **manifest):
    """Too little for the screen to judge."""
    write_shard(job.spool / ".held-out/2", records(junk("base64"), 10, first=500), source="junk", **manifest)


def names(job):
    return {line["name"] for line in evaluations(job)}


@pytest.mark.parametrize("place", ["", ".producers/one/staged", ".claimed/another/000001"])
def test_a_set_that_came_with_junk_is_never_scored_until_its_shard_is_moved_back(reading, place):
    publish_junk(job := reading, shards=["prose", "junk"])
    write_shard(job.spool / place / "junk", records(junk("base64"), 160))
    assert "does not count, since junk is junk" in job.train().log
    assert names(job) == {"from/prose"} and evaluations(job)[0]["step"] == 0
    if not place:
        assert outcomes(job)["junk"] == "quarantined"
        trainer = job.start()
        trainer.wait_for("at rest")
        assert names(job) == {"from/prose"}
        move_back(job)
        trainer.wait_for("at rest at step 20")
        assert names(job) == {"from/prose", "from/junk"}


def test_junk_that_was_deleted_from_quarantine_is_remembered(reading):
    write_shard((job := reading).spool / "junk", records(junk("base64"), 160))
    job.train()
    shutil.rmtree(job.spool / "quarantine")
    publish_junk(job, shards=["junk"])
    job.train()
    assert names(job) == {"from/prose"}


def test_a_set_that_names_no_shard_is_screened_itself(reading):
    write_shard((job := reading).spool / ".held-out/2", records(junk("base64"), 100), source="junk")
    job.train()
    assert names(job) == {"from/prose"}


@pytest.mark.parametrize("unscreened", [{"screen": False}, {"continual": False}])
def test_without_the_screen_every_set_counts(reading, unscreened):
    publish_junk(job := reading, shards=["junk"])
    write_shard(job.spool / "junk", records(junk("base64"), 32))
    job.train(**unscreened)
    assert names(job) == {"from/prose", "from/junk"}


def with_late_junk(job):
    """A set decides, and only then does its shard come, as when a spool is copied from elsewhere."""
    publish_junk(job, shards=["junk"])
    job.train()
    assert names(job) == {"from/prose", "from/junk"}
    write_shard(job.spool / "junk", records(junk("base64"), 160))
    return job


def test_a_set_whose_shard_turns_out_to_be_junk_leaves_no_trace(reading, processes, tmp_path):
    clean = reader(processes, tmp_path / "clean", continual=True, replay=0)
    shutil.copytree(reading.spool, clean.spool, dirs_exist_ok=True)
    clean.train()
    with_late_junk(reading).train()
    assert evaluations(reading) == evaluations(clean)
    assert (reading.run / "best").readlink() == (clean.run / "best").readlink()
    assert status_of(reading)["verdict"]["kind"] == status_of(clean)["verdict"]["kind"] == "improving"


@pytest.mark.slow
def test_a_kill_while_a_set_is_withdrawn_changes_nothing(reading, tmp_path, choose):
    job = with_late_junk(reading)
    shutil.copytree(job.folder, tmp_path / "saved", symlinks=True)
    job.train(faults.trace_files(job.folder, tmp_path / "trace"))
    calm = evaluations(job), (job.run / "best").readlink(), shard_files(job.run / "held-out")
    trace = [line for line in read_lines(tmp_path / "trace") if line["thread"] == "MainThread"]
    touched = [line for line in trace if any(word in str(line["paths"]) for word in ("held-out", "eval", "best"))]
    assert len(touched) >= 4
    for line in choose(touched, 4):
        shutil.rmtree(job.folder)
        shutil.copytree(tmp_path / "saved", job.folder, symlinks=True)
        job.start(faults.die_at_operation(job.folder, "MainThread", line["number"]), exit_when_idle=0).wait(60)
        job.train()
        assert (evaluations(job), (job.run / "best").readlink(), shard_files(job.run / "held-out")) == calm, line


@pytest.mark.slow
def test_a_kill_at_any_file_operation_changes_no_score(processes, tmp_path, choose):
    def eventful(name):
        job = Job(processes, tmp_path / name, exit_when_idle=0, keep_checkpoints=1, max_tokens=300)
        publish(job, 1, 7, records=3)
        feed(job, 9, 2)
        job.train()
        publish(job, 2, 8, records=3)
        feed(job, 8, 4)
        return job

    def outcome(job):
        return job.history(), evaluations(job), (job.run / "best").readlink(), shard_files(job.run / "held-out")

    calm = eventful("calm")
    calm.train(faults.trace_files(calm.folder, tmp_path / "trace"))
    trace = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    touched = [line for line in trace if any(w in str(line["paths"]) for w in ("held-out", "eval", "budget", "best"))]
    assert len(touched) > 15 and status_of(calm)["state"] == "finished"
    for line in choose([line for line in touched if line["thread"]], 8):
        job = eventful(f"{line['thread']}-{line['number']}")
        job.start(faults.die_at_operation(job.folder, line["thread"], line["number"])).wait(60)
        job.train()
        assert outcome(job) == outcome(calm), line
