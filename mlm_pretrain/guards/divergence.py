"""Whether the model has diverged, which the training loss cannot say: that also rises when the text gets harder.

The monitor scores the model on the *probe*, a few fixed training examples. The model has diverged if that score has
got worse while it was trained on junk. It has too if the score has become that of a useless model, unless training has
merely moved on to other text: then the model does no worse on that text than the last healthy checkpoint.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np

from mlm_pretrain.common import formatting, log
from mlm_pretrain.config.features import Features
from mlm_pretrain.config.train import OptimizingSettings
from mlm_pretrain.guards.junk_screen import JunkScreen
from mlm_pretrain.run import probe_store
from mlm_pretrain.run.metric import DivergenceLimits, Metric
from mlm_pretrain.run.progress import ShardSlice
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.text.records import Record, count_labels

_PROBE_TOKENS = 2048
_RISKY = ("lr", "weight_decay", "dropout", "mask_rate")  # settings that can cause a divergence when they are raised


@dataclass(eq=False)
class Divergence(Exception):
    step: int
    change: str  # of the score on the probe, in words
    suspects: Mapping[int, str]  # the claims since the model was last seen to be good, each with its identity
    junk: Mapping[int, str]  # the claims since the checkpoint that are not language, and why
    raised: Mapping[str, float | None]  # the settings that are higher than the checkpoint's, with what they were
    healthy_step: int | None  # the last checkpoint from before any sign of the divergence

    def __str__(self) -> str:
        return f"the model went bad by step {self.step}: {self.change}"


class Scorer(Protocol):
    """evaluation/divergence_scorer.py has it. For costs, see run/metric.py."""

    metric: Metric

    def limits(self, examples: Sequence[Record]) -> DivergenceLimits: ...
    def cost_now(self, examples: Sequence[Record]) -> float: ...
    def cost_at(self, step: int | None, examples: Sequence[Record]) -> float: ...


@dataclass
class _State:
    """What a checkpoint keeps of the monitor, besides the digest of the probe."""

    settings: dict[str, float | None]  # the risky ones, as they were at the healthy step
    healthy_step: int | None = None  # the newest checkpoint with a cost near the best, which is not pruned
    best: float = math.inf  # cost on the probe
    at_checkpoint: float = math.inf  # the cost at the last checkpoint, or a lower one since
    is_language: bool = False  # whether the probe is. A run on protein, say, has no junk to fear.


class DivergenceMonitor:
    """Goes on from its state in `checkpoint`. `shard_of` opens a claim, given its number."""

    def __init__(
        self,
        scorer: Scorer,
        screen: JunkScreen,
        shard_of: Callable[[int], Shard],
        optimizing: OptimizingSettings,
        features: Features,
        checkpoint: Path | None,
    ) -> None:
        self._scorer, self._features = scorer, features
        self._why_junk = lru_cache(1000)(lambda claim: screen(shard_of(claim)) if features.blame_junk else None)
        self._is_language = lru_cache(1000)(lambda claim: screen.is_surely_language(shard_of(claim)))
        self._settings = {name: getattr(optimizing, name) for name in _RISKY}
        stored = probe_store.load(checkpoint) if checkpoint else {}
        self._probe = [
            Record(*(np.array(one, np.int64) for one in columns)) for columns in stored.pop(probe_store.RECORDS, ())
        ]
        self._state = _State(**stored) if stored else _State(self._settings)
        self._recent: list[Record] = []  # a sample of the last step's examples
        self._recent_claims: list[int] = []
        self._since_check: dict[int, str] = {}  # claims, and what tells their shards from others
        self._since_checkpoint: set[int] = set()

    def before_step(self, examples: Sequence[Record], shard_slices: Sequence[ShardSlice]) -> None:
        self._recent_claims = [shard.claim for shard in shard_slices]
        self._since_check |= {shard.claim: f"{shard.name} {shard.sha256}" for shard in shard_slices}
        self._since_checkpoint.update(self._recent_claims)
        if labelled := [example for example in examples if len(example.labelled)]:
            tokens = sum(len(example.ids) for example in labelled)
            self._recent = labelled[:: math.ceil(tokens / _PROBE_TOKENS)]  # from each of the step's shards
            if not self._probe or (not self._state.is_language and self._is_recent_language()):
                self._take_new_probe()

    def check(self, step: int, *, planned: bool = False) -> float | None:
        """Return the cost on the probe, or raise Divergence.

        Only `planned` checks, which come at fixed steps, note a new best cost, so that a resume has the same state.
        """
        if not self._probe or not self._recent:
            self._since_check.clear()
            return None
        state, cost, (margin, useless) = (
            self._state,
            self._scorer.cost_now(self._probe),
            self._scorer.limits(self._probe),
        )
        is_far = cost > max(state.best + margin, self._scorer.metric.cost(useless))
        if state.is_language and (is_far or cost > state.at_checkpoint + margin / 2) and (junk := self._junk()):
            raise self._divergence(step, cost, junk)
        if is_far:
            if not math.isfinite(cost) or not self._has_moved_on():
                raise self._divergence(step, cost, {})
            log.warning(
                "the model is learning the new text, but forgetting the old, on which its %s %s. "
                "%s protects against that.",
                *(self._scorer.metric.name, self._change_to(cost), self._features.remedy_for_forgetting),
            )
        is_too_small = count_labels(self._recent) > 2 * count_labels(self._probe)  # The probe is from a short step.
        if is_far or (planned and is_too_small):
            cost = self._take_new_probe()
        elif planned:
            state.best, state.at_checkpoint = min(state.best, cost), min(state.at_checkpoint, cost)
        self._since_check.clear()
        return cost

    def check_for_checkpoint(self, step: int, saved_step: int, *, on_trial: bool) -> probe_store.State | None:
        """Return the state to put in the checkpoint. With settings that are `on_trial`, it is not called healthy."""
        cost, state = self.check(step), self._state
        self._since_checkpoint.clear()
        if cost is not None:
            state.at_checkpoint = cost
            if not on_trial and cost < state.best + self._scorer.limits(self._probe).margin / 4:
                state.healthy_step, state.settings = saved_step, self._settings
        records = [[column.tolist() for column in example[:3] if column is not None] for example in self._probe]
        return asdict(state) | {probe_store.RECORDS: records} if records else None

    def has_higher_lr(self) -> bool:
        """Whether --lr is above that of the last healthy checkpoint."""
        return "lr" in self._raised_settings()

    def _raised_settings(self) -> dict[str, float | None]:
        return {name: was for name, was in self._state.settings.items() if (self._settings[name] or 0) > (was or 0)}

    def _is_recent_language(self) -> bool:
        """A step of replay alone has no shard to tell by."""
        return all(map(self._is_language, self._recent_claims)) if self._recent_claims else self._state.is_language

    def _junk(self) -> dict[int, str]:
        return {claim: why for claim in sorted(self._since_checkpoint) if (why := self._why_junk(claim))}

    def _has_moved_on(self) -> bool:
        before = self._scorer.cost_at(self._state.healthy_step, self._recent)
        return self._scorer.cost_now(self._recent) < before + self._scorer.limits(self._recent).margin / 2

    def _divergence(self, step: int, cost: float, junk: dict[int, str]) -> Divergence:
        change = f"its {self._scorer.metric.name} on records that it knew {self._change_to(cost)}"
        return Divergence(step, change, self._since_check, junk, self._raised_settings(), self._state.healthy_step)

    def _change_to(self, cost: float) -> str:
        metric = self._scorer.metric
        best, now = (formatting.figure(metric.score(one)) for one in (self._state.best, cost))
        return f"{metric.worsened} from {best} to {now}"

    def _take_new_probe(self) -> float:
        self._probe = [Record(*example[:3]) for example in self._recent]  # as a resume would read them back
        self._state.best = self._state.at_checkpoint = self._scorer.cost_now(self._probe)
        self._state.is_language = self._is_recent_language()
        return self._state.best
