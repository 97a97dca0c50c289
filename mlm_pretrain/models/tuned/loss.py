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
_DRAWN, _SCOUTS = 1536, 48  # tokens besides the labels, and the rows whose full softmax says which are likely


def _cross_entropy_(logits: Tensor, labels: Tensor, weight: float) -> Tensor:
    """Each label's loss. The gradient of `weight` times their sum overwrites `logits`.

    The logits are the largest tensor of a step, and autograd's cross-entropy makes three more of their size in fp32.
    """
    rows = max(1, (_CPU_CHUNK if logits.is_cpu else _GPU_CHUNK) // logits.shape[1])
    picked = []
    for chunk, targets in zip(logits.split(rows), labels[:, None].split(rows), strict=True):
        if chunk.is_cpu:  # One exponential, and no copy in fp32. A loss beyond 87 is that of a ruined model anyway.
            errors = chunk.softmax(-1)
            right = errors.gather(1, targets).float()
            picked.append(right.clamp(min=1e-38).log())
            torch.mul(errors.scatter_(1, targets, (right - 1).to(errors.dtype)), weight, out=chunk)
            continue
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


@torch.no_grad()
def sampled_cross_entropy_(
    hidden: Tensor, head: torch.nn.Linear, aligned: Affine, labels: Tensor, weight: float
) -> tuple[Tensor, Tensor]:
    """As `head_cross_entropy_`, with a softmax over the labels and a sample that stands for the other tokens."""
    vocabulary, size = len(head.weight), -(-(len(labels) + _DRAWN) // 64) * 64
    if 2 * size > vocabulary or len(labels) * size > (_CPU_PIECE if hidden.is_cpu else _GPU_PIECE):
        return head_cross_entropy_(hidden, head, aligned, labels, weight)
    rows, (matrix, bias) = hidden.to(aligned[0].dtype), aligned
    chances = F.linear(rows[:: -(-len(rows) // _SCOUTS)], matrix, bias)[:, :vocabulary].softmax(-1)
    # The root gives tokens that other rows find likely a chance too.
    tokens, stands_for = _drawn(chances.sum(0).float().sqrt().index_fill_(0, labels, torch.inf), size)
    shifts, matrix = stands_for.log() + (0 if bias is None else bias[tokens]), matrix[tokens]
    errors = F.linear(rows, matrix, shifts.to(matrix.dtype))
    losses = _cross_entropy_(errors, torch.searchsorted(tokens, labels), weight)
    if head.weight.requires_grad:
        gradient_of(head.weight).index_add_(0, tokens, (errors.T @ rows).float())
    if bias is not None and head.bias.requires_grad:
        gradient_of(head.bias).index_add_(0, tokens, errors.sum(0).float())
    return losses, (errors @ matrix).to(hidden.dtype)


def _drawn(shares: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Priority sampling (Duffield, Lund and Thorup): sorted tokens, and how many each stands for in a sum."""
    shares = shares.nan_to_num(1.0, torch.inf).clamp(min=1e-6)
    priorities, tokens = (shares / (1 - torch.rand_like(shares))).topk(size + 1)
    tokens = tokens[:-1].sort().values
    return tokens, (priorities[-1] / shares[tokens]).clamp(min=1)
