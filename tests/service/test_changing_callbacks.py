"""What a callback does to the network either counts, or is refused before step 1."""

import pytest
import torch
from bert4torch.callbacks import Callback

import mlm_pretrain
from mlm_pretrain.common.errors import UserError
from tests.shards import fill, shard_files
from tests.trainers import Job


class Doing(Callback):
    def __init__(self, change):
        super().__init__()
        self.on_train_begin = lambda logs=None: change(self.model)


def train(job, change, **options):
    fill(job.spool, [8], labelled=False)
    mlm_pretrain.train(mlm_pretrain.TrainConfig(**job.settings | options, exit_when_idle=0), callbacks=[Doing(change)])
    return [line["loss"] for line in job.metrics]


def lora(network):
    attention = network.encoderLayer[0].multiHeadAttention
    attention.q = torch.nn.Sequential(attention.q, torch.nn.Linear(16, 16))


def swap(network):
    network.mlmDense = torch.nn.Linear(16, 16)


def parametrize(network):
    torch.nn.utils.parametrizations.weight_norm(network.mlmDense)


@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        (lora, {}, "replaced the model's weight encoderLayer.0.multiHeadAttention.q"),
        (swap, {}, "replaced the model's weight mlmDense.weight"),
        (parametrize, {}, "replaced the model's weight mlmDense"),
        (lambda network: network.requires_grad_(True), {"freeze": "embeddings"}, "which --freeze holds"),
    ],
    ids=["wrap", "swap", "parametrize", "thaw"],
)
def test_other_weights_are_refused_before_the_first_step_and_nothing_is_lost(job, change, options, said):
    with pytest.raises(UserError, match=said):
        train(job, change, **options)
    assert not job.metrics and not job.checkpoints and len(shard_files(job.spool)) == 4


@pytest.mark.parametrize(
    ("objective", "part"),
    [
        ("mlm", ""),
        ("mlm", "encoderLayer.0"),
        ("mlm", "encoderLayer.0.multiHeadAttention.q"),
        ("mlm", "mlmDecoder"),
        ("causal", "decoderLayer.0.feedForward"),
        ("causal", "lm_head"),
    ],
)
def test_a_hook_fires_in_every_micro_batch_and_an_idle_one_changes_no_loss(processes, tmp_path, objective, part):
    plain, hooked = (Job(processes, tmp_path / name, objective=objective, dropout=0.0) for name in "ab")
    calls = []

    def hook(network):
        network.get_submodule(part).register_forward_hook(lambda module, *_: calls.append(module.training))

    assert train(hooked, hook) == pytest.approx(train(plain, lambda network: None), abs=1e-4)
    assert calls.count(True) >= 4


def test_a_module_without_weights_can_be_swapped(job):
    calls = []

    class Noting(torch.nn.Dropout):
        def forward(self, hidden):
            calls.append(hidden)
            return hidden

    train(job, lambda network: setattr(network.embeddings, "dropout", Noting()))
    assert len(calls) >= 4 and job.checkpoints


def test_a_hook_that_the_tuned_path_honours_keeps_that_path(job):
    shapes = []
    train(job, lambda net: net.embeddings.layerNorm.register_forward_hook(lambda *call: shapes.append(call[2].ndim)))
    assert set(shapes) == {2}


def test_a_hook_on_a_whole_causal_model_is_refused(processes, tmp_path):
    with pytest.raises(UserError, match="Hook one of its parts"):
        train(Job(processes, tmp_path, objective="causal"), lambda network: network.register_forward_hook(print))
