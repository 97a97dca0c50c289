"""Accuracy, micro and macro F1, and entity F1."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.formats.tags import entities
from mlm_pretrain.tasks.examples import Example

Labels = Sequence[Sequence[str]]  # for each example
Chances = NDArray[np.float32]


class Answer(NamedTuple):
    labels: list[str]  # of the text, or one for each word
    sureness: Chances  # of each decision: of the class, of having each class or not, or of each word's tag
    chances: Chances | None = None  # of each class of a text


def answer_of(chances: Chances, names: Sequence[str], *, has_several: bool) -> Answer:
    if has_several:
        likely = [names[number] for number in np.flatnonzero(chances > 0.5).tolist()]
        return Answer(likely, np.maximum(chances, 1 - chances), chances)
    return Answer([names[int(chances.argmax())]], chances.max(keepdims=True), chances)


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

    def lead_over(self, other: "Outcome") -> float:
        """On the same examples, in standard errors."""
        own, its = ((one.matched - one.score * one.answers) / max(1, one.answers.sum()) for one in (self, other))
        return (self.score - other.score) / max(float(np.linalg.norm(own - its)), 1e-9)


def outcome_of(examples: Sequence[Example], answers: Sequence[Answer]) -> Outcome:
    return judge([one.labels for one in examples], [one.labels for one in answers], tagging=bool(examples[0].words))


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
    return fmean(2 * hits[label] / count for label, count in mentions.items()) if mentions else 0.0
