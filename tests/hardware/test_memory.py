import pytest
import torch

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.hardware.memory import gpu_advice
from tests.models.samples import make_learner, make_records, save_peer, settings, train

GIB = 2**30


def failing_learner(folder, fail, **options):
    save_peer(folder)
    learner = make_learner(folder, **options)
    learner.model.network.mlmLayerNorm.register_forward_hook(lambda *_: fail())
    return learner


def exhaust_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize("exhaust", [lambda: torch.empty(2**58), lambda: bytes(2**60), exhaust_gpu])
@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"batch_size": 28, "grad_accum": 4}, "--batch-size 14 --grad-accum 8, or add --activation-checkpointing"),
        ({"batch_size": 7, "grad_accum": 16}, "--batch-size 2 --grad-accum 56"),
        ({"batch_size": 1, "activation_checkpointing": True}, "go on, use a smaller model"),
        ({"micro_batch_tokens": 900}, "at --micro-batch-tokens 900. To go on, cut the same step finer"),
        ({"micro_batch_tokens": "auto"}, "go on, add --activation-checkpointing"),
    ],
)
def test_running_out_of_memory_suggests_the_same_step_cut_finer(tmp_path, exhaust, options, remedy):
    with pytest.raises(UserError, match=f"ran out of memory.*{remedy}"):
        train(failing_learner(tmp_path, exhaust, **options), make_records([9]))


def test_other_failures_remain_crashes(tmp_path):
    with pytest.raises(RuntimeError, match="size"):
        train(failing_learner(tmp_path, lambda: torch.ones(2) + torch.ones(3)), make_records([9]))


@pytest.mark.parametrize(
    ("capacity", "advice"),
    [(80, "--batch-size 112 --grad-accum 1"), (24, "--batch-size 28 --grad-accum 4"), (7, None), (5, None)],
)
def test_the_advice_is_the_largest_cut_of_the_same_step_that_fits(capacity, advice):
    text = gpu_advice(settings("base", grad_accum=16), peak=5.5 * GIB, resting=2 * GIB, capacity=capacity * GIB)
    assert text.startswith(f"Peak GPU memory is 5.5 of {capacity}.0 GiB.")
    assert advice in text if advice else "--batch-size" not in text
