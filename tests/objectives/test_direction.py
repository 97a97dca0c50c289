"""Whatever is decided from scores follows the direction and the noise that the objective states."""

import pytest

from mlm_pretrain.reports.judging import judge
from mlm_pretrain.run.scores import Scores


def scores(recalls, noise=0.02):
    """The loss goes the same way as the recall, so to decide by it would give the opposite."""
    line = {"name": "a", "digest": "1", "decides": True, "labels": 9, "metric": "recall", "higher_is_better": True}
    return Scores([line | {"step": 10 * n, "loss": x, "score": x, "noise": noise} for n, x in enumerate(recalls)])


@pytest.mark.parametrize(
    ("recalls", "best", "stale", "text"),
    [
        ([0.4, 0.5, 0.6], 20, 0, "Still improving. Held-out recall went from 0.400 at step 0 to 0.600 at step 20 (+50"),
        ([0.4, 0.3, 0.2], 0, 2, "Worse than its start. Held-out recall went from 0.400 at step 0 to 0.200 at step 20"),
        ([0.4, 0.7, 0.6], 10, 1, "Overfitting since step 10. The recall was highest there, 0.700."),
        ([0.4, 0.6, 0.59, 0.59], 10, 2, "Levelled off."),
        ([0.4, 0.41, 0.415], 20, 0, "No clear gain."),
    ],
)
def test_best_patience_and_the_verdict_where_higher_is_better(recalls, best, stale, text):
    found = scores(recalls)
    assert (found.best_step, found.staleness(10)) == (best, stale) and judge(found, {}).text.startswith(text)


def test_a_gain_counts_if_it_is_beyond_the_stated_noise():
    assert judge(scores([0.4, 0.41, 0.415], noise=0.001), {}).kind == "improving"
