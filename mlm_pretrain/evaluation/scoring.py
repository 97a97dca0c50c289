"""A model's scores on records."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlm_pretrain.common import formatting
from mlm_pretrain.hardware.device import tune
from mlm_pretrain.hardware.memory import if_out_of_memory
from mlm_pretrain.models.forward_choice import choose_scoring_forward
from mlm_pretrain.models.model import Model
from mlm_pretrain.text.records import Record
from mlm_pretrain.training.scorer import Scorer
from mlm_pretrain.training.step import Learner

# The size of a batch. Not --batch-size, so that the scores do not depend on that even in their last bits.
_MOST_RECORDS, _MOST_TOKENS = 8, 4096


def evaluate(
    scorer: Learner | Scorer, records: Sequence[Record], stopping: Callable[[], bool] = lambda: False
) -> dict[str, Any] | None:
    """The loss, perplexity, accuracy and number of labels. None if `stopping()` came first."""
    total, labels, correct = 0.0, 0, 0
    longest = max(len(record.ids) for record in records)
    size = max(1, min(_MOST_RECORDS, _MOST_TOKENS // longest))
    for start in range(0, len(records), size):
        if stopping():
            return None
        with if_out_of_memory(
            f"{scorer.device} ran out of memory while scoring records of up to {longest} tokens. "
            "Evaluate on shorter ones, with a lower --max-length."
        ):
            batch = scorer.score(records[start : start + size])
        total, labels, correct = total + batch[0], labels + batch[1], correct + batch[2]
    loss = total / labels
    finite = math.isfinite(loss)
    perplexity = math.exp(loss) if finite and loss < 700 else None
    return {"loss": loss if finite else None, "perplexity": perplexity, "accuracy": correct / labels, "labels": labels}


def evaluate_model(model: Model, records: Sequence[Record], device: torch.device) -> dict[str, Any]:
    """For a model that is not being trained: the same path, and so the same scores, as during a run."""
    tune(device)
    with if_out_of_memory(f"The model does not fit in the memory of {device}. Free some, or choose another --device."):
        model.move_to(device)
        scorer = Scorer(model, choose_scoring_forward(model, device), device)
    return evaluate(scorer, records) or {}


def describe(scores: dict[str, Any]) -> str:
    loss, perplexity = (math.inf if scores[key] is None else scores[key] for key in ("loss", "perplexity"))
    accuracy = f"accuracy {scores['accuracy']:.1%} on {scores['labels']:,} labels"
    return f"loss {formatting.loss(loss)}, perplexity {formatting.figure(perplexity)}, {accuracy}"
