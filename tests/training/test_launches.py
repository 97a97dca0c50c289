"""What BERT-base asks of a GPU, counted on the meta device."""

import logging
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mlm_pretrain.config.recipes import resolve
from mlm_pretrain.config.train import DeviceSettings, OptimizingSettings
from mlm_pretrain.objectives import build_objective
from mlm_pretrain.text.records import Record
from mlm_pretrain.training.step import Learner, LearnerSettings
from tests.models.samples import start, write_vocabulary
from tests.training.test_meta import META

VOCABULARY = 21_128
RESTING = 5 * 4 * 103e6  # bytes of weights, their gradient, their average and Adam's two moments


class Card(TorchDispatchMode):
    """Counts all operations but views, and raises as a card of that many GB would."""

    def __init__(self, gigabytes=80):
        super().__init__()
        self.launches, self.free = Counter(), gigabytes * 1e9 - RESTING

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.launches[operation.overloadpacket.__name__] += 1
            for tensor in () if operation._schema.is_mutable else filter(torch.is_tensor, tree_leaves(result)):
                self._take(storage := tensor.untyped_storage(), storage.nbytes())
        return result

    def _take(self, storage, size):
        if size > self.free:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.free -= size
        weakref.finalize(storage, lambda: setattr(self, "free", self.free + size))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    vocabulary = write_vocabulary(tmp_path_factory.mktemp("base"), size=VOCABULARY)
    with META:
        return start("base", tokenizer=str(vocabulary))


@pytest.fixture(autouse=True)
def dropout_is_one_kernel(monkeypatch):
    """As on CUDA. Elsewhere torch spells it out."""
    monkeypatch.setattr(torch, "dropout", lambda *call: torch.native_dropout(*call)[0])
    monkeypatch.setattr(F._VF, "dropout", torch.dropout, raising=False)


def step_of(base, lengths, **hardware):
    optimizing = resolve(OptimizingSettings(), False, 768)
    learner = Learner(
        build_objective(base), LearnerSettings(optimizing, DeviceSettings(precision="bf16", **hardware)), META
    )
    rng = np.random.default_rng(0)
    records = [Record(rng.integers(5, VOCABULARY, n), 9 * (rng.permutation(n) < 0.15 * n)) for n in lengths]
    return learner, learner.prepare(records, 0)


def launches(learner, prepared, gigabytes=80):
    with Card(gigabytes) as card:
        learner.accumulate(prepared)
    return card.launches


def test_a_micro_batch_of_seven_takes_700_launches_at_most(base):
    lengths = [512, 308, 400, 511, 350, 477, 431]
    each = launches(*step_of(base, lengths * 2, micro_batch_tokens=None)) - launches(*step_of(base, lengths))
    assert each["_flash_attention_forward"] == each["_flash_attention_backward"] == 12
    assert each["native_dropout"] == 25 and each.total() <= 700
    assert each["copy_"] == 0, "the head is aligned once a step"


def test_a_default_step_on_80_gb_is_one_micro_batch_and_takes_2000_launches_at_most(base):
    learner, prepared = step_of(base, [512] * 112, micro_batch_tokens="auto")
    with Card(80) as card:
        learner.accumulate(prepared)
        learner.clip()
    assert card.launches["_flash_attention_forward"] == 12
    # Fused AdamW does not run here. It cannot take more than a launch for each parameter and one for its count.
    assert card.launches.total() + 2 * len(list(base.network.parameters())) <= 2000


def test_a_smaller_card_gets_the_largest_half_that_fits_and_keeps_it(base, caplog):
    learner, prepared = step_of(base, [512] * 112, micro_batch_tokens="auto")
    with caplog.at_level(logging.INFO, "mlm_pretrain"):
        launches(learner, prepared, gigabytes=16)
        assert launches(learner, prepared, gigabytes=16)["_flash_attention_forward"] == 2 * 12
    assert caplog.text.count("ran out of memory") == 1
