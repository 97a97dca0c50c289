import copy
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from mlm_pretrain.text.records import Record
from tests.models.samples import (
    gradient_error,
    make_learner,
    make_records,
    run_peer,
    same_tensors,
    save_peer,
    train,
    weights_of,
)

RECORDS = make_records([30, 8, 21, 13, 40, 5, 17])


@pytest.fixture
def peer(tmp_path):
    return save_peer(tmp_path)


def unlabelled(records):
    return [Record(record.ids, np.zeros_like(record.labels)) for record in records]


def everything(learner):
    return weights_of(learner.model) | copy.deepcopy(learner.state_tensors())


@pytest.mark.parametrize(("batch_size", "grad_accum"), [(7, 16), (28, 4), (112, 1)])
def test_any_cut_gives_the_gradient_of_one_batch_of_112(tmp_path, peer, batch_size, grad_accum):
    records = make_records(np.random.default_rng(0).integers(3, 41, 112))
    records[7:15] = unlabelled(records[7:15])  # More than a micro-batch of 7.
    learner = make_learner(tmp_path, recipe="stock", dropout=0.0, batch_size=batch_size, grad_accum=grad_accum)
    outcome = train(learner, records)
    expected = run_peer(peer, records).loss
    expected.backward()
    assert "tuned path" in learner.describe()
    assert outcome.loss == pytest.approx(expected.item(), rel=1e-5)
    assert gradient_error(learner.model, peer) < 1e-4


def test_a_short_step_has_its_share_of_the_gradient_and_a_true_loss(tmp_path, peer):
    learner = make_learner(tmp_path, recipe="stock", dropout=0.0, grad_accum=4)
    outcome = train(learner, RECORDS)
    expected = run_peer(peer, RECORDS).loss
    (expected / 4).backward()
    assert outcome.loss == pytest.approx(expected.item(), rel=1e-5)
    assert gradient_error(learner.model, peer) < 1e-4


@pytest.mark.parametrize(
    ("recipe", "optimizer", "clip"),
    [
        ("default", lambda groups: torch.optim.AdamW(groups, 1e-2, betas=(0.9, 0.98), eps=1e-6), 1.0),
        ("stock", lambda groups: torch.optim.Adam(groups, 1e-2), math.inf),
    ],
)
def test_steps_follow_a_plain_transformers_loop(tmp_path, peer, recipe, optimizer, clip):
    learner = make_learner(tmp_path, recipe=recipe, dropout=0.0, weight_decay=0.3)
    exempt = {name: "bias" in name or "LayerNorm" in name for name, _ in peer.named_parameters()}
    plain = optimizer(
        {"params": [p for name, p in peer.named_parameters() if exempt[name] == spared], "weight_decay": decay}
        for spared, decay in ((False, 0.3), (True, 0.0))
    )
    for step in range(6):
        records = make_records([30, 8, 21, 13, 40, 5, 17], seed=step)
        plain.zero_grad()
        loss = run_peer(peer, records).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), clip)
        plain.step()
        assert train(learner, records, lr=1e-2)[:3] == pytest.approx((loss.item(), norm.item(), True), rel=1e-4)


def test_a_step_without_labels_changes_nothing(tmp_path, peer):
    learner = make_learner(tmp_path)
    train(learner, RECORDS)
    before = everything(learner)
    assert train(learner, unlabelled(RECORDS)) == (None, None, True, [0.0] * 7, {}, False)
    assert same_tensors(everything(learner), before)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("recipe", ["default", "stock", "fast"])
@pytest.mark.parametrize("broken", ["loss", "gradient"])
def test_what_is_not_finite_never_reaches_the_weights(tmp_path, peer, broken, recipe, precision):
    learner, undisturbed = (make_learner(tmp_path, recipe=recipe, precision=precision) for _ in range(2))
    train(learner, RECORDS)
    before, network = everything(learner), learner.model.network
    if broken == "loss":
        hook = network.embeddings.layerNorm.register_forward_hook(lambda module, inputs, output: output * math.nan)
    else:
        hook = network.mlmDense.weight.register_hook(lambda gradient: gradient * math.inf)
    outcome = train(learner, RECORDS, 7)
    assert not outcome.finite
    assert math.isfinite(outcome.loss) == (broken == "gradient")
    assert same_tensors(everything(learner), before)

    hook.remove()
    train(undisturbed, RECORDS)
    assert train(learner, RECORDS, 14) == train(undisturbed, RECORDS, 14)
    assert same_tensors(everything(learner), everything(undisturbed))


def test_an_fp16_overflow_redoes_the_step_at_a_lower_scale(tmp_path, peer):
    learner = make_learner(tmp_path, recipe="stock", precision="fp16", dropout=0.0)
    learner.load_state_tensors({"loss_scale": torch.tensor([2.0**30, 0])})
    assert train(learner, RECORDS).finite
    run_peer(peer, RECORDS).loss.backward()
    assert gradient_error(learner.model, peer) < 1e-2
    assert 2**8 < learner.state_tensors()["loss_scale"][0] < 2**24


def test_the_fp16_scale_grows_after_many_good_steps(tmp_path, peer):
    learner = make_learner(tmp_path, precision="fp16")
    learner.load_state_tensors({"loss_scale": torch.tensor([64.0, 1998])})
    for expected in (64, 128, 128):
        train(learner, RECORDS)
        assert learner.state_tensors()["loss_scale"][0] == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("recipe", ["default", "stock", "fast"])
def test_a_resumed_learner_continues_bit_for_bit_with_dropout(tmp_path, peer, recipe, precision):
    first, second = (
        make_learner(tmp_path, recipe=recipe, precision=precision, dropout=0.2, batch_size=4, grad_accum=2)
        for _ in range(2)
    )
    for position in (0, 8):
        train(first, RECORDS, position)
    second.model.network.load_state_dict(weights_of(first.model))
    second.load_state_tensors(load(save(first.state_tensors())))
    for position in (16, 24):
        assert train(first, RECORDS, position) == train(second, RECORDS, position)
    assert same_tensors(everything(first), everything(second))


def test_dropout_follows_the_seed_and_the_position_alone(tmp_path, peer):
    def loss(seed, position):
        return train(make_learner(tmp_path, seed=seed), RECORDS, position).loss

    assert loss(0, 7) == loss(0, 7)
    assert len({loss(0, 7), loss(0, 14), loss(1, 7), loss(7, 0)}) == 4


def test_activation_checkpointing_keeps_less_and_gives_the_same_step(tmp_path, peer):
    def run(checkpointing):
        learner, kept = make_learner(tmp_path, activation_checkpointing=checkpointing), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
            train(learner, RECORDS)
        return sum(kept), learner.buffer.gradient

    (plain_bytes, plain), (checkpointed_bytes, checkpointed) = run(False), run(True)
    assert checkpointed_bytes < plain_bytes / 2
    assert torch.equal(plain, checkpointed)


def test_a_callback_may_clear_the_gradients_or_leave_the_model_in_evaluation_mode(tmp_path, peer):
    learner, undisturbed = make_learner(tmp_path), make_learner(tmp_path)
    for position in (0, 7):
        learner.optimizer.zero_grad()
        learner.model.network.eval()
        assert train(learner, RECORDS, position) == train(undisturbed, RECORDS, position)
    assert same_tensors(everything(learner), everything(undisturbed))


def test_each_record_gets_its_own_loss_in_its_slot(tmp_path, peer):
    learner = make_learner(tmp_path, dropout=0.0, batch_size=2, grad_accum=5)
    records = [*RECORDS[:2], *unlabelled(RECORDS[2:3]), *RECORDS[3:]]
    expected = [run_peer(peer, [r]).loss.item() * np.count_nonzero(r.labels) if r.labels.any() else 0 for r in records]
    assert train(learner, records, lr=0).record_losses == pytest.approx(expected, rel=1e-5)
    learner.accumulate(learner.prepare(records, 0, first_slot=2))
    assert learner.buffer.whole[-10:].tolist() == pytest.approx([0, 0, *expected, 0], rel=1e-5)


def test_scoring_matches_transformers_and_leaves_training_alone(tmp_path, peer):
    records = make_records([30, 8, 21, 13, 40])
    for record in records[:2]:  # Some labels that the model gets right.
        record.labels[:] = run_peer(peer, [record]).logits[0].argmax(-1).numpy() * (record.labels > 0)
    output = run_peer(peer, records)
    labels = sum(np.count_nonzero(record.labels) for record in records)
    best = output.logits.argmax(-1).numpy()
    correct = sum(
        ((row[: len(r.ids)] == r.labels) & (r.labels > 0)).sum() for row, r in zip(best, records, strict=True)
    )
    assert 0 < correct < labels

    learner, undisturbed = (make_learner(tmp_path, precision="bf16", batch_size=2, grad_accum=4) for _ in range(2))
    score = learner.score(records + unlabelled(RECORDS))
    expected = {"loss": output.loss.item(), "perplexity": output.loss.exp().item(), "accuracy": correct / labels}
    assert score == pytest.approx(expected | {"labels": labels}, rel=1e-5)
    assert train(learner, RECORDS) == train(undisturbed, RECORDS)
