"""The two classifiers of examples/, each from a real checkpoint."""

import random
import re
import runpy
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.models.samples import save_peer
from tests.shards import fill
from tests.support import ROOT, soak

EXAMPLES = ROOT / "examples"
LIBRARIES = ["bert4torch", "transformers"]


@pytest.fixture
def texts(tmp_path):
    """Two classes, each with words of its own."""
    rng, words = random.Random(0), {"low": range(10, 16), "high": range(60, 66)}
    for name, size in (("train.tsv", 96), ("valid.tsv", 24)):
        rows = ((label, rng.choices(words[label], k=rng.randint(3, 30))) for label in rng.choices([*words], k=size))
        (tmp_path / name).write_text("".join(f"{label}\t{' '.join(f'w{n}' for n in row)}\n" for label, row in rows))
    return [tmp_path / "train.tsv", tmp_path / "valid.tsv", "--max-length=20", "--device=cpu"]


def pretrain(job, tmp_path, family):
    save_peer(tmp_path / "base", family)
    fill(job.spool, [8])
    job.train(model=tmp_path / "base")
    return job.run / "latest"


def last_accuracy(output):
    return float(re.findall(r"accuracy ([\d.]+)%", output)[-1])


@pytest.mark.parametrize("family", ["bert", soak("roberta")])
@pytest.mark.parametrize("library", LIBRARIES)
def test_the_encoder_starts_from_the_checkpoint_and_learns(job, tmp_path, texts, monkeypatch, capsys, library, family):
    checkpoint = pretrain(job, tmp_path, family)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["example", *map(str, [checkpoint, *texts, *words])])
        runpy.run_path(str(EXAMPLES / f"classify_with_{library}.py"), run_name="__main__")
        return last_accuracy(capsys.readouterr().out)

    run("--lr=0", "--epochs=1", "--save", tmp_path / "start")  # What it saves is then what it started from.
    pretrained = load_file(checkpoint / "model.safetensors")
    if library == "transformers":
        start = load_file(tmp_path / "start/model.safetensors")
        assert transformers.AutoConfig.from_pretrained(tmp_path / "start").id2label == {0: "high", 1: "low"}
    else:
        start = torch.load(tmp_path / "start/classifier.pt")
    encoder = [name for name in pretrained if name.startswith((f"{family}.embeddings", f"{family}.encoder"))]
    assert len(encoder) == 5 + 2 * 16
    assert [name for name in encoder if not any(torch.equal(pretrained[name], t) for t in start.values())] == []

    assert run("--lr=3e-3", "--epochs=8") > 95


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_each_runs_as_a_program_on_an_export_in_bf16(job, processes, tmp_path, texts, library):
    pretrain(job, tmp_path, "bert")
    job.command("export", job.run, "--to", tmp_path / "out", "--bf16").finish()
    script = EXAMPLES / f"classify_with_{library}.py"
    done = processes.run(sys.executable, script, tmp_path / "out", *texts, "--lr=3e-3", "--epochs=8", cwd=tmp_path)
    assert last_accuracy(done.out) > 95
