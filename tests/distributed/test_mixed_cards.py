"""Real ranks on the CPU, each of which chooses its precision as if it had a card."""

from functools import partial

import pytest
import torch

from mlm_pretrain.distributed import worker
from mlm_pretrain.hardware import device
from mlm_pretrain.training import step
from tests import faults
from tests.distributed.launching import LOOPBACK, free_port
from tests.shards import fill


def have_card(capability):
    choose, build = device.choose_precision, step.Learner.__init__
    torch.cuda.get_device_capability = lambda _: capability
    torch.cuda.get_device_name = lambda _: "a card"
    device.choose_precision = worker.choose_precision = lambda name, _: choose(name, torch.device("cuda"))

    def build_and_tell(learner, *arguments, **options):
        build(learner, *arguments, **options)
        print(learner.precision, flush=True)

    step.Learner.__init__ = build_and_tell


def train(job, capabilities, precision, status=0):
    fill(job.spool, [4])
    shared = {"WORLD_SIZE": len(capabilities), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **LOOPBACK}
    ranks = [
        job.start(
            faults.with_environment(shared | {"RANK": rank, "LOCAL_RANK": rank}),
            partial(have_card, capability),
            precision=precision,
            exit_when_idle=0,
        )
        for rank, capability in enumerate(capabilities)
    ]
    return [rank.finish(status) for rank in ranks]


@pytest.mark.parametrize(("capabilities", "agreed"), [([(9, 0), (7, 0)], "fp16"), ([(6, 1), (8, 0)], "fp32")])
def test_the_weakest_card_decides_what_auto_is(job, capabilities, agreed):
    assert [rank.out.split() for rank in train(job, capabilities, "auto")] == [[agreed]] * 2
    assert len(job.metrics) == 1


def test_bf16_is_refused_if_any_card_lacks_it(job):
    first, _ = train(job, [(9, 0), (7, 0)], "bf16", status=2)
    assert "rank 1: --precision bf16 needs compute capability 8.0" in first.log
