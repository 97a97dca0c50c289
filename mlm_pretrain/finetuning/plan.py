"""The learning rate, and which examples make each step. docs/fine-tuning.md#defaults says how they were chosen."""

import random
import re
from collections.abc import Sequence
from typing import Any

from mlm_pretrain.tasks.examples import Example

_EPOCHS, _MOST_EPOCHS, _LEAST_STEPS = 3, 40, 600
_SHARE_OF_LABELS, _GUESSES_SEEN = 0.1, 60_000
_SMALL = 4 * 256  # layers × width
_POOL = 50  # steps whose examples are sorted by length together
_TOKEN = re.compile(r"[A-Za-z]{1,9}|\d{1,3}|\S")  # roughly, so that the steps are the same under every tokenizer


def default_lr(config: Any) -> float:
    """1e-3 for two layers of 128, and 3e-5 for a base model."""
    return float(f"{min(1e-3, max(1e-5, 0.3 / _size(config))):.0e}")


def is_small_model(config: Any) -> bool:
    """Such a model learns as well without dropout, in three quarters of the time."""
    return _size(config) <= _SMALL


def _size(config: Any) -> int:
    return int(config.num_hidden_layers * config.hidden_size)


def default_epochs(examples: int, batch_size: int, least_steps: int = _LEAST_STEPS) -> int:
    steps = -(-examples // batch_size)
    return min(_MOST_EPOCHS, max(_EPOCHS, -(-least_steps // steps)))


def with_guesses(examples: int, guesses: int, epochs: int, batch_size: int, lr: float) -> tuple[int, int, int, float]:
    """With model-labelled text: how often an epoch has each example, the epochs, the batch size and the rate."""
    repeats = max(1, round(_SHARE_OF_LABELS * guesses / examples))
    size = batch_size * min(4, max(1, guesses // (100 * batch_size)))
    seen = max(epochs * examples, min(_GUESSES_SEEN, _MOST_EPOCHS * guesses), _EPOCHS * guesses)
    epochs = max(1, round(seen / (guesses + repeats * examples)))
    return repeats, epochs, size, lr * (size / batch_size) ** 0.5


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
