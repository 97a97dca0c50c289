"""What the tuned path saves, and the check that guards it."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

from mlm_pretrain.models.forward_choice import choose_forward
from mlm_pretrain.models.tuned import cpu, embedding, loss
from mlm_pretrain.objectives import build_objective
from mlm_pretrain.objectives.scoring import evaluate_on
from tests.models.samples import (
    CPU,
    VOCABULARY,
    gradient_error,
    make_learner,
    make_records,
    run_peer,
    save_peer,
    start,
    train,
    write_vocabulary,
)

RECORDS = make_records([30, 8, 21, 13, 40, 5, 17])
attend, cross_entropy_ = cpu.block_attention, loss._cross_entropy_


def wrong_values(query, *rest):
    return attend(query * 2, *rest)


def wrong_gradient(query, key, value, *rest):
    return attend(query, key, value.detach(), *rest)


def not_a_number(*arguments):
    return attend(*arguments) * torch.nan


def missing_kernel(*arguments):
    raise NotImplementedError("no kernel for this device")


def assert_trains_correctly(learner, peer):
    train(learner, RECORDS)
    run_peer(peer, RECORDS).loss.backward()
    assert gradient_error(learner.model, peer) < (1e-4 if learner.precision == "fp32" else 5e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", [wrong_values, wrong_gradient, not_a_number, missing_kernel])
def test_a_tuned_path_that_is_wrong_here_gives_way_to_the_reference(tmp_path, monkeypatch, caplog, fault, precision):
    peer = save_peer(tmp_path)
    monkeypatch.setattr(cpu, "block_attention", fault)
    learner = make_learner(tmp_path, recipe="stock", dropout=0.0, precision=precision)
    assert "uses the reference" in caplog.text
    assert learner.describe().endswith("bert4torch's forward pass")
    assert learner.score(RECORDS)["labels"]
    assert_trains_correctly(learner, peer)


def blind_queries(query, *rest):
    return attend(query * 0, *rest)


def no_gradient_for_keys(query, key, *rest):
    return attend(query, key.detach(), *rest)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("attention", [attend, wrong_values, blind_queries, no_gradient_for_keys])
def test_wrong_attention_is_found_in_a_new_model_though_its_logits_hardly_depend_on_it(
    tmp_path, monkeypatch, attention, precision
):
    monkeypatch.setattr(cpu, "block_attention", attention)
    learner = make_learner("tiny", tokenizer=str(write_vocabulary(tmp_path)), precision=precision)
    assert ("tuned path" in learner.forward_name) == (attention is attend)


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [
        (loss, "_cross_entropy_", lambda logits, labels: cross_entropy_(logits, labels) * 2),
        (loss, "_cross_entropy_", lambda logits, labels: (cross_entropy_(logits, labels), logits.mul_(2))[0]),
        (loss, "gradient_of", torch.zeros_like),
        (embedding, "gradient_of", torch.zeros_like),
    ],
    ids=["loss", "its gradient", "the head's gradient", "the lookup's gradient"],
)
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_a_fault_at_either_end_of_the_network_is_found_too(tmp_path, monkeypatch, module, name, fault, tied):
    peer = save_peer(tmp_path, tie_word_embeddings=tied)
    monkeypatch.setattr(module, name, fault)
    learner = make_learner(tmp_path, recipe="stock", dropout=0.0)
    assert learner.forward_name == "bert4torch's forward pass"
    assert_trains_correctly(learner, peer)


@pytest.mark.parametrize("fault", [missing_kernel, lambda hidden, rate: hidden * torch.nan], ids=["missing", "NaN"])
def test_a_fault_that_only_dropout_meets_is_found_before_the_first_step(tmp_path, monkeypatch, caplog, fault):
    save_peer(tmp_path)
    monkeypatch.setattr(cpu, "dropout", fault)
    assert "tuned path" in make_learner(tmp_path, dropout=0.0).forward_name
    assert train(make_learner(tmp_path, dropout=0.1), RECORDS).finite
    assert "uses the reference" in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_sound_tuned_path_is_accepted_in_silence(tmp_path, caplog, precision):
    save_peer(tmp_path)
    assert f"{precision}, tuned path" in make_learner(tmp_path, precision=precision).describe()
    assert not caplog.records


def test_outside_attention_nothing_is_multiplied_for_padding_or_for_logits_without_a_label(tmp_path):
    save_peer(tmp_path, num_hidden_layers=3)
    learner = make_learner(tmp_path)
    in_place = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * a[0] * a[1] * b[1]}  # torch leaves it out.
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        learner.accumulate(learner.prepare(RECORDS, 0))
    counts = counter.get_flop_counts()["Global"]
    tokens, labels = sum(len(r.ids) for r in RECORDS), sum((r.labels > 0).sum() for r in RECORDS)
    keys_and_values, rest, head = 2 * 32 * 32, 2 * 32 * 32 + 2 * 32 * 48, 32 * 32 + 32 * VOCABULARY
    needed = tokens * (3 * keys_and_values + 2 * rest) + labels * (rest + head)
    products = counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm] + counts[torch.ops.aten.addmm_]
    assert products == 6 * needed + 2 * labels * VOCABULARY  # The gradient of the head's bias is a product too.


@pytest.mark.slow
def test_new_lengths_cause_no_new_compilation(tmp_path, monkeypatch):
    save_peer(tmp_path, num_hidden_layers=3)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    learner = make_learner(tmp_path, compile=True)
    assert "compiled tuned path" in learner.describe()
    compiled = counter.frame_count  # The check at start-up has met all that training will.
    for lengths in ([30, 8, 21], [40] * 7, [9, 33], [25, 26, 27, 12, 39], [32]):
        assert train(learner, make_records(lengths, seed=3)).finite
    assert counter.frame_count == compiled > 0


def test_without_a_compiler_the_tuned_path_runs_uncompiled(tmp_path, monkeypatch, caplog):
    save_peer(tmp_path)
    monkeypatch.setattr(torch, "compile", lambda function, **options: missing_kernel)
    learner = make_learner(tmp_path, compile=True)
    assert "compiled tuned path with blockwise attention fails" in caplog.text
    assert learner.forward_name == "tuned path with blockwise attention"


@pytest.mark.slow
def test_the_compiled_path_matches_transformers(tmp_path):
    peer = save_peer(tmp_path)
    torch.compiler.reset()
    learner = make_learner(tmp_path, recipe="stock", dropout=0.0, compile=True)
    assert "compiled" in learner.forward_name
    assert_trains_correctly(learner, peer)


def test_the_check_runs_the_reference_once_and_the_tuned_path_once_without_dropout(tmp_path):
    save_peer(tmp_path)
    model, modes = start(tmp_path), []
    model.network.mlmLayerNorm.register_forward_hook(lambda module, *_: modes.append(module.training))
    assert "tuned path" in choose_forward(model, CPU, torch.float32, None)[0]
    assert sorted(modes) == [False, False, True]


@pytest.mark.parametrize("attention", [attend, wrong_values])
def test_a_model_that_is_only_scored_is_checked_and_gets_no_gradient(tmp_path, monkeypatch, attention):
    monkeypatch.setattr(cpu, "block_attention", attention)
    peer = save_peer(tmp_path, intermediate_size=2000, vocab_size=2000)
    model, records = start(tmp_path), make_records([9, 5])
    with torch.profiler.profile(profile_memory=True) as profile:
        scores = evaluate_on(CPU, build_objective(model), records)
    assert scores["loss"] == pytest.approx(run_peer(peer, records).loss.item(), rel=1e-5)
    assert not any("backward" in event.name.lower() for event in profile.events())
    weights = sum(parameter.nbytes for parameter in model.network.parameters())
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < weights / 2
