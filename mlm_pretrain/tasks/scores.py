"""Accuracy, micro and macro F1, and entity F1."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.formats.tags import entities

Labels = Sequence[Sequence[str]]  # for each example


class Outcome(NamedTuple):
    """How one fine-tuning did. With one answer given and one expected for each text, F1 is accuracy."""

    matched: NDArray[np.int64]  # for each example, its given and expected answers that are among the others too
    answers: NDArray[np.int64]  # for each example, its given and expected answers
    macro_f1: float | None

    @property
    def score(self) -> float:
        return float(self.matched.sum() / max(1, self.answers.sum()))

    @property
    def standard_error(self) -> float:
        """Of the score, over the examples. It is at least what one of them counts for."""
        return max(float(np.linalg.norm(self.matched - self.score * self.answers)), 2) / max(1, int(self.answers.sum()))


def judge(expected: Labels, given: Labels, *, tagging: bool) -> Outcome:
    read = entities if tagging else set
    pairs = [(read(right), read(ours)) for right, ours in zip(expected, given, strict=True)]
    matched = np.array([2 * len(right & ours) for right, ours in pairs])
    answers = np.array([len(right) + len(ours) for right, ours in pairs])
    return Outcome(matched, answers, None if tagging else _macro_f1(pairs))


def _macro_f1(pairs: Sequence[tuple[set[Any], set[Any]]]) -> float:
    """Over the classes that are expected or given, as in scikit-learn."""
    hits = Counter(label for right, ours in pairs for label in right & ours)
    mentions = Counter(label for right, ours in pairs for label in (*right, *ours))
    return fmean(2 * hits[label] / count for label, count in mentions.items())
