"""The head, cross-entropy and their gradients together, without ever holding all the logits."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.models.tuned.embedding import gradient_of
from mlm_pretrain.models.tuned.weights import Affine

# Logits handled at a time: on a CPU what stays in the cache, elsewhere enough to hide the cost of launching kernels.
_CPU_CHUNK, _GPU_CHUNK = 2**19, 2**26
# Logits that exist at a time. Each piece costs a pass over the head and its gradient.
_CPU_PIECE, _GPU_PIECE = 2**24, 2**27


def _cross_entropy_(logits: Tensor, labels: Tensor, weight: float) -> Tensor:
    """Each label's loss. The gradient of `weight` times their sum overwrites `logits`.

    The logits are the largest tensor of a step, and autograd's cross-entropy makes three more of their size in fp32.
    """
    rows = max(1, (_CPU_CHUNK if logits.is_cpu else _GPU_CHUNK) // logits.shape[1])
    picked = []
    for chunk, targets in zip(logits.split(rows), labels[:, None].split(rows), strict=True):
        log_probabilities = chunk.log_softmax(-1, dtype=torch.float32)
        picked.append(log_probabilities.gather(1, targets))
        errors = log_probabilities.exp_().scatter_(1, targets, picked[-1].expm1())
        torch.mul(errors, weight, out=chunk)
    return -torch.cat(picked).flatten()


def in_pieces(hidden: Tensor, labels: Tensor, vocabulary: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows and their labels, in pieces whose logits are of a bounded size, and never all of them."""
    count = max(2, -(-len(labels) * vocabulary // (_CPU_PIECE if hidden.is_cpu else _GPU_PIECE)))
    return zip(hidden.chunk(count), labels.chunk(count), strict=True)


@torch.no_grad()
def head_cross_entropy_(
    hidden: Tensor, head: torch.nn.Linear, aligned: Affine, labels: Tensor, weight: float
) -> tuple[Tensor, Tensor]:
    """For the logits `head(hidden)`: each label's loss, and the gradient of `weight` times their sum for `hidden`.

    The products use `aligned`, and the head's gradients are added to its own `grad`s. Each piece of the logits is done
    with before the next is made.
    """
    vocabulary, (matrix, bias) = len(head.weight), aligned
    losses, gradients = [], []
    for rows, targets in in_pieces(hidden.to(matrix.dtype), labels, vocabulary):
        errors = F.linear(rows, matrix, bias)  # The columns of the padding are 0, which is also their gradient.
        losses.append(_cross_entropy_(errors[:, :vocabulary], targets, weight))
        gradients.append(errors @ matrix)
        if head.weight.requires_grad and matrix is head.weight:
            gradient_of(head.weight).addmm_(errors.T, rows)
        elif head.weight.requires_grad:
            gradient_of(head.weight).add_((errors.T @ rows)[:vocabulary])
        if bias is not None and head.bias.requires_grad:
            gradient_of(head.bias).add_(errors.sum(0)[:vocabulary])
        del errors
    return torch.cat(losses), torch.cat(gradients).to(hidden.dtype)
