"""How far apart two equally good models may score, by the luck of the seeds and of the test file."""

from collections.abc import Sequence

import numpy as np

from mlm_pretrain.tasks.scores import Outcome

_CONFIDENCE = 0.95
_DRAWS = 10_000


def noise(first: Sequence[Outcome], second: Sequence[Outcome]) -> float | None:
    """The difference of the means that chance exceeds once in twenty times. One seed does not show it.

    A draw of chance is the sum of two. The seeds' is from Student's t, as in a paired t-test. The test file's is from
    a paired permutation test: equally good models might as well have swapped any example's answers.
    """
    if (seeds := len(first)) < 2:
        return None
    rng = np.random.default_rng(0)
    differences = [b.score - a.score for a, b in zip(first, second, strict=True)]
    of_seeds = rng.standard_t(seeds - 1, _DRAWS) * np.std(differences, ddof=1) / seeds**0.5

    a, b = (np.sum([(one.matched, one.answers) for one in side], axis=0, dtype=float) for side in (first, second))
    gaps = (b - a)[:, (a != b).any(axis=0)]
    swapped = np.array([gaps @ (rng.random(gaps.shape[1]) < 0.5) for _ in range(_DRAWS)])
    a, b = a.sum(axis=1) + swapped, b.sum(axis=1) - swapped
    of_examples = b[:, 0] / b[:, 1] - a[:, 0] / a[:, 1]
    return float(np.quantile(abs(of_seeds + of_examples), _CONFIDENCE))
