"""Whether a shard's loss is far from its neighbours'."""

import math
from collections.abc import Sequence
from statistics import median

NEIGHBOURS = 8  # the shards trained just before it

_FEWEST = 3
_LABEL_SPREAD = 3.0  # about the standard deviation of one label's loss


def remark_on(loss: float, labels: int, neighbours: Sequence[float]) -> str | None:
    """Far is more than a fifth off their median, and more than either their spread or its own few labels explain."""
    if len(neighbours) < _FEWEST:
        return None
    usual = median(neighbours)
    spread = median(abs(other - usual) for other in neighbours)
    if abs(loss - usual) <= max(usual / 5, 6 * spread, 4 * _LABEL_SPREAD / math.sqrt(labels)):
        return None
    side, guess = ("above", "noise, or another kind of text") if loss > usual else ("below", "repetitive text")
    return f"its loss of {loss:.2f} is far {side} the {usual:.2f} of the shards before it. Is it {guess}?"
