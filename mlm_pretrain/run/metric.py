"""The figure that a run is judged by: the held-out loss, unless a line of eval.jsonl names another `metric`.

Decisions compare *costs*. A cost is the score itself where lower is better, and its negative where higher is.
"""

import math
from typing import NamedTuple, Self

from mlm_pretrain.run.journal import Line

TASK = "your task"  # the name of --task among the sets. Its scores are in percent, and it has no loss.

_NDCG = "nDCG@10"
_LABEL_SPREAD = 3.0  # nats: about the standard deviation of one token's loss


class Metric(NamedTuple):
    name: str  # as it reads in a sentence
    higher_is_better: bool

    @classmethod
    def of(cls, line: Line) -> Self:
        return cls(line.get("metric", "loss"), line.get("higher_is_better", False))

    def to_json(self) -> Line:
        return {"metric": self.name, "higher_is_better": self.higher_is_better}

    def cost(self, score: float | None) -> float:
        """A score that is not finite is stored as None, and is the worst of all."""
        return math.inf if score is None else self.score(score)

    def score(self, cost: float) -> float:
        return -cost if self.higher_is_better else cost

    @property
    def worsened(self) -> str:
        return "fell" if self.higher_is_better else "rose"


LOSS = Metric("loss", higher_is_better=False)
TASK_METRICS = {  # by what an example has
    kind: Metric(name, higher_is_better=True)
    for kind, name in {"class": "accuracy", "classes": "micro F1", "tags": "entity F1", "retrieval": _NDCG}.items()
}


def on_the_task(metric: str) -> str:
    """The name of a task's metric, with what it is of."""
    return metric if metric == _NDCG else f"a linear probe's {metric}"


class DivergenceLimits(NamedTuple):
    margin: float  # the least worsening of the score that is cause for concern
    useless: float  # the score of a model that has learned nothing of use


def score_in(line: Line) -> float | None:
    return line.get("score", line["loss"])


def loss_by_chance(labels: int) -> float:
    """More than the mean loss of so many tokens is ever off by chance."""
    return 4 * _LABEL_SPREAD / math.sqrt(labels)


def loss_margin(labels: int) -> float:
    """The least change in the mean loss of so many tokens that is cause for concern."""
    return max(1.0, loss_by_chance(labels))
