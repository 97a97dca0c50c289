"""The GPU path on a real GPU. `./run.sh test --gpu` runs these."""

import logging
import re
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load, save

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.models.batch import Layout
from mlm_pretrain.models.tuned.attention import flash_attention, flash_fits
from tests.causal import samples as causal
from tests.models import encoders
from tests.models.samples import gradient_error, make_learner, make_records, run_peer, save_peer, train, weights_of

pytestmark = pytest.mark.gpu
RECORDS = make_records([30, 8, 21, 13, 40, 5, 17])


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-2), ("fp16", 2e-2), ("auto", 5e-2)])
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_the_fastest_path_is_accepted_and_matches_transformers(
    tmp_path, gpu, caplog, family, precision, tolerance, compile
):
    peer = save_peer(tmp_path, family)
    torch.compiler.reset()
    learner = make_learner(tmp_path, gpu, recipe="stock", dropout=0.0, precision=precision, compile=compile)
    assert "is not used" not in caplog.text
    outcome = train(learner, RECORDS)
    expected = run_peer(peer, RECORDS).loss
    expected.backward()
    assert outcome.loss == pytest.approx(expected.item(), rel=tolerance)
    assert gradient_error(learner.model, peer) < tolerance


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-2), ("auto", 5e-2)])
@pytest.mark.parametrize("family", causal.FAMILIES)
def test_causal_models_match_transformers(tmp_path, gpu, caplog, family, precision, tolerance, compile):
    peer, records = causal.save_peer(tmp_path, family), causal.make_records([40, 17, 5, 2, 30, 8, 21])
    torch.compiler.reset()
    learner = make_learner(tmp_path, gpu, recipe="stock", dropout=0.0, precision=precision, compile=compile)
    assert "is not used" not in caplog.text
    outcome = train(learner, records)
    expected = causal.run_peer(peer, records).loss
    expected.backward()
    assert outcome.loss == pytest.approx(expected.item(), rel=tolerance)
    assert causal.gradient_error(learner.model, peer) < tolerance


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-2), ("auto", 0.1)])
@pytest.mark.parametrize("family", ["distilbert", "modernbert", "deberta-v2"])
def test_other_encoders_match_transformers(tmp_path, gpu, caplog, family, precision, tolerance):
    peer = encoders.save_encoder(tmp_path, family)
    learner = make_learner(tmp_path, gpu, recipe="stock", dropout=0.0, precision=precision)
    assert "is not used" not in caplog.text
    train(learner, RECORDS)
    run_peer(peer, RECORDS).loss.backward()
    assert encoders.gradient_error(learner.model, peer) < tolerance


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
def test_the_compiled_path_learns_with_dropout_and_compiles_nothing_after_the_start(tmp_path, gpu, checkpointing):
    save_peer(tmp_path)
    torch.compiler.reset()
    learner = make_learner(tmp_path, gpu, precision="auto", compile=True, activation_checkpointing=checkpointing)
    assert "compiled" in learner.forward_name
    before = learner.score(RECORDS)["loss"]
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in range(30):
            assert train(learner, RECORDS[step % 4 :], 7 * step, lr=1e-2).finite
    assert learner.score(RECORDS)["loss"] < before / 2


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("recipe", ["default", "fast"])
def test_only_the_one_read_waits_for_the_gpu(tmp_path, gpu, recipe, dropout):
    save_peer(tmp_path)
    learner = make_learner(tmp_path, gpu, recipe=recipe, precision="auto", dropout=dropout)
    train(learner, RECORDS)
    prepared = learner.prepare(RECORDS, 7)
    assert prepared.batches[0].batch.ids.is_pinned()
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.accumulate(prepared)
        learner.clip()
        learner.update(1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("recipe", ["default", "fast"])
def test_a_resumed_learner_repeats_the_same_dropout_and_updates(tmp_path, gpu, recipe):
    save_peer(tmp_path)
    first, second = (make_learner(tmp_path, gpu, recipe=recipe, dropout=0.2) for _ in range(2))
    train(first, RECORDS)
    second.model.network.load_state_dict(weights_of(first.model))
    second.load_state_tensors(load(save({name: tensor.cpu() for name, tensor in first.state_tensors().items()})))
    for position in (7, 14):
        assert train(second, RECORDS, position).loss == pytest.approx(train(first, RECORDS, position).loss, rel=1e-3)


def test_the_first_steps_tell_the_peak_memory(tmp_path, gpu, caplog):
    save_peer(tmp_path)
    learner = make_learner(tmp_path, gpu)
    with caplog.at_level(logging.INFO, "mlm_pretrain"):
        for _ in range(3):
            train(learner, RECORDS)
    assert re.search(r"Peak GPU memory is [\d.]+ of [\d.]+ GiB", caplog.text)


@contextmanager
def little_memory(gpu):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(gpu) + 2**28
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(gpu).total_memory, gpu)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, gpu)


def test_running_out_of_gpu_memory_suggests_another_cut(tmp_path, gpu):
    save_peer(tmp_path, vocab_size=200_000)
    learner = make_learner(tmp_path, gpu, batch_size=1400)
    with little_memory(gpu), pytest.raises(UserError, match="--batch-size 700 --grad-accum 2"):
        train(learner, RECORDS * 200)


def test_under_auto_running_out_of_gpu_memory_repeats_the_step(tmp_path, gpu, caplog):
    save_peer(tmp_path, vocab_size=200_000)
    free, short = (make_learner(tmp_path, gpu, batch_size=1400, micro_batch_tokens="auto", dropout=0.0) for _ in "ab")
    expected = train(free, RECORDS * 200)
    with little_memory(gpu), caplog.at_level(logging.INFO, "mlm_pretrain"):
        assert train(short, RECORDS * 200)[:2] == pytest.approx(expected[:2], rel=1e-2)
    assert "the step is repeated" in caplog.text


@pytest.mark.parametrize("is_causal", [False, True])
def test_flash_attention_drops_at_the_rate_and_drops_the_same_going_back(gpu, is_causal):
    if not flash_fits(gpu, torch.bfloat16, 64):
        pytest.skip("this card has no FlashAttention")
    layout = Layout.of([64, 40]).map(lambda tensor: tensor.to(gpu))
    query, key, upstream = torch.randn(3, 104, 8, 64, device=gpu, dtype=torch.bfloat16)
    value = torch.cat([torch.eye(64), torch.eye(40, 64)])[:, None].repeat(1, 8, 1).to(query).requires_grad_()
    weights, undropped = (flash_attention(query, key, value, layout, layout, rate, is_causal) for rate in (0.25, 0.0))
    assert (weights[undropped > 0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    weights.backward(upstream)
    expected = torch.einsum("qhk,qhd->khd", weights[:64].float(), upstream[:64].float())
    torch.testing.assert_close(value.grad[:64].float(), expected, atol=0.05, rtol=0.05)
