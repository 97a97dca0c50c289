"""Cross-entropy and its gradient, in the memory that the logits already take."""

import torch
from torch import Tensor

# Logits handled at a time: on a CPU what stays in the cache, elsewhere enough to hide the cost of launching kernels.
_CPU_CHUNK, _GPU_CHUNK = 2**19, 2**26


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
