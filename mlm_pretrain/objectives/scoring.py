"""Have an objective score its model on examples: in batches, in fp32, and without dropout or gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from mlm_pretrain.common import formatting
from mlm_pretrain.common.worker_process import Cancelled
from mlm_pretrain.hardware.device import tune, without_tf32
from mlm_pretrain.hardware.memory import if_out_of_memory
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.forward_choice import choose_scoring_forward
from mlm_pretrain.models.model import Model
from mlm_pretrain.objectives.base import Objective
from mlm_pretrain.run.metric import LOSS, TASK
from mlm_pretrain.text.records import Record

# The size of a batch. Not --batch-size, so that the scores do not depend on that even in their last bits.
_MOST_EXAMPLES, _MOST_TOKENS = 8, 4096


def evaluate(
    objective: Objective, forward: Forward, examples: Sequence[Record], stopping: Callable[[], bool] = lambda: False
) -> dict[str, Any]:
    """A line of eval.jsonl, in which a figure that is not finite is None. It raises Cancelled once `stopping()`."""
    longest, labelled = max(len(example.ids) for example in examples), [one for one in examples if len(one.labelled)]
    size = max(1, min(_MOST_EXAMPLES, _MOST_TOKENS // longest))
    with scoring(objective, longest):
        figures = objective.score(forward, in_batches(objective.model, labelled, size, stopping))
    line = {key: value if math.isfinite(value) else None for key, value in figures.items()}
    return line if objective.metric == LOSS else line | objective.metric.to_json()


@contextmanager
def scoring(objective: Objective, longest: int) -> Iterator[None]:
    model = objective.model
    lack_of_memory = (
        f"{model.device} ran out of memory while scoring records of up to {longest} tokens. "
        "Evaluate on shorter ones, with a lower --max-length."
    )
    objective.extras.eval()
    with torch.no_grad(), if_out_of_memory(lack_of_memory), model.in_mode(training=False), without_tf32(model.device):
        yield


def in_batches(model: Model, examples: Sequence[Record], size: int, stopping: Callable[[], bool]) -> Iterator[Batch]:
    for start in range(0, len(examples), size):
        if stopping():
            raise Cancelled
        yield model.batch(examples[start : start + size]).to(model.device)


def evaluate_on(device: torch.device, objective: Objective, examples: Sequence[Record]) -> dict[str, Any]:
    return evaluate(objective, forward_on(device, objective), examples)


def forward_on(device: torch.device, objective: Objective) -> Forward:
    """For a model that is not being trained: the same path, and so the same scores, as during a run."""
    tune(device)
    with if_out_of_memory(f"The model does not fit in the memory of {device}. Free some, or choose another --device."):
        objective.move_to(device)
        return choose_scoring_forward(objective.model, device)


def describe(line: dict[str, Any]) -> str:
    figures = {key: math.inf if value is None else value for key, value in line.items()}
    if means := line.get("retrieval"):
        rows = (
            f"{name}: {', '.join(f'{key} {value:.1f}' for key, value in own.items())}" for name, own in means.items()
        )
        return "; ".join(reversed([*rows]))
    if line.get("name") == TASK:
        return f"{line['metric']} {figures['score']:.1f} of a linear probe on {line['labels']:,} examples"
    words = [f"{line['metric']} {formatting.loss(figures['score'])}"] if "metric" in line else []
    words.append(f"loss {formatting.loss(figures['loss'])}")
    if "perplexity" in line:
        words.append(f"perplexity {formatting.figure(figures['perplexity'])}, accuracy {figures['accuracy']:.1%}")
    return f"{', '.join(words)} on {line['labels']:,} labels"
