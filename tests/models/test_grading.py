"""Loss and accuracy from slices of the logits, against torch's own on all of them."""

import pytest
import torch
import torch.nn.functional as F

from mlm_pretrain.models.grading import graded
from mlm_pretrain.models.tuned.loss import by_vocabulary


def expected(logits, labels):
    return [F.cross_entropy(logits.double(), labels, reduction="sum").item(), (logits.argmax(1) == labels).sum().item()]


@pytest.mark.parametrize("scale", [0.01, 1, 300])
@pytest.mark.parametrize("size", [1, 7, 49, 50])
def test_any_slices_give_the_loss_and_the_accuracy(size, scale):
    logits = scale * torch.randn(100, 50, generator=torch.Generator().manual_seed(0))
    labels = torch.cat([torch.arange(50), logits[50:].argmax(1)])
    assert graded(logits.clone().split(size, 1), labels).tolist() == pytest.approx(expected(logits, labels), rel=1e-6)


def test_a_model_that_prefers_no_token_is_never_right():
    assert graded(torch.zeros(3, 8).split(4, 1), torch.tensor([0, 3, 7]))[1] == 0


@pytest.mark.parametrize("columns", [[0], [2], [6], [4, 5, 6, 7]])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_logits_that_are_not_finite_count_as_in_torch(columns, value):
    logits, labels = torch.arange(8.0)[None].index_fill(1, torch.tensor(columns), value), torch.tensor([2])
    loss = expected(logits, labels)[0]
    assert graded(logits.split(4, 1), labels)[0].item() == pytest.approx(loss, nan_ok=True)


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_a_large_heads_slices_are_its_logits(bias):
    head, hidden = torch.nn.Linear(8, 9001, bias), torch.randn(300, 8)
    slices = [*by_vocabulary(hidden, head)]
    assert len(slices) == 3
    torch.testing.assert_close(torch.cat(slices, 1), head(hidden))
