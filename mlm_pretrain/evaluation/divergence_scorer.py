"""Scores on a few training examples, for guards/divergence.py."""

from collections.abc import Callable, Sequence

import torch

from mlm_pretrain.objectives.base import Objective
from mlm_pretrain.objectives.scoring import evaluate_on
from mlm_pretrain.run.journal import Line
from mlm_pretrain.run.metric import LOSS, DivergenceLimits
from mlm_pretrain.text.records import Record
from mlm_pretrain.training.step import Learner


class DivergenceScorer:
    """`saved` loads the checkpoint of a step."""

    def __init__(self, learner: Learner, saved: Callable[[int | None], Objective]) -> None:
        self._learner, self._saved = learner, saved
        self.metric = LOSS if learner.objective.guarded_by_loss else learner.objective.metric

    def limits(self, examples: Sequence[Record]) -> DivergenceLimits:
        return self._learner.objective.divergence_limits(examples)

    def cost_now(self, examples: Sequence[Record]) -> float:
        """The cost of the live weights or of their EMA, whichever is worse. A checkpoint holds both."""
        lines = [self._learner.score(examples := self._learner.objective.watched_examples(examples))]
        if self._learner.ema and not self._learner.objective.must_beat_first:  # Its EMA may be the first model.
            with self._learner.ema_weights():
                lines.append(self._learner.score(examples))
        return max(map(self._cost, lines))

    def cost_at(self, step: int | None, examples: Sequence[Record]) -> float:
        watched = self._learner.objective.watched_examples(examples)
        return self._cost(evaluate_on(torch.device("cpu"), self._saved(step), watched))

    def _cost(self, line: Line) -> float:
        return self.metric.cost(line["loss" if self.metric == LOSS else "score"])
