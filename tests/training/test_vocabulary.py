"""The two tables with a row for each token: the embeddings and the head. Their gradients bypass autograd."""

import pytest
import torch

from mlm_pretrain.models.tuned import loss
from tests.causal import samples as causal
from tests.models.samples import gradient_error, make_learner, make_records, run_peer, save_peer, train


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 5e-2), ("fp16", 1e-2)])
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_small_pieces_of_an_odd_vocabulary_match_transformers(
    tmp_path, monkeypatch, family, tied, precision, tolerance
):
    monkeypatch.setattr(loss, "_CPU_PIECE", 500)
    peer, records = save_peer(tmp_path, family, vocab_size=131, tie_word_embeddings=tied), make_records([30, 21, 40, 9])
    records[0].ids[:8] = 0, 1, 7, 7, 7, 1, 0, 7  # The pad id gets nothing, and a repeated id gets the sum.
    learner = make_learner(tmp_path, recipe="stock", dropout=0.0, precision=precision, batch_size=2, grad_accum=2)
    outcome = train(learner, records)
    expected = run_peer(peer, records).loss
    expected.backward()
    assert "tuned path" in learner.forward_name
    assert outcome.loss == pytest.approx(expected.item(), rel=tolerance)
    assert gradient_error(learner.model, peer) < tolerance
    ours, theirs = learner.model.network.mlmBias.grad, peer.get_output_embeddings().bias.grad
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_an_fp32_step_allocates_nothing_of_a_tables_size(tmp_path):
    save_peer(tmp_path, vocab_size=20_000)
    learner = make_learner(tmp_path)
    prepared = learner.prepare(make_records([30, 21, 13]), 0)
    with torch.profiler.profile(profile_memory=True) as profile:
        learner.accumulate(prepared)
    table = learner.model.network.embeddings.word_embeddings.weight
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < table.nbytes


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_tables_that_a_callback_freezes_get_no_gradient(tmp_path, precision):
    save_peer(tmp_path)
    learner = make_learner(tmp_path, precision=precision)
    network = learner.model.network
    network.mlmDecoder.requires_grad_(False)
    train(learner, make_records([30, 21]))
    assert network.embeddings.word_embeddings.weight.grad is None and network.mlmBias.grad is None
    assert network.embeddings.position_embeddings.weight.grad.any()


def test_the_head_can_be_trained_alone(tmp_path):
    save_peer(tmp_path, tie_word_embeddings=False)
    learner = make_learner(tmp_path)
    learner.model.network.requires_grad_(False)
    head = learner.model.network.mlmDecoder.requires_grad_(True)
    train(learner, make_records([30, 21]))
    assert learner.buffer.gradient.count_nonzero() == head.weight.numel() + head.bias.numel()


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("table", ["embeddings.word_embeddings", "head"])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_hook_that_freezes_some_rows_is_obeyed(tmp_path, family, table, tied):
    save, records, head = (
        (save_peer, make_records, "mlmDecoder")
        if family == "bert"
        else (causal.save_peer, causal.make_records, "lm_head")
    )
    save(tmp_path, tie_word_embeddings=tied)
    learners = [make_learner(tmp_path, recipe="stock") for _ in range(2)]
    hooked, free = (learner.model.network.get_submodule(table.replace("head", head)).weight for learner in learners)
    hooked.register_hook(lambda gradient: gradient * (torch.arange(len(gradient)) >= 60)[:, None])
    for learner in learners:
        train(learner, records([30, 21]))
    assert free.grad[:60].any() and not hooked.grad[:60].any()
    torch.testing.assert_close(hooked.grad[60:], free.grad[60:])


def test_a_hook_on_the_lookup_sees_every_token(tmp_path):
    save_peer(tmp_path)
    learner, seen = make_learner(tmp_path), []
    learner.model.network.embeddings.word_embeddings.register_forward_hook(lambda *call: seen.append(len(call[2])))
    train(learner, make_records([30, 21]))
    assert seen == [51]


def test_in_bf16_a_label_that_is_nearly_sure_keeps_its_loss_and_gradient():
    torch.manual_seed(0)
    logits, labels = torch.randn(6, 100), torch.arange(6)
    logits[labels, labels] = torch.tensor([-9.0, 0, 6, 9, 12, 15])
    exact = (logits := logits.bfloat16()).double().requires_grad_()
    (expected := torch.nn.functional.cross_entropy(exact, labels, reduction="none")).sum().backward()
    torch.testing.assert_close(loss._cross_entropy_(logits, labels).double(), expected, rtol=0.01, atol=0)
    torch.testing.assert_close(logits.double(), exact.grad, rtol=0.01, atol=0)
