"""What --continual stands for. It is resolved here, and each part asks only for its own feature."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mlm_pretrain.config.families import EMBEDDING
from mlm_pretrain.config.train import REPLAY

MIXED_SHARDS = 4


@dataclass(frozen=True, kw_only=True)
class Features:
    """The schedule and the last step also follow from the mode: see recipes.py and `OptimizingSettings`."""

    replay: float  # the share of a step
    repeats: bool  # go over the latest text again while the score improves
    mixed_shards: int  # how many a step draws on
    skip_copies: bool  # of shards that have been trained
    ema: bool  # A checkpoint's model is the EMA of the weights, so a run can end without a decay of the rate.
    skip_spikes: bool
    screen: bool  # quarantine junk before it is trained
    blame_junk: bool  # quarantine junk that has made the model diverge
    score_at_rest: bool
    keep_first_model: bool
    may_blend_back: bool  # A model that has lost to the first is taken back towards it.
    thin_checkpoints: bool  # keep a few older ones, spread over time
    remedy_for_forgetting: str

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """`settings` are a run's, as settings.json has them. Those of the first release have none of these keys."""
        continual, replay, screen = settings.get("continual", False), settings.get("replay"), settings.get("screen")
        replay = REPLAY * continual if replay is None else replay
        may_blend_back = bool(settings.get("task")) or settings.get("objective") == EMBEDDING
        return cls(
            replay=replay,
            repeats=continual and replay > 0,
            mixed_shards=MIXED_SHARDS if continual else 1,
            skip_copies=continual,
            ema=continual,
            skip_spikes=continual,
            screen=continual if screen is None else screen,
            blame_junk=screen is not False,
            score_at_rest=continual or may_blend_back,
            keep_first_model=continual or may_blend_back,
            may_blend_back=may_blend_back,
            thin_checkpoints=continual,
            remedy_for_forgetting="A higher --replay" if continual else "--continual",
        )
