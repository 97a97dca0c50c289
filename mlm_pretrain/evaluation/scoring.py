"""A model's scores on records."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlm_pretrain.common import UserError, formatting
from mlm_pretrain.config.train import DeviceSettings, OptimizingSettings
from mlm_pretrain.models.model import Model
from mlm_pretrain.text.records import Record
from mlm_pretrain.training.memory import is_out_of_memory
from mlm_pretrain.training.step import Learner

# The size of a batch. Not --batch-size, so that the scores do not depend on that even in their last bits.
_MOST_RECORDS, _MOST_TOKENS = 8, 4096


def evaluate(
    learner: Learner, records: Sequence[Record], stopping: Callable[[], bool] = lambda: False
) -> dict[str, Any] | None:
    """The loss, perplexity, accuracy and number of labels. None if `stopping()` came first."""
    total, labels, correct = 0.0, 0, 0
    longest = max(len(record.ids) for record in records)
    size = max(1, min(_MOST_RECORDS, _MOST_TOKENS // longest))
    for start in range(0, len(records), size):
        if stopping():
            return None
        try:
            batch = learner.score(records[start : start + size])
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"{learner.device} ran out of memory while scoring records of up to {longest} tokens. "
                "Evaluate on shorter ones, with a lower --max-length."
            ) from None
        total, labels, correct = total + batch[0], labels + batch[1], correct + batch[2]
    loss = total / labels
    finite = math.isfinite(loss)
    perplexity = math.exp(loss) if finite and loss < 700 else None
    return {"loss": loss if finite else None, "perplexity": perplexity, "accuracy": correct / labels, "labels": labels}


def evaluate_model(model: Model, records: Sequence[Record], device: torch.device) -> dict[str, Any]:
    """For a model that is not being trained: the same path, and so the same scores, as during a run."""
    return evaluate(Learner(model, OptimizingSettings(), DeviceSettings(precision="fp32"), device), records) or {}


def describe(scores: dict[str, Any]) -> str:
    loss, perplexity = (math.inf if scores[key] is None else scores[key] for key in ("loss", "perplexity"))
    accuracy = f"accuracy {scores['accuracy']:.1%} on {scores['labels']:,} labels"
    return f"loss {formatting.loss(loss)}, perplexity {formatting.figure(perplexity)}, {accuracy}"
