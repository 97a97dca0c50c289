"""The learning rate, and which examples make each step. docs/fine-tuning.md#defaults says how they were chosen."""

import random
import re
from collections.abc import Sequence
from typing import Any

from mlm_pretrain.tasks.examples import Example

_EPOCHS, _MOST_EPOCHS, _LEAST_STEPS = 3, 40, 600
_SMALL = 4 * 256  # layers × width
_POOL = 50  # steps whose examples are sorted by length together
_TOKEN = re.compile(r"[A-Za-z]{1,9}|\d{1,3}|\S")  # roughly, so that the steps are the same under every tokenizer


def default_lr(config: Any) -> float:
    """1e-3 for two layers of 128, and 3e-5 for a base model."""
    return float(f"{min(1e-3, max(1e-5, 0.3 / _size(config))):.0e}")


def wants_dropout(config: Any) -> bool:
    """A small model learns as well without it, in three quarters of the time."""
    return _size(config) > _SMALL


def _size(config: Any) -> int:
    return int(config.num_hidden_layers * config.hidden_size)


def default_epochs(examples: int, batch_size: int) -> int:
    steps = -(-examples // batch_size)
    return min(_MOST_EPOCHS, max(_EPOCHS, -(-_LEAST_STEPS // steps)))


def plan_steps(examples: Sequence[Example], epochs: int, batch_size: int, seed: int) -> list[list[int]]:
    """The numbers of each step's examples, which are of like length, to spare padding."""
    rng, lengths = random.Random(seed), [len(_TOKEN.findall(" ".join(example.texts))) for example in examples]
    steps = []
    for _ in range(epochs):
        pools = _cut(rng.sample(range(len(examples)), len(examples)), _POOL * batch_size)
        epoch = [step for pool in pools for step in _cut(sorted(pool, key=lengths.__getitem__), batch_size)]
        steps += rng.sample(epoch, len(epoch))
    return steps


def _cut(numbers: list[int], size: int) -> list[list[int]]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]
