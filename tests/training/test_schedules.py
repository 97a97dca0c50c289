import signal

import pytest
import torch
import transformers

from mlm_pretrain.config.train import OptimizingSettings
from mlm_pretrain.training.schedules import Schedule
from tests import faults
from tests.shards import fill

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
    schedule = Schedule(OptimizingSettings(**options))
    for done in range(40):
        assert schedule.rate(done) == pytest.approx(peer.get_last_lr()[0])
        optimizer.step()
        peer.step()


def torch_restarts(steps, peak, period, multiplier, floor):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
    peer = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, period, multiplier, floor)
    for _ in range(steps):
        yield peer.get_last_lr()[0]
        optimizer.step()
        peer.step()


@pytest.mark.parametrize("warmup", [0, 7])
@pytest.mark.parametrize(("period", "multiplier", "floor"), [(1000, 2, 5e-7), (5, 1, 0.0), (1, 3, 1e-5)])
def test_restarts_equal_torch(period, multiplier, floor, warmup):
    options = {"restart_steps": period, "restart_multiplier": multiplier, "restart_floor": floor}
    options |= {"schedule": "cosine-restarts", "lr": 1e-4, "warmup_steps": warmup}
    schedule = Schedule(OptimizingSettings(**options))
    rates = [schedule.rate(warmup + done) for done in range(3100)]
    assert rates == pytest.approx(list(torch_restarts(3100, 1e-4, period, multiplier, floor)), rel=1e-12, abs=0)


def test_restarts_go_on_across_a_kill(job):
    job.settings |= {"schedule": "cosine-restarts", "restart_steps": 3, "restart_multiplier": 2, "restart_floor": 1e-4}
    job.settings |= {"warmup_steps": 0, "checkpoint_every_steps": 2}
    fill(job.spool, [48])
    job.train(faults.die_in_step(8), status=-signal.SIGKILL)
    assert "resuming at step" in job.train().log
    assert [line["lr"] for line in job.metrics] == pytest.approx(list(torch_restarts(12, 0.01, 3, 2, 1e-4)), rel=1e-12)
    assert "--restart-floor 0.5 is above" in job.train(restart_floor=0.5, status=2).log
