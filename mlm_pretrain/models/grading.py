"""Loss and accuracy from logits that need not all exist at once."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor


def graded(slices: Iterable[Tensor], labels: Tensor) -> Tensor:
    """As `Forward.grade`, in fp64, given the logits for one stretch of the vocabulary after another. It spoils them."""
    places, right, rivals, shares = labels[:, None], torch.zeros((), device=labels.device), [], []
    for logits in slices:
        nearest = places.clamp(0, logits.shape[1] - 1)
        found, is_label = logits.gather(1, nearest), nearest == places
        logits.scatter_(1, nearest, found.masked_fill(is_label, torch.finfo(logits.dtype).min))
        right, places = found.where(is_label, right), places - logits.shape[1]
        rivals.append(logits.amax(1, keepdim=True))
        shares.append(torch.softmax(logits, 1, out=logits).amax(1, keepdim=True))
    leads = torch.cat(rivals, 1).double() - right  # of each slice's likeliest token, the label apart
    # A slice of nothing but -inf has no softmax.
    losses = F.softplus((leads - torch.cat(shares, 1).nan_to_num(1.0).log()).logsumexp(1))
    return torch.stack([losses.sum(), (leads < 0).all(1).sum()])
