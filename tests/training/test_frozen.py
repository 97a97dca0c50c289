import pytest
from safetensors.torch import load_file

from tests import faults
from tests.ranks.launching import train_ranks
from tests.shards import fill
from tests.trainers import Job

FROZEN = ("embeddings.", "encoderLayer.0.feedForward")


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
