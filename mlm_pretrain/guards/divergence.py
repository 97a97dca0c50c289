"""Whether the model has gone bad, which the training loss cannot say: that also rises when the text gets harder.

The probe is a few fixed records. The model has gone bad if its loss on them has risen while it was trained on junk.
It has too if that loss has risen far, to what the tokens' frequencies alone would give, unless it has merely moved on
to other text: then it does no worse on that text than the checkpoint from before the rise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from mlm_pretrain.common import formatting, log
from mlm_pretrain.config.train import OptimizingSettings
from mlm_pretrain.guards.blame import Divergence
from mlm_pretrain.run import probe_store
from mlm_pretrain.run.outliers import by_chance
from mlm_pretrain.run.progress import ShardSlice
from mlm_pretrain.text.records import Record

_TOKENS = 2048
_RISKY = ("lr", "weight_decay", "dropout", "mask_rate")


def margin(labels: int) -> float:
    """The least change in a loss that is worth a look."""
    return max(1.0, by_chance(labels))


@dataclass
class _Memory:
    """What a checkpoint keeps, beside the name of the records."""

    settings: dict[str, float | None]  # the risky ones, as they were at the healthy step
    healthy_step: int | None = None  # the newest checkpoint with a loss near the best, which is not pruned
    best: float = math.inf
    at_checkpoint: float = math.inf  # or lower, if it has been since
    is_language: bool = False  # A run on protein, say, has no junk to fear.


class DivergenceMonitor:
    """It goes on from the state in `checkpoint`. `screen` says why a claim is junk, if it is."""

    def __init__(
        self,
        optimizing: OptimizingSettings,
        checkpoint: Path | None,
        loss_now: Callable[[Sequence[Record]], float],
        loss_at: Callable[[int | None, Sequence[Record]], float],
        screen: Callable[[int], str | None],
        is_language: Callable[[int], bool],
    ) -> None:
        self._optimizing, self._loss, self._loss_at = optimizing, loss_now, loss_at
        self._screen, self._is_language = lru_cache(1000)(screen), lru_cache(1000)(is_language)
        self._settings = {name: getattr(optimizing, name) for name in _RISKY}
        stored = probe_store.load(checkpoint) if checkpoint else {}
        self._records = [Record(*np.array(columns, np.int64)) for columns in stored.pop(probe_store.RECORDS, ())]
        self._memory = _Memory(**stored) if stored else _Memory(self._settings)
        self._recent: list[Record] = []
        self._current: list[int] = []  # the claims of those
        self._since_check: dict[int, str] = {}  # claims, and what tells their shards from others
        self._since_checkpoint: set[int] = set()

    def see(self, records: Sequence[Record], shard_slices: Sequence[ShardSlice]) -> None:
        """Before each step."""
        self._current = [shard_slice.claim for shard_slice in shard_slices]
        self._since_check |= {
            shard_slice.claim: f"{shard_slice.name} {shard_slice.sha256}" for shard_slice in shard_slices
        }
        self._since_checkpoint.update(self._current)
        if useful := [record for record in records if len(record.labelled)]:
            tokens = sum(len(record.ids) for record in useful)
            self._recent = useful[:: math.ceil(tokens / _TOKENS)]  # from each of its shards
            if not self._records or (not self._memory.is_language and self._is_current_language()):
                self._adopt_recent()

    def check(self, step: int, *, learning: bool = False) -> float | None:
        """Return the loss, or raise Ruin. Be `learning` only at fixed steps, so that a resume has the same probe."""
        if not self._records or not self._recent:
            self._since_check.clear()
            return None
        memory, loss, enough = self._memory, self._loss(self._records), margin(_labels(self._records))
        is_far = loss > max(memory.best + enough, _entropy(self._records))
        if memory.is_language and (is_far or loss > memory.at_checkpoint + enough / 2) and (junk := self._junk()):
            raise self._divergence(step, loss, junk)
        if is_far:
            if not math.isfinite(loss) or not self._has_moved_on():
                raise self._divergence(step, loss, {})
            log.warning(
                "the model is learning the new text, but forgetting the old, on which its loss rose from %s to %s. "
                "%s protects against that.",
                *(formatting.figure(memory.best), formatting.figure(loss)),
                "A higher --replay" if self._optimizing.continual else "--continual",
            )
        if is_far or (learning and _labels(self._recent) > 2 * _labels(self._records)):  # It began with a short step.
            loss = self._adopt_recent()
        elif learning:
            memory.best, memory.at_checkpoint = min(memory.best, loss), min(memory.at_checkpoint, loss)
        self._since_check.clear()
        return loss

    def has_higher_lr(self) -> bool:
        """Than the last healthy checkpoint had."""
        return (self._settings["lr"] or 0) > (self._memory.settings["lr"] or 0)

    def vouch(self, step: int, saved_step: int, *, on_trial: bool = False) -> probe_store.State | None:
        """Check the model for a checkpoint, and return the state to put in it. Settings `on_trial` are not healthy."""
        loss, memory = self.check(step), self._memory
        self._since_checkpoint.clear()
        if loss is not None:
            memory.at_checkpoint = loss
            if not on_trial and loss < memory.best + margin(_labels(self._records)) / 4:
                memory.healthy_step, memory.settings = saved_step, self._settings
        records = [[column.tolist() for column in record] for record in self._records]
        return asdict(memory) | {probe_store.RECORDS: records} if records else None

    def _is_current_language(self) -> bool:
        """A step of replay alone has no shard to tell by."""
        return all(map(self._is_language, self._current)) if self._current else self._memory.is_language

    def _junk(self) -> dict[int, str]:
        return {claim: why for claim in sorted(self._since_checkpoint) if (why := self._screen(claim))}

    def _has_moved_on(self) -> bool:
        before = self._loss_at(self._memory.healthy_step, self._recent)
        return self._loss(self._recent) < before + margin(_labels(self._recent)) / 2

    def _divergence(self, step: int, loss: float, junk: dict[int, str]) -> Divergence:
        memory = self._memory
        raised = {name: was for name, was in memory.settings.items() if (self._settings[name] or 0) > (was or 0)}
        return Divergence(step, memory.best, loss, self._since_check, junk, raised, memory.healthy_step)

    def _adopt_recent(self) -> float:
        self._records = [Record(*record) for record in self._recent]
        self._memory.best = self._memory.at_checkpoint = self._loss(self._records)
        self._memory.is_language = self._is_current_language()
        return self._memory.best


def _labels(records: Sequence[Record]) -> int:
    return sum(len(record.labelled) for record in records)


def _entropy(records: Sequence[Record]) -> float:
    """The loss of knowing how often each token occurs in them, and nothing else."""
    tokens = np.concatenate([np.where(labels, labels, ids) for ids, labels in records])
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return float(-(shares * np.log(shares)).sum())
