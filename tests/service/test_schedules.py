import pytest
import torch
import transformers

from mlm_pretrain.config.train import TrainConfig
from mlm_pretrain.training.schedules import Schedule

PEERS = {
    "linear": lambda optimizer, warmup: transformers.get_linear_schedule_with_warmup(optimizer, warmup, 40),
    "cosine": lambda optimizer, warmup: transformers.get_cosine_schedule_with_warmup(optimizer, warmup, 40),
    "constant": lambda optimizer, warmup: transformers.get_constant_schedule_with_warmup(optimizer, warmup),
    "wsd": lambda optimizer, warmup: transformers.get_wsd_schedule(optimizer, warmup, 8, 40, decay_type="linear"),
}


@pytest.mark.parametrize("warmup", [0, 7])
@pytest.mark.parametrize("name", PEERS)
def test_rates_equal_transformers(name, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    peer = PEERS[name](optimizer, warmup)
    options = {"schedule": name, "lr": 0.3, "max_steps": 40, "warmup_steps": warmup, "decay_steps": 8}
    schedule = Schedule(TrainConfig(spool="spool", out="run", model="tiny", **options))
    for done in range(40):
        assert schedule.rate(done) == pytest.approx(peer.get_last_lr()[0])
        optimizer.step()
        peer.step()
