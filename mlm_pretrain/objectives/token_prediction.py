"""What the masked and the causal objective share: cross-entropy over the vocabulary at each labelled position."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward, Term
from mlm_pretrain.models.model import Model
from mlm_pretrain.objectives.base import Objective, ObjectiveSettings
from mlm_pretrain.objectives.step_pass import MicroBatch, StepPass
from mlm_pretrain.run.metric import DivergenceLimits, loss_margin
from mlm_pretrain.text.records import Record, count_labels

_LARGEST_EXPONENT = 700  # that a float can hold


class TokenPrediction(Objective):
    samples_vocabulary: ClassVar[bool] = False

    def __init__(self, model: Model, settings: ObjectiveSettings) -> None:
        super().__init__(model, settings)
        model.take_new_head()

    def backward(self, step: StepPass) -> None:
        for micro in step:
            on_layer_done = step.on_layer_done if step.is_last else None
            losses = step.forward.backpropagate(
                micro.batch, step.weight, on_layer_done, self._term(step, micro), sampled=self.samples_vocabulary
            )
            step.record(micro.slots, losses)

    def _term(self, step: StepPass, micro: MicroBatch) -> Term | None:
        """Any loss besides the tokens'."""
        return None

    def score(self, forward: Forward, batches: Iterable[Batch]) -> dict[str, Any]:
        sums, labels = torch.zeros(2, dtype=torch.float64, device=self.model.device), 0
        for batch in batches:
            labels += len(batch.labels)
            sums += forward.grade(batch)
        loss, accuracy = (total / labels for total in sums.tolist())
        perplexity = math.exp(loss) if loss < _LARGEST_EXPONENT else math.inf
        return {"loss": loss, "perplexity": perplexity, "accuracy": accuracy, "labels": labels}

    def divergence_limits(self, examples: Sequence[Record]) -> DivergenceLimits:
        """A model is useless if the tokens' frequencies alone predict as well, which is at their entropy."""
        tokens = np.concatenate([np.where(example.labels, example.labels, example.ids) for example in examples])
        shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
        return DivergenceLimits(loss_margin(count_labels(examples)), useless=float(-(shares * np.log(shares)).sum()))
