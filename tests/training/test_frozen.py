import re
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.models.snapshot import model_tensors
from tests import faults
from tests.distributed.launching import train_ranks
from tests.models.encoders import gradient_error, save_encoder
from tests.models.samples import make_learner, make_records, run_peer, save_peer, train
from tests.shards import fill
from tests.trainers import Job

FROZEN = ("embeddings.", "encoderLayer.0.feedForward")
RECORDS = make_records([30, 8, 21])


@pytest.mark.parametrize("recipe", ["default", "stock", "fast"])
def test_neither_decay_nor_momentum_moves_a_frozen_parameter(job, recipe):
    fill(job.spool, [24])
    job.train(faults.freeze_from_step(4, FROZEN), recipe=recipe, weight_decay=0.1, checkpoint_every_steps=3)
    before, after = (load_file(job.run / f"checkpoints/step-{step}/model.safetensors") for step in (3, 6))
    still = {name for name in before if before[name].equal(after[name])}
    assert {"bert.embeddings.word_embeddings.weight", "bert.encoder.layer.0.intermediate.dense.weight"} <= still
    assert "bert.encoder.layer.0.attention.self.value.weight" not in still


def test_the_other_ranks_freeze_what_the_first_does(processes, tmp_path):
    alone, shared = (Job(processes, tmp_path / name, dropout=0, lr=0.05) for name in ("alone", "shared"))
    for job, ranks in ((alone, 1), (shared, 2)):
        fill(job.spool, [40])
        train_ranks(job, ranks, faults.freeze_from_step(3, FROZEN))
    assert [line["loss"] for line in shared.metrics] == pytest.approx([s["loss"] for s in alone.metrics], abs=1e-3)


@pytest.mark.parametrize("lowest", ["embeddings", 1, 2])
@pytest.mark.parametrize("family", ["bert", "modernbert", "electra"])
def test_freeze_holds_the_lowest_parts_and_trains_the_rest_as_transformers_does(tmp_path, family, lowest):
    peer = save_peer(tmp_path) if family == "bert" else save_encoder(tmp_path, family)
    held = re.compile(
        r"\.embeddings(_project)?\." + {"embeddings": "", 1: r"|layers?\.0\.", 2: r"|layers?\.[01]\."}[lowest]
    )
    for name, parameter in peer.named_parameters():
        parameter.requires_grad_(not held.search(name))
    learner = make_learner(tmp_path, recipe="stock", dropout=0.0, batch_size=3, freeze=lowest)
    before = {name: tensor.clone() for name, tensor in model_tensors(learner.model).items()}
    train(learner, RECORDS)
    run_peer(peer, RECORDS).loss.backward()
    assert gradient_error(learner.model, peer) < 1e-4
    after = model_tensors(learner.model)
    assert all(after[name].equal(before[name]) for name in before if held.search(name))
    assert len(learner.buffer.gradient) == sum(
        parameter.numel() for parameter in peer.parameters() if parameter.requires_grad
    )


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("family", ["bert", "electra"])
def test_frozen_layers_get_no_backward_pass(tmp_path, family, checkpointing):
    def products(layers, lowest):
        (save_peer if family == "bert" else save_encoder)(tmp_path, family, num_hidden_layers=layers)
        learner = make_learner(tmp_path, freeze=lowest, activation_checkpointing=checkpointing)
        with FlopCounterMode(display=False) as counter:
            train(learner, make_records([20] * 3))
        return sum(counter.get_flop_counts()["Global"][kind] for kind in (torch.ops.aten.mm, torch.ops.aten.addmm))

    one_layer_forward = 2 * 60 * (4 * 32 * 32 + 2 * 32 * 48)
    assert products(3, 2) - products(2, 1) == one_layer_forward


def test_more_layers_than_the_model_has_are_refused(tmp_path):
    save_peer(tmp_path)
    with pytest.raises(UserError, match="--freeze 3: this model has 2 layers"):
        make_learner(tmp_path, freeze=3)


def test_a_continual_run_resumes_with_more_or_less_frozen(job):
    saved = []
    for first, lowest in enumerate(["none", "embeddings", "none"]):
        fill(job.spool, [8], first=8 * first)
        job.train(continual=True, screen=False, freeze=lowest)
        saved.append(load_file(job.run / "latest/model.safetensors"))
    for name, moved in (("embeddings.word_embeddings", [False, True]), ("encoder.layer.0.output.dense", [True, True])):
        assert [not a[f"bert.{name}.weight"].equal(b[f"bert.{name}.weight"]) for a, b in pairwise(saved)] == moved
