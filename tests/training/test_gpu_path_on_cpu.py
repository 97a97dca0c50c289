"""The values of the GPU's path: stacked weights that are cast once a step, and a stand-in for Flash's kernel."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from mlm_pretrain.models import forward_choice
from mlm_pretrain.models.tuned import attention
from mlm_pretrain.models.tuned.weights import WorkingWeights
from tests.causal import samples as causal
from tests.models import encoders
from tests.models import samples as masked
from tests.models.samples import make_learner, train

LENGTHS = [30, 8, 21, 13, 40, 5]
ENCODERS = SimpleNamespace(
    **vars(masked) | {"save_peer": encoders.save_encoder, "gradient_error": encoders.gradient_error}
)
FAMILIES = {"bert": masked, "distilbert": ENCODERS, "modernbert": ENCODERS, "gpt2": causal, "llama": causal}


def attend(query, key, value, q_bounds, k_bounds, longest_query, longest_key, rate, is_causal, window):
    queries, keys = (bounds.diff().tolist() for bounds in (q_bounds, k_bounds))
    assert (max(queries), max(keys)) == (longest_query, longest_key) and query.stride(-1) == 1
    records = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
    heads = ([rows.transpose(0, 1) for rows in record] for record in records)

    def of_record(q, k, v):
        near = None if window is None else torch.ones(q.shape[1], k.shape[1]).tril(window).triu(-window).bool()
        return F.scaled_dot_product_attention(q, k, v, near, rate, is_causal).transpose(0, 1)

    with torch.random.fork_rng():  # The backward pass draws the same.
        torch.manual_seed(0)
        return torch.cat([of_record(*one) for one in heads])


@pytest.fixture
def flash():
    """torch's own operator and derivative, with kernels for the CPU. Yields the rates that they were given."""
    rates = []

    def forward(*call, window_size_left=None, window_size_right=None):
        assert window_size_left == window_size_right
        rates.append(call[7])
        return attend(*call[:9], window_size_left), *(torch.empty(0) for _ in range(4))

    def backward(upstream, query, key, value, out, sums, *call, window_size_left=None, **_):
        with torch._C._PreserveDispatchKeyGuard():  # A kernel is called with autograd off.
            torch._C._dispatch_tls_set_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality, False)
            inputs = tuple(rows.detach() for rows in (query, key, value))
            return torch.autograd.functional.vjp(
                lambda *rows: attend(*rows, *call[:6], window_size_left), inputs, upstream
            )[1]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield rates


@pytest.fixture(autouse=True)
def the_gpus_candidates(monkeypatch):
    candidates = forward_choice._tuned
    monkeypatch.setattr(
        forward_choice, "_tuned", lambda model, _, *a, **k: candidates(model, torch.device("meta"), *a, **k)
    )


def learner_and_error(folder, family, **options):
    """The rate of dropout is too low to drop anything. The second step shows whether stale weights are used."""
    samples = FAMILIES[family]
    peer, records = samples.save_peer(folder, family), samples.make_records(LENGTHS)
    learner = make_learner(folder, recipe="stock", dropout=1e-12, batch_size=2, grad_accum=3, **options)
    weights = masked.weights_of(learner.model)
    learner.model.network.load_state_dict({name: tensor / 2 for name, tensor in weights.items()})
    train(learner, records)
    learner.model.network.load_state_dict(weights)
    train(learner, records)
    samples.run_peer(peer, records).loss.backward()
    return learner, samples.gradient_error(learner.model, peer)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2), ("bf16", 5e-2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_matches_transformers(tmp_path, flash, family, precision, tolerance):
    learner, error = learner_and_error(tmp_path, family, precision=precision)
    assert "tuned path" in learner.forward_name and error < tolerance
    assert ("variable-length" in learner.forward_name) == (1e-12 in flash) == (precision != "fp32")


@pytest.mark.parametrize(("family", "fall_back"), [("bert", "padded"), ("modernbert", "padded"), ("gpt2", "causal")])
def test_without_the_private_kernel_attention_is_padded(tmp_path, caplog, family, fall_back):
    learner, error = learner_and_error(tmp_path, family, precision="bf16")
    assert "variable-length attention fails" in caplog.text
    assert learner.forward_name == f"tuned path with {fall_back} attention" and error < 5e-2


def test_a_private_kernel_whose_arguments_have_changed_is_not_used(tmp_path, flash, monkeypatch, caplog):
    def swapped(query, key, value, *rest):
        return attention.flash_attention(query, value, key, *rest)

    monkeypatch.setattr("mlm_pretrain.models.families.bert.flash_attention", swapped)
    learner, error = learner_and_error(tmp_path, "bert", precision="bf16")
    assert "differs from bert4torch" in caplog.text and "padded" in learner.forward_name and error < 5e-2


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize("fault", ["keeps at the rate", "drops others going back"])
def test_a_private_kernel_whose_dropout_is_wrong_is_not_used(tmp_path, flash, monkeypatch, caplog, family, fault):
    sound, calls = attend, itertools.count()

    def wrong(*call):
        rate = call[7] and (1 - call[7] if fault == "keeps at the rate" else call[7])
        if fault == "drops others going back":
            monkeypatch.setattr(torch, "manual_seed", lambda _: torch.default_generator.manual_seed(next(calls)))
        return sound(*call[:7], rate, *call[8:])

    FAMILIES[family].save_peer(tmp_path, family)
    monkeypatch.setitem(globals(), "attend", wrong)
    assert "variable-length" not in make_learner(tmp_path, precision="bf16").forward_name
    assert "its dropout is wrong" in caplog.text


def test_biases_that_get_no_gradient_are_found(tmp_path, flash, monkeypatch):
    monkeypatch.setattr(WorkingWeights, "pass_on_biases", lambda self: None)
    learner, error = learner_and_error(tmp_path, "bert", precision="fp32")
    assert learner.forward_name == "bert4torch's forward pass" and error < 1e-4


def test_one_of_a_stack_can_be_frozen_or_hooked(tmp_path, flash):
    masked.save_peer(tmp_path)
    changed, plain = (make_learner(tmp_path, recipe="stock", precision="bf16") for _ in range(2))
    first, second = (layer.multiHeadAttention for layer in changed.model.network.encoderLayer)
    first.q.requires_grad_(False)
    second.v.weight.register_hook(lambda gradient: 2 * gradient)
    for learner in (changed, plain):
        train(learner, masked.make_records(LENGTHS))
    as_first, as_second = (layer.multiHeadAttention for layer in plain.model.network.encoderLayer)
    assert first.q.weight.grad is None and first.q.bias.grad is None
    assert first.v.weight.grad.equal(as_first.v.weight.grad) and first.v.bias.grad.equal(as_first.v.bias.grad)
    assert second.v.weight.grad.equal(2 * as_second.v.weight.grad)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize(
    ("family", "precision"), [*itertools.product(["bert", "modernbert", "llama"], ["fp32", "bf16"])]
)
def test_a_layers_gradient_is_final_when_the_ranks_are_told_and_the_lower_ones_are_not(
    tmp_path, flash, family, precision, checkpointing
):
    FAMILIES[family].save_peer(tmp_path, family, num_hidden_layers=3)
    options = {"precision": precision, "activation_checkpointing": checkpointing}
    learner, seen = make_learner(tmp_path, batch_size=3, grad_accum=2, **options), []
    pieces = learner.buffer.in_order_of_completion(learner.model.layers)
    prepared = learner.prepare(FAMILIES[family].make_records(LENGTHS), 0)
    learner._attempt(prepared, on_layer_done=lambda: seen.append([piece.clone() for piece in pieces]))
    final = [[then.equal(now) for then, now in zip(call, pieces, strict=True)][:3] for call in seen]
    assert final == [[True, False, False], [True, True, False], [True, True, True]]
    assert sum(map(len, pieces)) == len(learner.buffer.whole)
