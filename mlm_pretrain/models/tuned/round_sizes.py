"""Small batches in a few round sizes, which filler records that weigh nothing bring them up to.

On a CPU with bf16, oneDNN compiles a kernel for each shape of a product. With new shapes in every batch, that would be
two fifths of a small model's step.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.models.batch import Batch, Layout
from mlm_pretrain.text.records import Ids

# Takes a batch, a column with each label's weight, and `sampled`. Returns each label's loss.
Backpropagate = Callable[..., Tensor]

_SMALL = 3 * 2**18  # tokens × width. With more, the kernels take so long that making them hardly counts.


def rounded_up(size: int, digits: int = 3) -> int:
    """To so many binary digits, so that few shapes occur. With three, it grows by less than a quarter."""
    unit = 1 << max(0, size.bit_length() - digits)
    return -(-size // unit) * unit


def is_small(tokens: int, width: int) -> bool:
    return tokens * width <= _SMALL


class Filled(NamedTuple):
    lengths: Ids  # [2, records]: the tokens and the labels of each
    rows: list[Tensor]  # the first four of a `Batch`
    weights: Tensor

    @classmethod
    def of(cls, batch: Batch, weight: float, fillers: int, digits: int) -> Self:
        """The fillers are as even as can be, and each has a token and a label."""
        real = np.array([batch.token_layout.lengths, batch.label_layout.lengths])
        tokens, labels = (rounded_up(total + fillers, digits) - total for total in real.sum(1).tolist())
        rows = map(F.pad, batch[:4], [(0, tokens), (0, tokens), (0, labels), (0, labels)])
        weights = F.pad(torch.full_like(batch.labels, weight, dtype=torch.float32), (0, labels))
        return cls(
            np.hstack([real, (np.array([[tokens], [labels]]) + np.arange(fillers)) // fillers]), [*rows], weights
        )


class RoundedPass:
    def __init__(self, backpropagate: Backpropagate, width: int) -> None:
        self._backpropagate, self._width = backpropagate, width

    def takes(self, batch: Batch) -> bool:
        return is_small(len(batch.ids), self._width)

    def __call__(self, batch: Batch, weight: float, *, sampled: bool) -> Tensor:
        filled = Filled.of(batch, weight, 1 + len(batch.token_layout.lengths) // 16, digits=4)
        rounded = Batch._make((*filled.rows, *map(Layout.of, filled.lengths.tolist()), batch.targets))
        return self._backpropagate(rounded, filled.weights[:, None], sampled=sampled)[: len(batch.labels)]
