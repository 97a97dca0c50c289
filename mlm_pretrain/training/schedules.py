"""The learning rate as a function of the step, so that there is no scheduler state to save."""

import math
from dataclasses import dataclass

from mlm_pretrain.config.train import FULL_STEP, OptimizingSettings
from mlm_pretrain.run.finish import Finish

_SHORTEST_RISE, _LONGEST_RISE = 20, 100  # steps, from zero


@dataclass(frozen=True)
class Schedule:
    """Equal to transformers' schedules of the same names, and to torch's CosineAnnealingWarmRestarts.

    `settings` have been resolved by their recipe.
    """

    settings: OptimizingSettings
    finish: Finish | None = None

    @property
    def last_step(self) -> int | None:
        ends = (self.settings.max_steps, sum(self.finish) if self.finish else None)
        return min((end for end in ends if end is not None), default=None)

    def is_over(self, done: int) -> bool:
        return self.last_step is not None and done >= self.last_step

    def rate(self, done: int) -> float:
        """The rate of the step that follows `done` steps, before its `factor`."""
        if self.finish and self.last_step and done >= self.finish.from_step:
            left = (self.last_step - done) / (self.last_step - self.finish.from_step)
            return self._planned(self.finish.from_step) * left
        return self._planned(done)

    def factor(self, records: int) -> float:
        """Under `growing`, a step's rate goes with the square root of the records that it has."""
        return math.sqrt(min(max(1, records), FULL_STEP) / FULL_STEP) if self.settings.schedule == "growing" else 1.0

    def rate_after(self, done: int, previous: float | None) -> float:
        """As `rate`, but if the last step had less than this schedule says, the rate rises to it gradually.

        That happens after a resume with a later end or a higher rate. It needs no state, so it resumes exactly too.
        """
        rate = self.rate(done)
        if previous is None or previous >= self.rate(done - 1) * (1 - 1e-9):  # Dividing by `factor` has rounded it.
            return rate
        warmup = self.settings.warmup_steps or 0
        goal = self._planned(warmup) if done < warmup else rate
        return min(rate, previous + max(rate, goal) / min(max(warmup, _SHORTEST_RISE), _LONGEST_RISE))

    def _planned(self, done: int) -> float:
        settings = self.settings
        peak, warmup = settings.lr or 0.0, settings.warmup_steps or 0
        if done < warmup:
            return peak * done / warmup
        if settings.schedule in ("constant", "growing"):
            return peak
        if settings.schedule == "cosine-restarts":
            share = _share_of_period(done - warmup, settings.restart_steps, settings.restart_multiplier)
            return settings.restart_floor + (peak - settings.restart_floor) * (1 + math.cos(math.pi * share)) / 2
        length = settings.max_steps or 0
        decay = length - warmup
        if settings.schedule == "wsd":
            decay = min(decay, settings.decay_steps or 0)
        left = min(1.0, (length - done) / max(1, decay))
        return peak * ((1 - math.cos(math.pi * left)) / 2 if settings.schedule == "cosine" else left)


def _share_of_period(done: int, period: int, multiplier: int) -> float:
    """How far `done` is into its period. It takes no logarithm, which can put a restart one step late."""
    while multiplier > 1 and done >= period:
        done, period = done - period, period * multiplier
    return done % period / period
