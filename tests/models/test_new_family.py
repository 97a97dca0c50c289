"""Adding a family takes its file and one line."""

import json
import shutil

import pytest
import torch
import transformers

from tests.models.samples import POSITIONS, save_peer
from tests.support import PRODUCER, ROOT, TRAINER, read_lines

LINE = '    "camembert": Family("mlm"),\n'
FILE = """
from mlm_pretrain.models.families.roberta import Roberta

class Camembert(Roberta):
    transformers_class = "CamembertForMaskedLM"
    tuned = None"""


@pytest.mark.slow
def test_a_new_family_without_a_tuned_pass_trains_and_reloads_in_transformers(processes, tmp_path):
    for package in ("mlm_pretrain", "producer"):
        shutil.copytree(ROOT / package, tmp_path / package)
    table = tmp_path / "mlm_pretrain/config/families.py"
    table.write_text(table.read_text().replace("FAMILIES = {\n", "FAMILIES = {\n" + LINE))
    (tmp_path / "mlm_pretrain/models/families/camembert.py").write_text(FILE)

    def run(*command):
        return processes.run(*command, cwd=tmp_path)  # `python -m` finds the copy first.

    before = save_peer(tmp_path / "model", "camembert")
    (tmp_path / "a.txt").write_text("w5 w6 w7 w8 w9 w10 w11 w12\n\n" * 100)
    shared = ["--spool=spool", f"--max-length={POSITIONS}"]
    run(*PRODUCER, "a.txt", "--tokenizer=model", "--no-clean", "--held-out=0", *shared)
    flags = [
        "--model=model",
        "--out=run",
        "--batch-size=2",
        "--grad-accum=1",
        "--no-continual",
        "--max-steps=3",
        "--lr=0.01",
    ]
    log = run(*TRAINER, "train", *shared, *flags, "--device=cpu", "--precision=fp32", "--warmup-steps=0").log
    assert "bert4torch's forward pass" in log and "reference" not in log
    assert len(read_lines(tmp_path / "run/metrics.jsonl")) == 3

    after, report = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "run/latest", output_loading_info=True)
    assert type(after) is type(before) and not report["missing_keys"]
    assert not torch.equal(after.lm_head.dense.weight, before.lm_head.dense.weight)
    ((best, *_),) = json.loads(run(*TRAINER, "fill-mask", "run", "w7 <mask>", "--json").out)
    score, token = after(torch.tensor([[0, 7, 4, 2]])).logits[0, 2].softmax(-1).max(-1)
    assert (best["token"], best["score"]) == (token.item(), pytest.approx(score.item(), rel=1e-3))
