"""Gradient spikes: whether a gradient's norm is far above the recent ones."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

_RECENT, _FEWEST, _MOST_IN_A_ROW = 128, 20, 2
_DEVIATIONS, _FACTOR = 6, 5  # A spike must be beyond both, since steady norms deviate by next to nothing.


class SpikeDetector:
    def __init__(self, state: Sequence[float] = (0,)) -> None:
        in_a_row, *logarithms = state
        self._in_a_row, self._logarithms = int(in_a_row), deque(logarithms, _RECENT)

    def is_spike(self, norm: float, begins_shard: bool) -> bool:
        """Ask once for each step. A rise that lasts, or comes with a new shard, is other text, and sets the level."""
        value, recent = math.log(max(norm, 1e-30)), self._logarithms
        rise = value - statistics.fmean(recent) if len(recent) >= _FEWEST else 0.0
        if rise > math.log(_FACTOR) and rise > _DEVIATIONS * statistics.stdev(recent):
            if self._in_a_row < _MOST_IN_A_ROW and not begins_shard:
                self._in_a_row += 1
                return True
            recent.clear()
        self._in_a_row = 0
        recent.append(value)
        return False

    def state(self) -> list[float]:
        return [self._in_a_row, *self._logarithms]
