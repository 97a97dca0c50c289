"""The whole service, for a family of each path."""

import signal

import pytest
import torch
import transformers

from mlm_pretrain.cli import main
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.serving.fill_mask import Bert4torchFiller
from tests import faults
from tests.distributed.launching import train_ranks
from tests.models.encoders import save_encoder
from tests.serving.servers import serving
from tests.shards import fill
from tests.support import PRODUCER, ROOT, TRAINER, read_lines, soak
from tests.trainers import Job

pytestmark = pytest.mark.slow


def jobs(processes, folder, family, **options):
    save_encoder(folder / "model", family)
    pair = [Job(processes, folder / name, model=folder / "model", **options) for name in "ab"]
    for job in pair:
        fill(job.spool, [7] * 4, labelled=False)
    return pair


@pytest.mark.parametrize("family", [soak("distilbert"), "modernbert", "deberta-v2"])
def test_a_killed_continual_run_resumes_bit_for_bit_and_is_scored_exported_and_served(
    processes, tmp_path, capsys, family
):
    (held := tmp_path / "held.txt").write_text("w5 w6 w7 w8 w9 w10 w11 w12 w13 w14\n" * 20)
    options = {"continual": True, "screen": False, "dropout": 0.1, "checkpoint_every_steps": 3, "eval_data": held}
    calm, job = jobs(processes, tmp_path, family, lr=0.001, **options)
    calm.train()
    job.train(faults.die_in_step(8), status=-signal.SIGKILL)
    assert job.checkpoints
    job.train()
    assert job.history() == calm.history()

    assert main(["eval", str(job.run), f"--data={held}", "--max-length=24", "--device=cpu", "--json"]) == 0
    assert str(read_lines(job.run / "eval.jsonl")[-1]["loss"]) in capsys.readouterr().out
    assert main(["export", str(job.run), f"--to={tmp_path / 'out'}", "--blend=0.3"]) == 0
    (expected,) = Bert4torchFiller(load_model(tmp_path / "out")).fill("w7 [MASK] w9")
    with serving(tmp_path / "out") as client:
        found = client.fill("w7 [MASK] w9").json()
    assert [(one["token"], one["score"]) for one in found] == [
        (one.token, pytest.approx(one.score, rel=1e-3)) for one in expected
    ]


@pytest.mark.parametrize(("family", "freeze"), [("modernbert", 1), ("albert", "embeddings")])
def test_two_ranks_learn_what_one_does(processes, tmp_path, family, freeze):
    alone, shared = jobs(processes, tmp_path, family, dropout=0, freeze=freeze)
    alone.train()
    train_ranks(shared, 2)
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in shared.metrics] == pytest.approx([line[key] for line in alone.metrics], rel=1e-3)


@pytest.mark.soak
@pytest.mark.network
def test_the_published_modernbert_is_continued_on_real_text_and_reloads(processes, tmp_path):
    """The text is this project's manual."""
    name, shared = "answerdotai/ModernBERT-base", ["--spool=spool", "--max-length=200"]
    processes.run(*PRODUCER, ROOT / "docs/guards.md", f"--tokenizer={name}", "--held-out=0", *shared, cwd=tmp_path)
    flags = [f"--model={name}", "--out=run", "--batch-size=1", "--grad-accum=1", "--max-steps=2", "--precision=fp32"]
    flags += ["--no-continual", "--device=cpu", "--warmup-steps=0"]
    log = processes.run(*TRAINER, "train", *shared, *flags, cwd=tmp_path).log
    assert "tuned path" in log and "warning" not in log
    assert all(line["loss"] < 5 for line in read_lines(tmp_path / "run/metrics.jsonl"))
    before, after = (
        transformers.pipeline("fill-mask", str(one), device="cpu") for one in (name, tmp_path / "run/latest")
    )
    assert after("The capital of France is [MASK].")[0]["token_str"] == " Paris"
    assert not torch.equal(before.model.head.dense.weight, after.model.head.dense.weight)
