"""The CPU's own dropout and attention, against their definitions."""

import pytest
import torch

from mlm_pretrain.hardware.cpu import multiply_with_onednn
from mlm_pretrain.models.batch import Layout
from mlm_pretrain.models.tuned import cpu


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5])
def test_dropout_drops_at_the_rate_independently_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    draws = torch.stack([cpu.dropout(torch.ones(2001), rate) for _ in range(2000)])
    dropped = (draws == 0).float()
    assert dropped.mean().item() == pytest.approx(rate, abs=5e-4)
    assert draws.mean().item() == pytest.approx(1, abs=1e-3)
    for together in (dropped[1:] * dropped[:-1], dropped[:, 1:] * dropped[:, :-1]):
        assert together.mean().item() == pytest.approx(rate**2, abs=1e-3)


@pytest.mark.parametrize("records_in_a_block", [1, 2, 3])
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_attention_has_the_gradient_of_its_own_output(rate, records_in_a_block, monkeypatch):
    monkeypatch.setattr(cpu, "_SCORES_IN_CACHE", records_in_a_block * 2 * 5**2)
    queries, keys = Layout.of([2, 1, 3]), Layout.of([5, 1, 4])
    inputs = [torch.randn(rows, 2, 3, dtype=torch.float64, requires_grad=True) for rows in (6, 10, 10)]

    def attend(*inputs):
        torch.manual_seed(0)
        return cpu.block_attention(*inputs, queries, keys, rate)

    assert torch.autograd.gradcheck(attend, inputs)


def test_attention_in_several_blocks_drops_probabilities_and_scales_the_rest():
    torch.manual_seed(0)
    lengths = [400, 333, 150, 399]
    layout = Layout.of(lengths)
    query, key = torch.randn(2, sum(lengths), 2, 400)
    value = torch.cat([torch.eye(length, 400) for length in lengths])[:, None].repeat(1, 2, 1)  # Shows the weights.
    found = cpu.block_attention(query, key, value, layout, layout, 0.25)
    for q, k, weights in zip(query.split(lengths), key.split(lengths), found.split(lengths), strict=True):
        expected = (torch.einsum("qhd,khd->qhk", q, k) / 20).softmax(-1)
        weights = weights[..., : len(k)]
        assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
        torch.testing.assert_close(weights, (weights != 0) * expected / 0.75)


def test_fp32_products_keep_their_precision_on_onednn():
    multiply_with_onednn()
    torch.manual_seed(0)
    for shape in ((700, 300), (6, 200, 64)):
        a, b = torch.randn(2, *shape)
        assert (a @ b.mT - a.double() @ b.double().mT).abs().max() < 1e-3  # With bf16 inputs it is 0.1.
