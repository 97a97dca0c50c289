"""Filling a small batch up to a round size changes neither its losses nor its gradient, and makes shapes repeat."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mlm_pretrain.models.tuned.round_sizes import rounded_up
from tests.causal import samples as causal
from tests.models import encoders
from tests.models.samples import make_learner, make_records, save_peer


def test_rounding_leaves_few_sizes_and_adds_less_than_a_quarter():
    rounded = {size: rounded_up(size) for size in range(1, 2**13)}
    assert all(size <= larger < 1.25 * size for size, larger in rounded.items())
    assert len(set(rounded.values())) <= 4 * 13


def model_and_records(folder, family):
    if family in causal.FAMILIES:
        causal.save_peer(folder, family)
        return causal.make_records
    (encoders.save_encoder if family in encoders.ENCODERS else save_peer)(folder, family)
    return make_records


@pytest.mark.parametrize("lengths", [[2], [30, 8, 21, 13, 40, 5, 17], [2, 9, 3] * 37], ids=["one", "few", "many"])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert", *causal.FAMILIES])
def test_the_fillers_weigh_nothing(tmp_path, family, lengths):
    """In fp32, where a filler's least influence would show."""
    records = model_and_records(tmp_path, family)(lengths)
    learner = make_learner(tmp_path, dropout=0.0, batch_size=len(records))
    learner.accumulate(prepared := learner.prepare(records, 0))
    gradient, losses, forward = learner.buffer.gradient.clone(), learner.buffer.losses.clone(), learner._forward
    forward._rounds_sizes = True
    learner.accumulate(prepared)
    torch.testing.assert_close(learner.buffer.losses, losses)
    assert (learner.buffer.gradient - gradient).norm() < 1e-5 * gradient.norm()


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            self.shapes.add(tuple(one.shape for one in args))
        return operation(*args, **kwargs or {})


def test_in_bf16_the_shapes_of_products_soon_stop_being_new(tmp_path):
    save_peer(tmp_path)
    learner, rng, counts = make_learner(tmp_path, precision="bf16", batch_size=60), np.random.default_rng(0), []
    with Products() as products:
        for seed in range(40):
            learner.accumulate(learner.prepare(make_records(rng.integers(5, 30, rng.integers(55, 60)), seed), 0))
            counts.append(len(products.shapes))
    assert counts[-1] - counts[19] < counts[0], "twenty more steps bring fewer new shapes than one step has"


def test_only_a_hook_ends_the_filling_and_it_sees_the_real_tokens(tmp_path):
    save_peer(tmp_path)
    learner, seen = make_learner(tmp_path, precision="bf16"), []

    def rows_in_products():
        learner.check_hooks()
        with Products() as products:
            learner.accumulate(learner.prepare(make_records([30, 8, 23]), 0))
        return {shape[0] for shapes in products.shapes for shape in shapes}

    assert 61 not in rows_in_products()
    learner.model.network.embeddings.layerNorm.register_forward_hook(lambda module, inputs, out: seen.append(len(out)))
    assert 61 in rows_in_products() and seen == [61]
