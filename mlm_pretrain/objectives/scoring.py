"""Have an objective score its model on examples: in batches, in fp32, and without dropout or gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mlm_pretrain.common import formatting
from mlm_pretrain.common.worker_process import Cancelled
from mlm_pretrain.hardware.device import tune, without_tf32
from mlm_pretrain.hardware.memory import if_out_of_memory
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.forward_choice import choose_scoring_forward
from mlm_pretrain.objectives.base import Objective
from mlm_pretrain.run.metric import LOSS
from mlm_pretrain.text.records import Record

# The size of a batch. Not --batch-size, so that the scores do not depend on that even in their last bits.
_MOST_EXAMPLES, _MOST_TOKENS = 8, 4096


@torch.no_grad()
def evaluate(
    objective: Objective, forward: Forward, examples: Sequence[Record], stopping: Callable[[], bool] = lambda: False
) -> dict[str, Any]:
    """A line of eval.jsonl, in which a figure that is not finite is None. It raises Cancelled once `stopping()`."""
    model, longest = objective.model, max(len(example.ids) for example in examples)
    size = max(1, min(_MOST_EXAMPLES, _MOST_TOKENS // longest))
    labelled = [example for example in examples if len(example.labelled)]

    def batches() -> Iterator[Batch]:
        for start in range(0, len(labelled), size):
            if stopping():
                raise Cancelled
            yield model.batch(labelled[start : start + size]).to(model.device)

    lack_of_memory = (
        f"{model.device} ran out of memory while scoring records of up to {longest} tokens. "
        "Evaluate on shorter ones, with a lower --max-length."
    )
    objective.extras.eval()
    with if_out_of_memory(lack_of_memory), model.in_mode(training=False), without_tf32(model.device):
        figures = objective.score(forward, batches())
    line = {key: value if math.isfinite(value) else None for key, value in figures.items()}
    return line if objective.metric == LOSS else line | objective.metric.to_json()


def evaluate_on(device: torch.device, objective: Objective, examples: Sequence[Record]) -> dict[str, Any]:
    """For a model that is not being trained: the same path, and so the same scores, as during a run."""
    tune(device)
    with if_out_of_memory(f"The model does not fit in the memory of {device}. Free some, or choose another --device."):
        objective.move_to(device)
        forward = choose_scoring_forward(objective.model, device)
    return evaluate(objective, forward, examples)


def describe(line: dict[str, Any]) -> str:
    figures = {key: math.inf if value is None else value for key, value in line.items()}
    words = [f"{line['metric']} {formatting.loss(figures['score'])}"] if "metric" in line else []
    words.append(f"loss {formatting.loss(figures['loss'])}")
    if "perplexity" in line:
        words.append(f"perplexity {formatting.figure(figures['perplexity'])}, accuracy {figures['accuracy']:.1%}")
    return f"{', '.join(words)} on {line['labels']:,} labels"
