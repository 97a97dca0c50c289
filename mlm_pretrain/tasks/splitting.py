"""Divide labelled examples into parts to learn from and parts to score on."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.tasks.examples import Example

Split = tuple[list[Example], list[Example]]  # to learn from, and to score on


def likeness_of(texts: Sequence[str]) -> tuple[str, ...]:
    """What copies have in common, which may differ in case, spacing and punctuation."""
    return tuple(re.sub(r"[\W_]+", "", text.casefold()) or text for text in texts)


def folds_of(examples: Sequence[Example], count: int) -> NDArray[np.int64]:
    """Each class is spread over the folds. Copies of a text share one, or a model would be scored on what it saw."""
    in_order = dict.fromkeys(likeness_of(one.texts) for one in sorted(examples, key=lambda one: one.labels))
    fold_of = {texts: number % count for number, texts in enumerate(in_order)}
    return np.array([fold_of[likeness_of(example.texts)] for example in examples])


def splits_of(examples: Sequence[Example], count: int) -> list[Split]:
    """One for each fold, unless either side would be empty."""
    folds = [*zip(examples, folds_of(examples, count).tolist(), strict=True)]
    splits = [([a for a, its in folds if its != fold], [b for b, its in folds if its == fold]) for fold in range(count)]
    return [split for split in splits if all(split)]
