"""Today's code takes over a run folder and a spool that the release has left."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.release.comparing import assert_kept, contents, run_folder, spool_files
from tests.release.runs import SIZES, small_run
from tests.release.versions import flags
from tests.shards import fill, write_shard
from tests.support import read_lines

pytestmark = pytest.mark.slow

CHECKPOINT, KILLED = 6, 11
RARELY = {"checkpoint_every_steps": CHECKPOINT, "checkpoint_min_seconds": 3600}


def kill_in_a_claim(released, settings):
    settings = settings | RARELY
    dying = released.start_script("train_and_die", settings=settings, step=KILLED, checkpoint=CHECKPOINT)
    dying.finish(-signal.SIGKILL)

    # The premise: the checkpoint is inside a claim, and later steps have retired shards that are still there.
    ledger = read_lines(Path("run/shards.jsonl"))
    trained = [line for line in ledger if line["outcome"] == "trained"]
    assert any(line["first_step"] <= CHECKPOINT < line["last_step"] for line in trained)
    assert list(Path("spool/.claimed").rglob(f"{trained[-1]['name']}.dat"))
    assert Path("spool/quarantine/train_bad.dat").exists() and len(trained) < len(ledger)
    return settings


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {"labelled": True, "keep_shards": True}),
        ("roberta", {"recipe": "stock", "warmup_steps": 2, "from_scratch": True}),
        ("gpt2", {"eval_data": ["held.txt"], "eval_every_steps": CHECKPOINT}),
        ("llama", {"recipe": "fast", "precision": "bf16"}),
    ],
)
def test_a_killed_run_ends_as_if_the_release_had_never_stopped(same, released, today, models, family, changes):
    def scenario(version):
        settings = small_run(models / family, **changes, **RARELY)
        if version is today:
            kill_in_a_claim(released, settings)
            early = read_lines(Path("run/metrics.jsonl"))[:CHECKPOINT]
        version.run("train", *flags(**settings))
        if version is today:  # Their times show that it resumed, and did not start again.
            assert read_lines(Path("run/metrics.jsonl"))[:CHECKPOINT] == early
        return {"run": run_folder(), "spool": spool_files()}

    assert sum(line["samples"] for line in same(scenario)["run"]["metrics.jsonl"]) == sum(SIZES)


def test_a_finished_run_goes_on_when_it_is_given_more_steps(same, released, models):
    def scenario(version):
        settings = small_run(models / "bert", max_steps=CHECKPOINT, schedule="constant")
        released.run("train", *flags(**settings))
        version.run("train", *flags(**settings | {"max_steps": 12, "batch_size": 4, "grad_accum": 1}))
        return {"run": run_folder(), "spool": spool_files()}

    assert len(same(scenario)["run"]["metrics.jsonl"]) == 12


def test_a_rate_that_jumped_in_the_release_rises_to_the_same_schedule(released, today, models):
    """A correction: only the rates, and what follows from them, differ."""
    steps = {}
    for version in (released, today):
        settings = small_run(models / "bert", max_steps=CHECKPOINT, out=f"run-{len(steps)}")
        released.run("train", *flags(**settings))
        version.run("train", *flags(**settings | {"max_steps": 12}))
        steps[version] = read_lines(Path(settings["out"], "metrics.jsonl"))
        shutil.rmtree("spool")
    assert [line["tokens"] for line in steps[today]] == [line["tokens"] for line in steps[released]]
    before, after = ([line["lr"] for line in steps[version]] for version in (released, today))
    assert before[CHECKPOINT] > 2.9 * before[CHECKPOINT - 1] and after[CHECKPOINT] < 1.2 * after[CHECKPOINT - 1]
    assert after[:CHECKPOINT] == before[:CHECKPOINT] and after[-2:] == before[-2:]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_killed_run_goes_on_under_continual_and_the_release_then_leaves_it_alone(released, today, models, family):
    settings = kill_in_a_claim(released, small_run(models / family))
    early = read_lines(Path("run/metrics.jsonl"))[:CHECKPOINT]
    today.run("train", *flags(**settings | {"continual": True, "max_steps": None}))

    steps, ledger = read_lines(Path("run/metrics.jsonl")), read_lines(Path("run/shards.jsonl"))
    assert steps[:CHECKPOINT] == early and steps[-2]["replayed"] == 2
    assert sum(line["samples"] for line in steps) == sum(SIZES)
    assert sorted(line["samples"] for line in ledger if line["outcome"] == "trained") == sorted(SIZES)
    today.run("export", "run", "--to=blended", "--blend=1")
    first, blended = (load_file(Path(folder, "model.safetensors")) for folder in (models / family, "blended"))
    assert all(np.allclose(blended[name], first[name], atol=1e-6) for name in first.keys() & blended.keys())
    assert len(first.keys() & blended.keys()) > 10

    before = run_folder()
    assert "Upgrade mlm-pretrain" in released.run("train", *flags(**settings), status=2).log
    assert run_folder() == before


def test_a_shard_is_flagged_against_those_that_the_release_trained(same, released, models):
    def scenario(version):
        words = flags(**small_run(models / "gpt2", spool="dull", lr=0.03, max_steps=100, dropout=0))
        for number in range(8):
            write_shard(Path(f"dull/train_{number}"), [{"input_ids": [7] * 20}] * 8)
        released.run("train", *words)
        fill(Path("dull"), [12], labelled=False)
        version.run("train", *words)
        return version.run("status", "run", "--json").json

    assert same(scenario)["flagged"][-1]["name"] == "train_000000"


def test_finish_ends_a_killed_run_whichever_version_asked(same, released, today, models):
    def scenario(asking, training):
        settings = kill_in_a_claim(released, small_run(models / "bert", schedule="constant"))
        asking.run("finish", "run", "--steps=3")
        request = contents("run")["finish.json"]
        training.run("train", *flags(**settings))
        return {"request": request, "run": run_folder(), "spool": spool_files()}

    expected = same(lambda version: scenario(version, version))
    assert expected["run"]["activity.json"]["state"] == "finished"
    shutil.rmtree("run")
    shutil.rmtree("spool")
    assert_kept(expected, scenario(released, today))


def test_release_gives_a_killed_runs_shards_back(same, released, models):
    def scenario(version):
        kill_in_a_claim(released, small_run(models / "bert"))
        version.run("stop", "run")
        version.run("release", "run")
        status = version.run("status", "run", "--json").json
        assert (status.pop("seconds_left") is None) == (version is not released), "a crashed run has no time left"
        return {"run": run_folder(), "spool": spool_files(), "status": status}

    assert same(scenario)["status"]["shards_claimed"] == 0


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_every_command_that_reads_a_run_gives_the_releases_answer(released, today, models, family):
    settings = small_run(models / family, eval_data=["news=held.txt"], eval_every_steps=4, milestone_steps=2)
    released.run("train", *flags(**settings | {"keep_checkpoints": 1, "max_steps": 8}))
    write_shard(Path("spool/quarantine/train_worse"), [{"input_ids": [2, 9999, 3]}])

    def answers(version, name):
        found = {"status": version.run("status", "run", "--json").json}
        for data in ("held.txt", sorted(Path("spool").glob("train_0*.json"))[0]):
            found[f"eval {data}"] = version.run("eval", "run", "--data", data, "--json").json
        found["inspect"] = version.run("inspect", "spool", "--json").json
        found["bad"] = version.run("inspect", "spool/quarantine", "--model=run", "--json", status=2).json
        for number, words in enumerate([[], ["--checkpoint=best", "--bf16"], ["--checkpoint=2"]]):
            version.run("export", "run", "--to", folder := Path(name, str(number)), *words)
            card = (folder / "README.md").read_text().split("---\n")[1]  # Programs read its head, and people the rest.
            found[f"export {words}"] = contents(folder) | {"README.md": set(card.splitlines())}
        version.run("report", "run")
        version.run("report", "run", f"--to={name}.html")
        for page in (Path("run/report.html"), Path(f"{name}.html")):
            assert all(word in page.read_text() for word in ("<html", "news", "train_0"))
            page.unlink()
        return found | {"load_model": version.ask("loaded", name="run", text="ba, be.")}

    assert_kept(answers(released, "released"), answers(today, "today"))
