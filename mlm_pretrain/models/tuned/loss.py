"""The head, cross-entropy and their gradients together, without ever holding all the logits."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.models.tuned.embedding import gradient_of
from mlm_pretrain.models.tuned.weights import Affine

# Logits that exist at a time. Each piece costs a pass over the head and its gradient.
_CPU_PIECE, _GPU_PIECE = 2**24, 2**27
_DRAWN, _SCOUTS = 1536, 48  # tokens besides the labels, and the rows whose full softmax says which are likely


def _cross_entropy_(logits: Tensor, labels: Tensor) -> Tensor:
    """Each label's loss. Its gradient overwrites `logits`.

    The logits are the largest tensor of a step, and autograd's cross-entropy makes three more of their size in fp32.
    """
    chances = logits.float() if logits.dtype == torch.float16 else logits  # fp16 has no chance below 6e-8.
    places = torch.arange(len(labels), device=labels.device), labels  # In bf16, a CPU's scatter copies everything.
    right = torch.softmax(chances, -1, out=chances)[places].float()
    chances[places] = chances.new_zeros(())
    chances[places] = -(wrong := chances.sum(-1))  # In bf16, `right - 1` would be 0 for a label that is nearly sure.
    if chances is not logits:
        logits.copy_(chances)
    return (wrong / right.clamp(min=1e-38)).log1p()  # A loss beyond 87 is that of a ruined model anyway.


def in_pieces(vocabulary: int, *rows: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Tensors with a row for each label, in pieces whose logits are of a bounded size, and never all of them."""
    count = max(2, -(-len(rows[0]) * vocabulary // (_CPU_PIECE if rows[0].is_cpu else _GPU_PIECE)))
    return zip(*(one.chunk(count) for one in rows), strict=True)


def by_vocabulary(hidden: Tensor, head: torch.nn.Linear) -> Iterator[Tensor]:
    """The logits, for some tokens at a time. Unlike pieces of rows, small ones cost no further pass over the head."""
    most = _CPU_PIECE // 16 if hidden.is_cpu else _GPU_PIECE  # On a CPU, so few stay in the cache.
    size = max(64, most // len(hidden) // 64 * 64)
    for start in range(0, head.out_features, size):
        tokens = slice(start, start + size)
        yield F.linear(hidden, head.weight[tokens], None if head.bias is None else head.bias[tokens])


@torch.no_grad()
def head_cross_entropy_(
    hidden: Tensor, head: torch.nn.Linear, aligned: Affine, labels: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """For the logits `head(hidden)`: each label's loss, and for `hidden` the gradient of their sum by `weights`.

    The products use `aligned`, and the head's gradients are added to its own `grad`s. Each piece of the logits is done
    with before the next is made. `weights` is a column, and goes on the small operands, not on the logits.
    """
    vocabulary, (matrix, bias) = len(head.weight), aligned
    losses, gradients = [], []
    for rows, targets, own in in_pieces(vocabulary, hidden, labels, weights):
        errors = F.linear(rows.to(matrix.dtype), matrix, bias)
        errors[:, vocabulary:].fill_(-torch.inf)
        losses.append(_cross_entropy_(errors, targets))
        gradients.append((errors @ matrix) * own)
        if head.weight.requires_grad and matrix is head.weight:
            gradient_of(head.weight).addmm_(errors.T, rows * own)
        elif head.weight.requires_grad:
            gradient_of(head.weight).add_((errors.T @ (rows * own).to(matrix.dtype))[:vocabulary])
        if bias is not None and head.bias.requires_grad:
            gradient_of(head.bias).add_((own.T.to(matrix.dtype) @ errors)[0, :vocabulary])
        del errors
    return torch.cat(losses), torch.cat(gradients)


@torch.no_grad()
def sampled_cross_entropy_(
    hidden: Tensor, head: torch.nn.Linear, aligned: Affine, labels: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """As `head_cross_entropy_`, with a softmax over the labels and a sample that stands for the other tokens."""
    vocabulary, size = len(head.weight), -(-(len(labels) + _DRAWN) // 64) * 64
    if 2 * size > vocabulary or len(labels) * size > (_CPU_PIECE if hidden.is_cpu else _GPU_PIECE):
        return head_cross_entropy_(hidden, head, aligned, labels, weights)
    rows, (matrix, bias) = hidden.to(aligned[0].dtype), aligned
    chances = F.linear(rows[:: -(-len(rows) // _SCOUTS)], matrix, bias)[:, :vocabulary].softmax(-1)
    # The root gives tokens that other rows find likely a chance too.
    tokens, stands_for = _drawn(chances.sum(0).float().sqrt().index_fill_(0, labels, torch.inf), size)
    shifts, matrix = stands_for.log() + (0 if bias is None else bias[tokens]), matrix[tokens]
    errors = F.linear(rows, matrix, shifts.to(matrix.dtype))
    losses = _cross_entropy_(errors, torch.searchsorted(tokens, labels))
    if head.weight.requires_grad:
        gradient_of(head.weight).index_add_(0, tokens, (errors.T @ (hidden * weights).to(matrix.dtype)).float())
    if bias is not None and head.bias.requires_grad:
        gradient_of(head.bias).index_add_(0, tokens, (weights.T.to(matrix.dtype) @ errors)[0].float())
    return losses, (errors @ matrix) * weights


def _drawn(shares: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Priority sampling (Duffield, Lund and Thorup): sorted tokens, and how many each stands for in a sum."""
    shares = shares.nan_to_num(1.0, torch.inf).clamp(min=1e-6)
    priorities, tokens = (shares / (1 - torch.rand_like(shares))).topk(size + 1)
    tokens = tokens[:-1].sort().values
    return tokens, (priorities[-1] / shares[tokens]).clamp(min=1)
