"""The two tables with a row for each token: the embeddings and the head. Their gradients bypass autograd."""

import pytest
import torch

from mlm_pretrain.training import loss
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
    assert "tuned path" in learner.path
    assert outcome.loss == pytest.approx(expected.item(), rel=tolerance)
    assert gradient_error(learner.model, peer) < tolerance
    ours, theirs = learner.model.network.mlmBias.grad, peer.get_output_embeddings().bias.grad
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_a_step_allocates_nothing_of_a_tables_size(tmp_path):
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
    assert not network.embeddings.word_embeddings.weight.grad.any() and not network.mlmBias.grad.any()
    assert network.embeddings.position_embeddings.weight.grad.any()
