"""Whether a shard's loss is far from its neighbours'."""

from collections.abc import Sequence
from statistics import median

from mlm_pretrain.common.formatting import figure
from mlm_pretrain.run.metric import loss_by_chance

NEIGHBOURS = 8  # the shards trained just before it

_FEWEST = 3


def remark_on(loss: float, labels: int, neighbours: Sequence[float]) -> str | None:
    """Far is more than a fifth off their median, and more than either their spread or its own few labels explain."""
    if len(neighbours) < _FEWEST:
        return None
    usual = median(neighbours)
    spread = median(abs(other - usual) for other in neighbours)
    if abs(loss - usual) <= max(usual / 5, 6 * spread, loss_by_chance(labels)):
        return None
    side, guess = ("above", "noise, or another kind of text") if loss > usual else ("below", "repetitive text")
    return f"its loss of {figure(loss)} is far {side} the {figure(usual)} of the shards before it. Is it {guess}?"
