"""The Python API, and a user's own bert4torch callbacks."""

import signal

import pytest
import torch
from bert4torch.callbacks import Callback

import mlm_pretrain
from tests.shards import fill


class Listener(Callback):
    def __init__(self):
        super().__init__()
        self.heard = []

    def on_train_begin(self, logs=None):
        self.heard.append("begin")

    def on_epoch_begin(self, global_step, epoch, logs=None):
        self.heard.append(f"epoch {epoch}")

    def on_batch_begin(self, global_step, local_step, logs=None):
        self.heard.append(f"batch {global_step}.{local_step}")

    def on_train_step_end(self, logs=None):
        self.heard.append("stepped")

    def on_dataloader_end(self, logs=None):
        self.heard.append("retired")

    def on_batch_end(self, global_step, local_step, logs=None):
        self.heard.append(logs)
        self.trainer.stop_training = logs["step"] == 3

    def on_epoch_end(self, global_step, epoch, logs=None):
        self.heard.append(f"epoch {epoch} over")

    def on_train_end(self, logs=None):
        self.heard.append("end")


def test_a_callback_hears_its_hooks_and_can_stop_the_run(job, tmp_path):
    fill(job.spool, [6] * 4)
    options = {"steps_per_epoch": 2, "eval_data": f"val={fill(tmp_path, [5])[0]}", "eval_every_steps": 2}
    config, listener = mlm_pretrain.TrainConfig(**job.settings, **options, exit_when_idle=0), Listener()
    handler = signal.getsignal(signal.SIGINT)
    latest = mlm_pretrain.train(config, callbacks=[listener])

    first, second, third = job.metrics
    assert second.keys() < listener.heard[8].keys() and "val_loss" in listener.heard[8]
    assert listener.heard == [
        *("begin", "epoch 0", "batch 0.0", "stepped", first),
        *("batch 1.1", "stepped", "retired", listener.heard[8] | second, "epoch 0 over"),
        *("epoch 1", "batch 2.0", "stepped", "retired", third, "end"),
    ]
    assert latest.resolve().name == "step-3" and signal.getsignal(signal.SIGINT) is handler
    assert listener.optimizer.param_groups[0]["lr"] == third["lr"]
    saved = mlm_pretrain.load_model(latest).network.state_dict()
    assert all(torch.equal(tensor, saved[name]) for name, tensor in listener.model.state_dict().items())

    again = Listener()
    mlm_pretrain.train(config, [again])
    assert again.heard[:3] == ["begin", "epoch 1", "batch 3.1"] and len(job.metrics) == 6


def test_a_refusal_is_an_exception_and_leaves_the_run_usable(job):
    fill(job.spool, [4])
    mlm_pretrain.train(mlm_pretrain.TrainConfig(**job.settings, exit_when_idle=0))
    with pytest.raises(mlm_pretrain.UserError, match="--seed"):
        mlm_pretrain.train(mlm_pretrain.TrainConfig(**job.settings, seed=1))
    job.train()


def test_the_public_names():
    assert [getattr(mlm_pretrain, name).__name__ for name in mlm_pretrain.__all__] == [
        "TrainConfig",
        "UserError",
        "load_model",
        "train",
    ]
