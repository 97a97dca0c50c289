"""Whether a shard's loss is far from its neighbours'."""

import math
from collections.abc import Sequence
from statistics import median

from mlm_pretrain.common.formatting import figure

NEIGHBOURS = 8  # the shards trained just before it

_FEWEST = 3
_LABEL_SPREAD = 3.0  # about the standard deviation of one label's loss


def by_chance(labels: int) -> float:
    """More than the mean loss of so many labels is ever off by chance."""
    return 4 * _LABEL_SPREAD / math.sqrt(labels)


def remark_on(loss: float, labels: int, neighbours: Sequence[float]) -> str | None:
    """Far is more than a fifth off their median, and more than either their spread or its own few labels explain."""
    if len(neighbours) < _FEWEST:
        return None
    usual = median(neighbours)
    spread = median(abs(other - usual) for other in neighbours)
    if abs(loss - usual) <= max(usual / 5, 6 * spread, by_chance(labels)):
        return None
    side, guess = ("above", "noise, or another kind of text") if loss > usual else ("below", "repetitive text")
    return f"its loss of {figure(loss)} is far {side} the {figure(usual)} of the shards before it. Is it {guess}?"
