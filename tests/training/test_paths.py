"""What the tuned path saves, and the check that guards it."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

from mlm_pretrain.models import cpu
from tests.models.samples import VOCABULARY, gradient_error, make_learner, make_records, run_peer, save_peer, train

RECORDS = make_records([30, 8, 21, 13, 40, 5, 17])
attend = cpu.block_attention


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
    assert learner.score(RECORDS).labels
    assert_trains_correctly(learner, peer)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_sound_tuned_path_is_accepted_in_silence(tmp_path, caplog, precision):
    save_peer(tmp_path)
    assert f"{precision}, tuned path" in make_learner(tmp_path, precision=precision).describe()
    assert not caplog.records


def test_outside_attention_nothing_is_multiplied_for_padding_or_for_logits_without_a_label(tmp_path):
    save_peer(tmp_path, num_hidden_layers=3)
    learner = make_learner(tmp_path)
    with FlopCounterMode(display=False) as counter:
        learner.accumulate(learner.prepare(RECORDS, 0))
    counts = counter.get_flop_counts()["Global"]
    tokens, labels = sum(len(r.ids) for r in RECORDS), sum((r.labels > 0).sum() for r in RECORDS)
    keys_and_values, rest, head = 2 * 32 * 32, 2 * 32 * 32 + 2 * 32 * 48, 32 * 32 + 32 * VOCABULARY
    needed = tokens * (3 * keys_and_values + 2 * rest) + labels * (rest + head)
    assert counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm] == 6 * needed


def test_new_lengths_cause_no_new_compilation(tmp_path, monkeypatch):
    save_peer(tmp_path, num_hidden_layers=3)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    learner = make_learner(tmp_path, compile=True)
    assert "compiled tuned path" in learner.describe()
    train(learner, RECORDS)
    compiled = counter.frame_count
    for lengths in ([40] * 7, [9, 33], [25, 26, 27, 12, 39], [32]):
        assert train(learner, make_records(lengths, seed=3)).finite
    assert counter.frame_count == compiled > 0


def test_without_a_compiler_the_tuned_path_runs_uncompiled(tmp_path, monkeypatch, caplog):
    save_peer(tmp_path)
    monkeypatch.setattr(torch, "compile", lambda function, **options: missing_kernel)
    learner = make_learner(tmp_path, compile=True)
    assert "compiled tuned path with blockwise attention fails" in caplog.text
    assert learner.path == "tuned path with blockwise attention"


@pytest.mark.slow
def test_the_compiled_path_matches_transformers(tmp_path):
    peer = save_peer(tmp_path)
    torch.compiler.reset()
    learner = make_learner(tmp_path, recipe="stock", dropout=0.0, compile=True)
    assert "compiled" in learner.path
    assert_trains_correctly(learner, peer)
