"""Small batches in a few round sizes, which filler records that weigh nothing bring them up to.

On a CPU with bf16, oneDNN compiles a kernel for each shape of a product. With new shapes in every batch, that would be
two fifths of a small model's step.
"""

import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.models.batch import Batch, Layout

_SMALL = 3 * 2**18  # tokens × width. With more, the kernels take so long that making them hardly counts.


def rounded_up(size: int, digits: int = 3) -> int:
    """To so many binary digits, so that few shapes occur. With three, it grows by less than a quarter."""
    unit = 1 << max(0, size.bit_length() - digits)
    return -(-size // unit) * unit


def is_small(tokens: int, width: int) -> bool:
    return tokens * width <= _SMALL


def filled_up(batch: Batch, weights: Tensor) -> tuple[Batch, Tensor]:
    """The batch and the column of its labels' weights, with the fillers last. Each has a token and a label."""
    fillers = 1 + len(batch.token_layout.lengths) // 16
    tokens, labels = (_filled_layout(layout, fillers) for layout in (batch.token_layout, batch.label_layout))
    ids, positions = (_padded(rows, tokens) for rows in (batch.ids, batch.positions))
    labelled, values, weights = (_padded(rows, labels) for rows in (batch.labelled, batch.labels, weights[:, 0]))
    return Batch(ids, positions, labelled, values, tokens, labels, batch.targets), weights[:, None]


def _filled_layout(layout: Layout, fillers: int) -> Layout:
    """The fillers are as even as can be."""
    total = sum(layout.lengths)
    spare = rounded_up(total + fillers, digits=4) - total
    return Layout.of([*layout.lengths, *((spare + number) // fillers for number in range(fillers))])


def _padded(rows: Tensor, layout: Layout) -> Tensor:
    return F.pad(rows, (0, sum(layout.lengths) - len(rows)))
