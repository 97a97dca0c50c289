"""The learning rate, and which examples make each step. docs/fine-tuning.md#defaults has the measurements."""

import random
from collections.abc import Sequence
from typing import Any

from mlm_pretrain.finetuning.examples import Example

_EPOCHS, _MOST_EPOCHS, _LEAST_STEPS = 4, 50, 500
_POOL = 20  # steps whose examples are sorted by length together


def default_lr(config: Any) -> float:
    """1e-3 for two layers of 128, and 3e-5 for a base model."""
    return float(f"{min(1e-3, max(1e-5, 0.3 / (config.num_hidden_layers * config.hidden_size))):.0e}")


def default_epochs(examples: int, batch_size: int) -> int:
    steps = -(-examples // batch_size)
    return min(_MOST_EPOCHS, max(_EPOCHS, -(-_LEAST_STEPS // steps)))


def plan_steps(examples: Sequence[Example], epochs: int, batch_size: int, seed: int) -> list[list[int]]:
    """The numbers of each step's examples, which are of like length: in letters, to be the same for every model."""
    rng, lengths = random.Random(seed), [len(" ".join(example.texts)) for example in examples]
    steps = []
    for _ in range(epochs):
        pools = _cut(rng.sample(range(len(examples)), len(examples)), _POOL * batch_size)
        epoch = [step for pool in pools for step in _cut(sorted(pool, key=lengths.__getitem__), batch_size)]
        steps += rng.sample(epoch, len(epoch))
    return steps


def _cut(numbers: list[int], size: int) -> list[list[int]]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]
