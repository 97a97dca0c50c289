"""`train INPUT`: the trainer starts its own producer, and ends when it is at rest."""

import json
import os
import signal

import psutil
import pytest

from tests import faults
from tests.guards.texts import PROSE, TOKENIZER, junk, reader, records
from tests.shards import write_shard
from tests.support import ROOT, has_ended, producers_of, read_lines, wait_until

SENTENCES = list(dict.fromkeys(" ".join(part.split()) + "." for part in PROSE.split(". ") if 100 < len(part) < 250))


@pytest.fixture
def job(processes, tmp_path):
    job = reader(processes, tmp_path)
    job.settings = {"model": job.model, "out": job.run, "max_length": 32, "device": "cpu", "precision": "fp32"}
    job.settings |= {"batch_size": 64, "grad_accum": 1, "lr": 0.01}  # for fewer steps than the defaults would take
    job.texts = tmp_path / "texts"
    job.texts.mkdir()
    return job


def write(job, name, first, count):
    (job.texts / name).write_text("\n\n".join(SENTENCES[first : first + count]) + "\n")


def start(job, *before, words=(), **changes):
    return job.command("train", job.texts, *job.flags(**changes), *words, before=before)


def new_tokens(job):
    return sum(line["tokens"] - line.get("replayed_tokens", 0) for line in job.metrics)


def test_it_ends_by_itself_on_a_better_model_and_later_takes_only_new_text(job):
    write(job, "a.txt", 0, 100)
    done = start(job).finish()
    first, *_, last = read_lines(job.run / "eval.jsonl")
    assert (first["step"], last["step"]) == (0, len(job.metrics)) and last["loss"] < 0.9 * first["loss"]
    assert "held-out loss" in done.out.lower() and done.out.endswith(f"The model is in {job.run}/latest\n")
    assert any(not line["samples"] for line in job.metrics) and not list((job.run / "spool").glob("*.dat"))

    before, tokens = job.history(), new_tokens(job)
    assert start(job).finish().out == done.out and job.history() == before
    write(job, "b.txt", 100, 10)
    job.command("train", "--out", job.run).finish()
    assert 0 < new_tokens(job) - tokens < tokens / 5


@pytest.mark.slow
def test_a_second_run_gets_the_same_text_and_timing_decides_nothing(job, tmp_path):
    write(job, "a.txt", 0, 100)
    (settings := tmp_path / "small.toml").write_text("spool = 'shared'\n[produce]\nshard_records = 20\nmax_ready = 2\n")
    histories = []
    for name in ("one", "other"):
        job.run = tmp_path / name
        trainer = start(job, out=job.run, config=settings, max_steps=30, flush_seconds=0)
        if name == "other":
            (producer,) = wait_until(lambda: producers_of(trainer))  # noqa: B023
            trainer.wait_for(lambda: list((job.run / "spool").glob(".claimed/*/*/*.dat")))
            producer.suspend()
            trainer.wait_for(lambda: not list((job.run / "spool").glob("train*.json")))
            producer.resume()
        trainer.finish()
        histories.append((job.history()[0], job.weights))
    assert histories[0] == histories[1] and len(job.ledger) > 5 and not (tmp_path / "shared").exists()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_kill_or_ctrl_c_leaves_no_producer_and_loses_nothing(job, tmp_path, ending):
    write(job, "a.txt", 0, 300)
    (settings := tmp_path / "small.toml").write_text("[produce]\nshard_records = 40\nmax_ready = 2\nheld_out = 0\n")
    job.settings |= {"config": settings, "batch_size": 16, "checkpoint_every_steps": 2, "clean": False}
    trainer = start(job, faults.hold_step(6, gate := tmp_path / "gate"))
    trainer.wait_for("held")
    (producer,) = producers_of(trainer)
    os.kill(trainer.pid, ending)
    gate.touch()
    trainer.finish(-ending if ending == signal.SIGKILL else 0)
    wait_until(lambda: has_ended(producer))

    start(job).finish()
    records = sum(line["samples"] for line in job.metrics)
    text = sum(len(TOKENIZER.plain.encode(sentence).ids) for sentence in SENTENCES[:300])
    assert text <= new_tokens(job) - 2 * records <= text + 300, "the rest are separators"


@pytest.mark.slow
def test_with_watch_it_stays_and_takes_text_as_it_comes(job):
    trainer = start(job, watch=True, flush_seconds=0)
    trainer.wait_for("waiting for shards")
    for count, first in enumerate((0, 20), 1):
        write(job, f"{first}.txt", first, 20)
        trainer.wait_for(lambda: len(job.ledger) == count, "the delivery")  # noqa: B023
    producers = psutil.Process(trainer.pid).children(recursive=True)
    job.command("stop", job.run).finish()
    trainer.finish()
    wait_until(lambda: all(map(has_ended, producers)))


def test_it_takes_the_producers_flags_for_reading(job, tmp_path):
    rows = [{"body": f"{sentence} €", "text": "no"} for sentence in SENTENCES[:6]]
    (job.texts / "rows.dump").write_bytes(
        "\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode("cp1252")
    )
    (test := tmp_path / "test.txt").write_text(SENTENCES[0])
    start(job, words=["--text-field=body", "--format=jsonl", "--encoding=cp1252", "--keep-out", test]).finish()
    text = sum(len(TOKENIZER.plain.encode(row["body"]).ids) for row in rows[1:])
    assert text <= new_tokens(job) - 2 * job.metrics[0]["samples"] <= text + 5


@pytest.mark.parametrize(
    ("content", "why"),
    [(None, "no "), ('{"body": "Some words here."}', "--text-field"), (junk("shuffled")[:40_000], "quarantine")],
    ids=["empty", "field", "junk"],
)
def test_if_no_text_could_be_trained_it_says_why(job, content, why):
    if content:
        (job.texts / ("a.jsonl" if content.startswith("{") else "a.txt")).write_text(content)
    done = start(job).finish(2)
    assert why in done.log.partition("error: ")[2] and not done.out and job.metrics == []
    for path in job.texts.iterdir():
        path.unlink()
    write(job, "good.txt", 0, 5)
    start(job).finish()
    assert job.metrics


@pytest.fixture
def begun(job):
    """A run that has come to rest, with too little text for repeats."""
    write(job, "a.txt", 0, 10)
    start(job).finish()
    return job


def test_following_the_advice_on_a_field_takes_that_file_and_no_other_again(begun):
    job, tokens = begun, new_tokens(begun)
    (job.texts / "b.jsonl").write_text(json.dumps({"body": SENTENCES[10]}) + "\n")
    assert "--text-field" in (log := start(job).finish().log) and "Rejected: " in log and new_tokens(job) == tokens
    start(job, text_field="body").finish()
    assert 0 < new_tokens(job) - tokens < tokens / 3


def test_what_the_producer_refuses_is_not_kept_for_the_next_start(begun):
    for wrong in ({"encoding": "utf9"}, {"max_length": 16}):
        start(begun, **wrong).finish(2)
    assert "nothing is new" in begun.command("train", "--out", begun.run).finish().log


def test_a_producer_that_lacks_room_gets_it_from_the_shards_that_are_trained(job, tmp_path):
    write(job, "a.txt", 0, 100)
    (settings := tmp_path / "small.toml").write_text("[produce]\nshard_records = 32\nheld_out = 0\n")
    (site := tmp_path / "site").mkdir()  # The producer is a new interpreter, which runs this first.
    shards = f"len(list(pathlib.Path({str(job.run / 'spool')!r}).rglob('train_*.dat')))"
    (site / "sitecustomize.py").write_text(
        f"import pathlib, shutil\nshutil.disk_usage = lambda _: (10**12, 0, 10**11 * ({shards} < 3))\n"
    )
    environment = faults.with_environment({"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"})
    assert "nearly full" in start(job, environment, config=settings, batch_size=16).finish().log and len(job.ledger) > 3


def test_a_set_is_scored_when_its_text_is_reached_however_early_it_came(job):
    write(job, "a.txt", 0, 2)
    for number, name in enumerate(("early", "late")):
        write_shard(job.run / f"spool/{name}", records(PROSE, 256, 256 * number))
    write_shard(job.run / "spool/.held-out/set", records(PROSE, 40, 3000), shards=["early", "late"])
    start(job, continual=False, max_steps=6).finish()
    assert read_lines(job.run / "eval.jsonl")[0]["step"] == 4
