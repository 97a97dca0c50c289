"""A causal step computes the loss and the gradient that transformers computes, and never holds all the logits."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mlm_pretrain.models.batch import Layout
from mlm_pretrain.models.tuned import cpu, loss
from tests.causal.samples import EOS, FAMILIES, POSITIONS, VOCABULARY, gradient_error, make_records, run_peer, save_peer
from tests.models.samples import make_learner, train
from tests.training.test_meta import META, Watcher

UNEVEN = [POSITIONS, 1, 17, 5, 2]


def errors(folder, peer, lengths=UNEVEN, path="tuned path", **options):
    records = make_records(lengths)
    learner = make_learner(folder, **{"recipe": "stock", "dropout": 0.0, "batch_size": len(records)} | options)
    assert path in learner.forward_name
    outcome = train(learner, records)
    expected = run_peer(peer, records).loss
    expected.backward()
    return abs(outcome.loss / expected.item() - 1), gradient_error(learner.model, peer)


@pytest.mark.parametrize("lengths", [[POSITIONS] * 3, UNEVEN], ids=["full", "padded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradient_match_transformers(tmp_path, family, lengths):
    assert max(errors(tmp_path, save_peer(tmp_path, family), lengths)) < 1e-4


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 20, "layer_norm_epsilon": 0.1}),
        ("gpt2", {"activation_function": "relu", "vocab_size": 320}),
        ("gpt2", {"activation_function": "gelu_pytorch_tanh"}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1, "rms_norm_eps": 0.1}),
        ("llama", {"num_key_value_heads": 4, "head_dim": 12}),
    ],
    ids=str,
)
def test_other_configs_match_transformers(tmp_path, family, variant):
    assert max(errors(tmp_path, save_peer(tmp_path, family, **variant))) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_micro_batches_small_pieces_and_checkpointing_change_nothing(tmp_path, monkeypatch, family):
    monkeypatch.setattr(loss, "_CPU_PIECE", 1000)
    options = {"batch_size": 1, "grad_accum": len(UNEVEN), "activation_checkpointing": True}
    assert max(errors(tmp_path, save_peer(tmp_path, family), **options)) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 5e-2), ("fp16", 1e-2)])
def test_half_precision_differs_only_by_rounding(tmp_path, family, precision, tolerance):
    assert 1e-5 < max(errors(tmp_path, save_peer(tmp_path, family), precision=precision)) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 5e-2)])
def test_attention_that_sees_ahead_gives_way_to_the_reference(tmp_path, monkeypatch, family, precision, tolerance):
    monkeypatch.setattr(cpu, "causal_attention", cpu.block_attention)
    assert max(errors(tmp_path, save_peer(tmp_path, family), path="bert4torch's", precision=precision)) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_the_attention_for_dropout_matches_too(tmp_path, family):
    """The rate is too low to drop anything."""
    assert max(errors(tmp_path, save_peer(tmp_path, family), dropout=1e-12)) < 1e-4


def test_with_dropout_no_token_sees_a_later_one():
    layout = Layout.of([9, 20])
    query, key, value = torch.randn(3, 29, 2, 8).unbind()
    context = cpu.causal_attention(query, key, value.requires_grad_(), layout, layout, 0.3)
    context[15].sum().backward()
    assert set(value.grad.flatten(1).any(1).nonzero().flatten().tolist()) <= set(range(9, 16)) and value.grad.any()


def test_the_end_token_learns_its_embedding_though_the_config_calls_it_padding(tmp_path):
    peer = save_peer(tmp_path, "llama", pad_token_id=EOS)
    peer.model.embed_tokens.padding_idx = None  # transformers would give that row no gradient.
    assert max(errors(tmp_path, peer)) < 1e-4
    assert peer.model.embed_tokens.weight.grad[[0, EOS]].any(1).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_match_transformers(tmp_path, family):
    peer, records = save_peer(tmp_path, family), make_records(UNEVEN)
    score, expected = make_learner(tmp_path).score(records), run_peer(peer, records)
    guesses = expected.logits.argmax(-1).numpy()
    assert score["labels"] == sum(UNEVEN) - len(UNEVEN)
    assert score["loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    correct = sum((guesses[n, : len(ids) - 1] == ids[1:]).sum() for n, (ids, *_) in enumerate(records))
    assert score["accuracy"] == correct / score["labels"]


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@pytest.mark.parametrize("path", ["tuned", "reference"])
def test_neither_training_nor_scoring_makes_the_logits_of_a_whole_batch(tmp_path, monkeypatch, path):
    monkeypatch.setattr(loss, "_CPU_PIECE", 2**18)
    if path == "reference":
        monkeypatch.setattr(cpu, "causal_attention", None)
    save_peer(tmp_path, vocab_size=4000)
    learner, records = make_learner(tmp_path, batch_size=16), make_records([POSITIONS] * 16)
    with Largest() as largest:
        train(learner, records)
        learner.score(records)
    assert largest.elements < 16 * POSITIONS * 4000 / 8


@pytest.mark.parametrize("lengths", [[30, 8, 21, 13], [16] * 4], ids=["padded", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gpus_path_stays_on_the_device(tmp_path, family, lengths):
    save_peer(tmp_path, family)
    learner = make_learner(tmp_path, META, precision="bf16", batch_size=2, grad_accum=2)
    prepared = learner.prepare(make_records(lengths), 0)
    with Watcher() as watcher:
        learner.accumulate(prepared)
    assert watcher.product_types == {torch.bfloat16} and (VOCABULARY, 32) in watcher.added_to


@pytest.mark.soak
def test_the_compiled_path_matches_transformers(tmp_path):
    torch.compiler.reset()
    assert max(errors(tmp_path, save_peer(tmp_path, "llama"), path="compiled", compile=True)) < 1e-4
