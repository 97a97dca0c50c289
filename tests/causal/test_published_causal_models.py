"""Published weights. The records are few and short, since these models are slow on a CPU."""

import numpy as np
import pytest
import torch
import transformers

from mlm_pretrain.models.snapshot import Snapshot
from mlm_pretrain.text.records import CausalRecord
from tests.causal.samples import assert_both_libraries_load, gradient_error, run_peer
from tests.models.samples import make_learner
from tests.support import PRODUCER, SHARED, needs_shared, read_lines, soak

pytestmark = [pytest.mark.slow, pytest.mark.network]

GPT2, LLAMA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Hello! The river was high in the spring, and the bridge stayed closed.", "It rained!"]


@pytest.mark.parametrize("name", [GPT2, soak(LLAMA)])
def test_loss_gradient_and_checkpoint_match_transformers(tmp_path, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    records = [CausalRecord.of(np.array([*tokenizer(text).input_ids, tokenizer.eos_token_id])) for text in TEXTS]
    learner = make_learner(name, recipe="stock", dropout=0.0, batch_size=2)
    prepared = learner.prepare(records, 0)
    learner.accumulate(prepared)
    expected = run_peer(peer, records)
    expected.loss.backward()
    assert "tuned" in learner.forward_name
    assert learner.buffer.whole[-2:].sum().item() / prepared.labels == pytest.approx(expected.loss.item(), rel=1e-4)
    assert gradient_error(learner.model, peer) < 1e-4

    Snapshot.of(learner.model).write(tmp_path)
    assert_both_libraries_load(tmp_path, torch.from_numpy(records[0].ids)[None], expected.logits[:1])
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert saved(TEXTS).input_ids == tokenizer(TEXTS).input_ids
    assert (saved.special_tokens_map, saved.chat_template) == (tokenizer.special_tokens_map, tokenizer.chat_template)
    assert (saved.chat_template is not None) == (name == LLAMA)


@pytest.mark.soak
@needs_shared
def test_continuing_distilgpt2_on_wikitext_lowers_its_held_out_perplexity(job, processes, tmp_path):
    for name, size in (("valid", 20_000), ("test", 4_000)):
        text = (SHARED / f"corpora/wikitext2-{name}.txt").read_text(encoding="utf-8")[:size]
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8")
    flags = ["--spool", job.spool, "--model", GPT2, "--max-length=64", "--held-out=0"]
    processes.run(*PRODUCER, tmp_path / "valid.txt", *flags)
    job.train(model=GPT2, max_length=64, max_steps=8, lr=1e-4, grad_accum=1, eval_data=tmp_path / "test.txt")
    before, after = (line["perplexity"] for line in read_lines(job.run / "eval.jsonl"))
    assert after < 0.8 * before
