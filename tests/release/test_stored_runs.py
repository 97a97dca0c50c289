"""Today's trainer goes on with a run and a spool that a release has left."""

import itertools
from pathlib import Path
from signal import SIGKILL, SIGTERM

import pytest

from tests.producer.shards import read_shard, stems
from tests.release import texts
from tests.release.comparing import assert_kept, digests, read_json
from tests.release.runs import SIZES, add_bad_shard, produce, shipped_file, small_run
from tests.release.versions import flags, only
from tests.support import read_lines

pytestmark = pytest.mark.slow

RUN = Path("runs/pretrain")
AT_REST = "--exit-when-idle=0"


def waiting_shards():
    """By the ledger's keys. The sums tell whether a resume has taken just the records that were left."""
    found = {}
    for stem in stems(Path("spool")):
        records = read_shard(stem)
        tokens, labels = (sum(sum(map(bool, one[key])) for one in records) for key in ("input_ids", "masked_lm_labels"))
        found[stem.name] = {"samples": len(records), "tokens": tokens, "labels": labels}
    return found


def assert_trained_once(run, shards):
    steps, ledger = read_lines(run / "metrics.jsonl"), read_lines(run / "shards.jsonl")
    trained = [line for line in ledger if line["outcome"] == "trained"]
    assert len(trained) == len(shards) and not any(line["lost"] for line in trained)
    assert_kept(shards, {line["name"]: line for line in trained})
    assert [line["step"] for line in steps] == list(range(1, len(steps) + 1))
    assert sum(line["samples"] for line in steps) == sum(shard["samples"] for shard in shards.values())
    new_tokens = sum(line["tokens"] - line.get("replayed_tokens", 0) for line in steps)
    assert new_tokens == sum(shard["tokens"] for shard in shards.values())


def steps_to_a_checkpoint_within_a_shard(run):
    step = int((run / "latest").resolve().name.removeprefix("step-"))
    steps = read_lines(run / "metrics.jsonl")[:step]
    retired = (line["samples"] for line in read_lines(run / "shards.jsonl") if line.get("last_step", step + 1) <= step)
    assert sum(line["samples"] for line in steps) > sum(retired)
    return steps


def size_of(step):
    return step["samples"] + step.get("replayed", 0)


@pytest.mark.parametrize(
    ("begun", "ending", "resumed"),
    [("flags", SIGKILL, "file"), ("flags", SIGTERM, "out"), ("file", SIGKILL, "out"), ("file", SIGTERM, "file")],
)
def test_a_run_goes_on_as_it_was(release, today, models, begun, ending, resumed):
    config, model = shipped_file(release, models / "bert"), Path("google-bert/bert-base-chinese")
    is_continual = begun == "file" and release.name != "first"
    # The small steps of a continual run go past its warm-up. Any other has steps of 112 records.
    size, shard_records, checkpoint, last = (19_000, 30, 23, 29) if is_continual else (80_000, 130, 2, 3)
    producing = config if begun == "file" else flags(spool="spool", tokenizer=model)
    produce(release, size, *producing, passes=1, shard_records=shard_records)
    shards = waiting_shards()
    add_bad_shard()
    words = config if begun == "file" else flags(spool="spool", out=RUN, model=model)
    words = [*words, *flags(device="cpu", checkpoint_every_steps=checkpoint)]
    release.train_until(last, *words, ending=ending, checkpoint=checkpoint)
    early, stored = steps_to_a_checkpoint_within_a_shard(RUN), read_json(RUN / "settings.json")
    scores = [line for line in read_lines(RUN / "eval.jsonl") if line["step"] <= len(early)]
    assert stored["format_version"] == 1 + is_continual and bool(scores) == is_continual
    assert ending != SIGKILL or len(read_lines(RUN / "metrics.jsonl")) > len(early)

    today.run("train", *(shipped_file(today, model) if resumed == "file" else ["--out", RUN]), AT_REST)

    steps = read_lines(RUN / "metrics.jsonl")
    assert steps[: len(early)] == early  # Their times show that it did not start again.
    assert_trained_once(RUN, shards)
    assert list(Path("spool").glob("[!.]*/*.dat")) == [Path("spool/quarantine/train_bad.dat")]
    assert not stems(Path("spool")) and not list(Path("spool/.claimed").rglob("*.dat"))
    now = read_json(RUN / "settings.json")
    assert {key: now[key] for key in stored} == stored | {"format_version": 3, "exit_when_idle": 0}

    around = steps[len(early) - 2 : len(early) + 2]
    assert [size_of(line) for line in around] == [8 if is_continual else 112] * 4
    assert [line.get("replayed", 0) for line in around] == [4 * is_continual] * 4
    slopes = [after["lr"] - before["lr"] for before, after in itertools.pairwise(around)]
    assert slopes == pytest.approx([slopes[0]] * 3)

    later = read_lines(RUN / "eval.jsonl")
    assert later[: len(scores)] == scores and (len(later) > len(scores)) == is_continual
    assert {(line["name"], line["digest"]) for line in later} == {(line["name"], line["digest"]) for line in scores}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {}),
        ("roberta", {"recipe": "stock", "from_scratch": True}),
        ("gpt2", {"schedule": "cosine"}),
        ("llama", {"recipe": "fast"}),
    ],
)
def test_a_checkpoint_opens_whole(release, today, models, family, changes):
    """With labelled records and no dropout, a loss follows from the weights, the optimizer's state and the position."""
    produce(release, 8000, spool="spool", tokenizer=models / family)
    settings = {"spool": "spool", "out": "run", "model": models / family, "device": "cpu", "precision": "fp32"}
    settings |= {"batch_size": 2, "grad_accum": 2, "lr": 0.02, "warmup_steps": 2, "max_steps": 11, "dropout": 0}
    if release.name != "first" and family == "gpt2":  # Training goes on from the live weights, and not their average.
        settings |= {"continual": True, "replay": 0, "screen": False}
    release.train_until(11, *flags(**settings, **changes, checkpoint_every_steps=6), ending=SIGKILL, checkpoint=6)
    assert len(steps_to_a_checkpoint_within_a_shard(Path("run"))) == 6

    def history():
        return [[line[key] for key in ("loss", "grad_norm", "lr")] for line in read_lines(Path("run/metrics.jsonl"))]

    unbroken = history()
    today.run("train", "--out=run")
    assert len(unbroken) == 11
    assert_kept(unbroken, history())


def test_a_text_on_each_line_keeps_its_baseline(release, today, models):
    texts.write(Path("lines.txt"), "\n".join(texts.documents(5000)) + "\n")
    release.train_until(3, *flags(**small_run(models / "bert", eval_data=["lines.txt"])))
    before = today.run("status", "run", "--json").json["held_out"]["lines"]
    assert "has changed" not in today.run("train", "--out=run", AT_REST).log
    after = today.run("status", "run", "--json").json["held_out"]["lines"]
    assert (after["first_step"], after["first_loss"], after["step"]) == (0, before["first_loss"], 14)


@only("second")
def test_an_anchor_that_is_gone_is_served_by_the_runs_copy(release, today, models):
    release.train_until(3, *flags(**small_run(models / "bert", anchor="held")))
    Path("held").rename("gone")
    today.run("train", "--out=run", AT_REST)
    assert [line["replayed"] for line in read_lines(Path("run/metrics.jsonl"))[:18]] == [1] * 18


def test_a_finished_run_can_become_continual_and_the_release_then_leaves_it_alone(release, today, models):
    words, shards = flags(**small_run(models / "bert", max_steps=6, lr=0.01)), waiting_shards()
    release.run("train", *words)
    today.run("train", "--out=run", "--continual", "--no-screen", AT_REST)
    assert_trained_once(Path("run"), shards)
    steps = read_lines(Path("run/metrics.jsonl"))
    assert steps[-2]["replayed"] == 2 and Path("run/first/model.safetensors").exists()
    assert all(after["lr"] - before["lr"] < 0.00051 for before, after in itertools.pairwise(steps[5:]))

    def stored():
        return {path: digest for path, digest in digests(".").items() if path.name != ".pulse"}  # It has the refusal.

    before = stored()
    for command in (["train", *words], ["release", "run"], ["status", "run"]):
        assert "Upgrade mlm-pretrain" in release.run(*command, status=2).log
    assert stored() == before


def killed_run(release, models, **changes):
    words = flags(**small_run(models / "bert", checkpoint_every_steps=6, **changes))
    release.train_until(11, *words, ending=SIGKILL, checkpoint=6)
    return steps_to_a_checkpoint_within_a_shard(Path("run"))


def test_a_finish_that_the_release_asked_for_is_carried_out(release, today, models):
    killed_run(release, models, schedule="constant", lr=0.003)
    release.run("finish", "run", "--steps=3")
    today.run("train", "--out=run")
    rates = [line["lr"] for line in read_lines(Path("run/metrics.jsonl"))]
    assert rates[5:] == pytest.approx([0.003, 0.003, 0.002, 0.001])
    assert read_json("run/activity.json")["state"] == "finished"


def test_release_gives_back_the_shards_that_the_checkpoint_has_not_finished(release, today, models):
    steps = killed_run(release, models)
    ledger = read_lines(Path("run/shards.jsonl"))
    finished = sum(line["samples"] for line in ledger if line["last_step"] <= len(steps))
    today.run("release", "run")
    assert sum(shard["samples"] for shard in waiting_shards().values()) == sum(SIZES) - finished


def test_rewind_goes_back_to_a_checkpoint_of_the_release(release, today, models):
    words, shards = flags(**small_run(models / "bert", checkpoint_every_steps=6, keep_shards=True)), waiting_shards()
    release.run("train", *words)
    early = read_lines(Path("run/metrics.jsonl"))
    today.run("rewind", "run", "--to=6")
    today.run("train", "--out=run", AT_REST)
    steps = read_lines(Path("run/metrics.jsonl"))
    assert steps[:6] == early[:6] and steps[6]["time"] > early[-1]["time"]
    assert_trained_once(Path("run"), shards)
