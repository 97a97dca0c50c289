"""Cross-entropy and its gradient, in the memory that the logits already take, or without most of them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

# Logits handled at a time: on a CPU what stays in the cache, elsewhere enough to hide the cost of launching kernels.
_CPU_CHUNK, _GPU_CHUNK = 2**19, 2**26
# Logits that exist at a time, if every token has them. Each piece costs a pass over the head and its gradient.
_CPU_PIECE, _GPU_PIECE = 2**24, 2**27
_ALIGNMENT = 64  # A GPU's fast kernels in half precision refuse an odd width, such as GPT-2's 50,257.


def cross_entropy_(logits: Tensor, labels: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """Each label's loss, and the gradient of `weight` times their sum, which overwrites `logits`.

    The logits are the largest tensor of a step, and autograd's cross-entropy makes three more of their size in fp32.
    """
    gradient = logits.detach()
    rows = max(1, (_CPU_CHUNK if logits.is_cpu else _GPU_CHUNK) // logits.shape[1])
    picked = []
    for chunk, targets in zip(gradient.split(rows), labels[:, None].split(rows), strict=True):
        log_probabilities = chunk.log_softmax(-1, dtype=torch.float32)
        picked.append(log_probabilities.gather(1, targets))
        errors = log_probabilities.exp_().scatter_(1, targets, picked[-1].expm1())
        chunk.copy_(errors.mul_(weight))
    return -torch.cat(picked).flatten(), gradient


def in_pieces(hidden: Tensor, labels: Tensor, vocabulary: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows and their labels, in pieces whose logits are of a bounded size, and never all of them."""
    count = max(2, -(-len(labels) * vocabulary // (_CPU_PIECE if hidden.is_cpu else _GPU_PIECE)))
    return zip(hidden.chunk(count), labels.chunk(count), strict=True)


@torch.no_grad()
def head_cross_entropy_(
    hidden: Tensor, head: Tensor, labels: Tensor, weight: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """For the logits `hidden @ head.T`: each label's loss, and the gradient of `weight` times their sum for `hidden`.

    The gradient for `head` is added to its `grad`. Each piece of the logits is done with before the next is made.
    """
    assert head.grad is not None
    vocabulary, exact = len(head), dtype == head.dtype
    matrix = head if exact else F.pad(head.to(dtype), (0, 0, 0, -vocabulary % _ALIGNMENT))
    losses, gradients = [], []
    for rows, targets in in_pieces(hidden.to(dtype), labels, vocabulary):
        errors = rows @ matrix.T  # The columns of the padding are 0, which is also their gradient.
        losses.append(cross_entropy_(errors[:, :vocabulary], targets, weight)[0])
        gradients.append(errors @ matrix)
        if exact:
            head.grad.addmm_(errors.T, rows)
        else:
            head.grad.add_((errors.T @ rows)[:vocabulary])
        del errors
    return torch.cat(losses), torch.cat(gradients).to(hidden.dtype)
