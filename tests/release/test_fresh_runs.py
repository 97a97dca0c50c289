"""A run of today's code gives the release's weights, bit for bit, and all else that the release writes."""

import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from tests.release.comparing import run_folder, spool_files
from tests.release.runs import SIZES, small_run
from tests.release.versions import flags
from tests.support import read_lines

pytestmark = pytest.mark.slow

NEW, BF16 = {"from_scratch": True}, {"precision": "bf16"}
RUNS = {
    "bert continued": ("bert", {"labelled": True, "eval_data": ["held.txt"], "eval_every_steps": 5}),
    "bert new": ("bert", {**NEW, **BF16, "recipe": "fast", "dropout": 0.1}),
    "roberta continued": ("roberta", {**BF16, "recipe": "stock", "schedule": "cosine-restarts", "warmup_steps": 2}),
    "roberta new": ("roberta", {**NEW, "schedule": "cosine", "activation_checkpointing": True, "seed": 5}),
    "xlm-roberta continued": ("xlm-roberta", {}),
    "gpt2 continued": ("gpt2", {**BF16, "recipe": "fast", "sample_prompt": ["ba"], "sample_every_steps": 7}),
    "gpt2 new": ("gpt2", {**NEW, "recipe": "stock"}),
    "llama continued": ("llama", {"dropout": 0.1, "schedule": "wsd", "max_steps": 14, "milestone_steps": 4}),
    "llama new": ("llama", {**NEW, **BF16, "recipe": "fast", "eval_data": ["held.txt"]}),
    "two ranks": ("bert", {"gpus": 2}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_releases_weights(same, models, name):
    family, changes = RUNS[name]

    def scenario(version):
        version.run("train", *flags(**small_run(models / family, **changes)))
        return {"run": run_folder(), "spool": spool_files()}

    run = same(scenario)["run"]
    assert "model.safetensors" in run["latest"]
    assert sum(line["samples"] for line in run["metrics.jsonl"] if line["loss"]) == sum(SIZES)


@pytest.mark.parametrize(("size", "objective"), [("mini", "mlm"), ("tiny", "causal")])
def test_a_size_is_the_releases_model_and_trains_on_the_releases_shards(same, released, models, size, objective):
    shared = {"objective": objective, "tokenizer": models / ("bert" if objective == "mlm" else "gpt2")}

    def scenario(version):
        settings = small_run(size, **shared, spool="produced", max_steps=2, keep_checkpoints=1)
        released.run("produce", "held.txt", *flags(**shared, spool="produced", max_length=32, workers=1))
        for path in Path("produced").glob("train*"):  # A stem has a random part.
            path.rename(path.with_stem("train_0"))
        version.run("train", *flags(**settings))
        return run_folder()

    assert len(same(scenario)["metrics.jsonl"]) == 2


def test_a_run_that_diverges_still_exits_2_but_no_longer_saves_the_ruin(released, today, models, work, monkeypatch):
    for name, version in (("released", released), ("today", today)):
        (work / name).mkdir()
        monkeypatch.chdir(work / name)
        words = flags(**small_run(models / "bert", lr=1e30, warmup_steps=0, checkpoint_every_steps=1))
        version.run("train", *words, status=2)
        assert "--lr" in version.run("status", "run", "--json").json["error"]
        assert (work / name / "run/latest").exists() == (version is released)


def test_steps_that_are_not_finite_leave_the_same_account(same, models, tmp_path):
    broken = shutil.copytree(models / "bert", tmp_path / "broken") / "model.safetensors"
    save_file({name: values * 1e30 for name, values in load_file(broken).items()}, broken, {"format": "pt"})

    def scenario(version):
        words = flags(**small_run(broken.parent, checkpoint_every_steps=1))
        version.run("train", *words, status=2)
        journals = {name: read_lines(Path("run", name)) for name in ("metrics.jsonl", "shards.jsonl")}
        return {"run": journals, "spool": spool_files(), "status": version.run("status", "run", "--json").json}

    expected = same(scenario)
    assert expected["run"]["metrics.jsonl"][-1]["skipped"] and expected["status"]["error"]
