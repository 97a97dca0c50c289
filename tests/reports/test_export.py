"""`export`: a clean folder that both libraries load, its card, and a trainer that prunes meanwhile."""

import json
import shutil
import sys
import time
from functools import partial

import pytest
import torch
import transformers
from bert4torch.models import build_transformer_model
from huggingface_hub import ModelCard
from safetensors.torch import load_file

import mlm_pretrain
from tests.reports.runs import always
from tests.shards import fill, record, write_shard
from tests.support import read_lines


def export(job, target, *words, status=0):
    return job.command("export", job.run, "--to", target, *words).finish(status)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in ("README.md", "trainer")}


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
def test_the_folder_stands_alone_and_loads_in_both_libraries(job, tmp_path, bf16):
    fill(job.spool, [12])
    job.train()
    export(job, target := tmp_path / "new/v1.0", *["--bf16"] * bf16)
    dtype, trained = torch.bfloat16 if bf16 else torch.float32, load_file(job.run / "latest/model.safetensors")
    assert {path.name for path in target.iterdir()} == {"README.md", *contents(job.run / "latest")}
    assert (contents(target) == contents(job.run / "latest")) != bf16 and list(target.parent.iterdir()) == [target]
    torch.testing.assert_close(
        load_file(target / "model.safetensors"), {name: t.to(dtype) for name, t in trained.items()}, atol=0, rtol=0
    )

    ids = transformers.AutoTokenizer.from_pretrained(target)("w7 [MASK] w9", return_tensors="pt").input_ids
    expected = transformers.AutoModelForMaskedLM.from_pretrained(job.run / "latest")(ids).logits
    shutil.rmtree(job.run)
    peer = transformers.AutoModelForMaskedLM.from_pretrained(target)
    native = build_transformer_model(checkpoint_path=str(target), with_mlm=True).eval()
    ours = mlm_pretrain.load_model(str(target)).network
    assert peer.dtype == dtype and ids.tolist() == [[2, 7, 4, 9, 3]]
    for logits in (peer(ids).logits, *(model([ids, torch.zeros_like(ids)])[-1] for model in (native, ours))):
        torch.testing.assert_close(logits.float(), expected, atol=2e-2 if bf16 else 1e-4, rtol=0)


def test_the_card_tells_of_the_run_up_to_the_exported_step(job, tmp_path):
    write_shard(tmp_path / "held", [always(7)])
    job.settings |= {"eval_data": f"news={tmp_path}/held", "eval_every_steps": 2, "keep_checkpoints": 1}
    write_shard(job.spool / "a", [always(7)] * 16, source="/home/someone/texts/books.txt")
    job.train()
    write_shard(job.spool / "b", [always(8)] * 200, source="a|b\n<i>")
    job.train(max_steps=40, milestone_steps=10)

    scores = {line["step"]: line["loss"] for line in read_lines(job.run / "eval.jsonl")}
    best = min(scores, key=scores.get)
    assert 4 <= best < 30
    for choice, step in (("latest", 40), ("best", best), ("30", 30)):
        assert f"step {step} " in export(job, tmp_path / choice, "--checkpoint", choice).out
        assert contents(tmp_path / choice) == contents(next(job.run.glob(f"*/step-{step}")))
        card = ModelCard.load(tmp_path / choice / "README.md")
        assert (card.data.pipeline_tag, card.data.base_model) == ("fill-mask", None)
        assert "from scratch, in the shape of model/config.json" in card.text and f"| {step} of 40," in card.text
        assert f"| news | {scores[0]:.4f} at step 0 | {scores[step]:.4f} at step {step} |" in card.text
        assert "| texts/books.txt | 1 | 16 | 352 |" in card.text and str(tmp_path) not in card.text
        rest = 4 * step - 16
        assert (rf"| a\|b\\n\<i\> | 1 | {rest} | {22 * rest:,} |" in card.text) == bool(rest)
    last = job.metrics[27:30]
    mean = sum(line["loss"] * line["labels"] for line in last) / sum(line["labels"] for line in last)
    assert f"| Training loss | {mean:.4f} over steps 28–30 |" in card.text


@pytest.mark.slow
@pytest.mark.network
def test_the_card_names_a_base_model_from_the_hub(job, tmp_path):
    write_shard(job.spool / "a", [record(0)])
    job.train(model=(name := "google/bert_uncased_L-2_H-128_A-2"))
    export(job, tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.base_model == name and f"| Base model | {name} |" in card.text


def pause_at_open(ending, gate):
    """Say "held" before opening the first file whose path has that ending, and wait for the file `gate`."""

    def hook(event, arguments):
        if event == "open" and str(arguments[0]).endswith(ending) and not gate.exists():
            print("held", file=sys.stderr, flush=True)
            while not gate.exists():
                time.sleep(0.01)

    sys.addaudithook(hook)


@pytest.mark.parametrize(
    ("ending", "step"), [("step-2/trainer/SHA256SUMS", 4), ("step-2/vocab.txt", 4), ("/README.md", 2)]
)
def test_the_trainer_prunes_the_checkpoint_in_the_middle_of_an_export(job, tmp_path, ending, step):
    fill(job.spool, [8])
    trainer = job.start(keep_checkpoints=1, checkpoint_min_seconds=0)
    trainer.wait_for("checkpoint of step 2 written")
    saved = {2: contents(job.run / "latest")}
    pause = partial(pause_at_open, ending, tmp_path / "gate")
    exporting = job.command("export", job.run, "--to", tmp_path / "out", before=[pause])
    exporting.wait_for("held")

    fill(job.spool, [8], first=8)
    trainer.wait_for("checkpoint of step 4 written")
    saved[4] = contents(job.run / "latest")
    assert job.checkpoints == [4] and not (tmp_path / "out").exists()
    (tmp_path / "gate").touch()
    exporting.finish()
    assert (
        contents(tmp_path / "out") == saved[step] and f"| {step} of 1,000," in (tmp_path / "out/README.md").read_text()
    )
    assert trainer.poll() is None


def test_refusals_leave_nothing_behind(job, tmp_path):
    (parent := tmp_path / "exports").mkdir()
    fill(job.spool, [4])
    job.train(eval_data=tmp_path / "missing.txt", status=2)
    assert "no checkpoint yet" in export(job, parent / "a", status=2).log
    job.train()
    assert "takes --eval-data" in export(job, parent / "a", "--checkpoint=best", status=2).log
    assert (
        "no checkpoint of step 7. Give --checkpoint one of 1."
        in export(job, parent / "a", "--checkpoint=7", status=2).log
    )
    assert "not an empty folder" in export(job, job.run, status=2).log

    (empty := tmp_path / "empty").mkdir()
    inode = empty.stat().st_ino
    export(job, empty)
    assert contents(empty) == contents(job.run / "latest") and empty.stat().st_ino == inode

    (job.run / "latest/model.safetensors").write_bytes(job.weights[:-1] + b"?")
    assert "model.safetensors has changed" in export(job, parent / "a", status=2).log
    (job.run / "latest/vocab.txt").unlink()
    assert "vocab.txt is missing" in export(job, parent / "a", status=2).log
    (job.run / "latest/trainer/state.json").write_text(json.dumps({"format_version": 99}))
    assert "Upgrade" in export(job, parent / "a", status=2).log
    assert list(parent.iterdir()) == []
