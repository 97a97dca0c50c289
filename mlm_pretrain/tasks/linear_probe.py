"""A cross-validated linear probe: how well a task's labels can be told from frozen vectors.

It is linear discriminant analysis, which has a closed form, so that ten folds cost little more than one.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.tasks.examples import Example, Kind
from mlm_pretrain.tasks.scores import Outcome, judge
from mlm_pretrain.tasks.splitting import folds_of

Matrix = NDArray[np.float64]

_FOLDS = 10
_SHRINKAGE = 0.3  # of the covariance, towards one with equal variances and no correlations


def probe(kind: Kind, examples: Sequence[Example], vectors: Matrix) -> Outcome:
    """`vectors` has a row for each example, or for tags, for each word."""
    names = sorted({label for example in examples for label in example.labels})
    folds = folds_of(examples, _FOLDS)
    rows = [example.labels for example in examples]
    if kind == "tags":
        folds, rows = folds.repeat([*map(len, rows)]), [(tag,) for tags in rows for tag in tags]
    members = np.array([[name in labels for name in names] for labels in rows], dtype=np.float64)
    scores = _cross_validated((vectors - vectors.mean(0)) / (vectors.std(0) + 1e-9), members, folds)
    if kind == "classes":  # It gives as many labels in all as the examples have.
        given = [[names[n] for n in np.flatnonzero(row)] for row in scores > np.quantile(scores, 1 - members.mean())]
    else:
        chosen = (names[number] for number in scores.argmax(1))
        given = [[*islice(chosen, len(example.labels))] for example in examples]
    return judge([example.labels for example in examples], given, tagging=kind == "tags")


def _cross_validated(vectors: Matrix, members: Matrix, folds: NDArray[np.int64]) -> Matrix:
    """Each row's score for each class, from a probe that is fitted to the other folds."""

    def sums(rows: NDArray[np.bool_]) -> Iterator[Matrix]:
        own, classes = vectors[rows], members[rows]
        yield from (classes.sum(0), own.T @ classes, own.T @ (own * classes.sum(1, keepdims=True)))

    scores, in_all = np.empty_like(members), [*sums(folds >= 0)]
    for fold in np.unique(folds):
        counts, totals, products = (whole - part for whole, part in zip(in_all, sums(folds == fold), strict=True))
        means = totals / counts.clip(min=1)
        within = (products - means @ totals.T) / max(1, counts.sum())
        evened = (within.trace() / len(within) + 1e-9) * np.eye(len(within))
        weights = np.linalg.solve((1 - _SHRINKAGE) * within + _SHRINKAGE * evened, means)
        priors = np.where(counts > 0, np.log(counts.clip(min=1)), -1e30)
        scores[folds == fold] = vectors[folds == fold] @ weights - (means * weights).sum(0) / 2 + priors
    return scores
