import pytest
import torch

from mlm_pretrain.common.errors import UserError
from tests.models.samples import make_learner, make_records, save_peer, train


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
