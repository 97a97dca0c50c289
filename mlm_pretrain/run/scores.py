"""What a run's evaluations add up to: each set's curve, and one figure for each step that all the sets have scored.

The figures here are costs, of which lower is always better (see metric.py).
A line that `decides` counts towards the overall figure. Where several sets decide, each line lists their digests in
`among`. The first line of a set that came late has, in `earlier`, what the first and the best model score on it.
"""

import math
from collections.abc import Sequence
from functools import cached_property

from mlm_pretrain.run.journal import Line
from mlm_pretrain.run.metric import LOSS, Metric, score_in

_AMPLE_LABELS = 2000  # Sets with at least so many count alike, and smaller ones by their size.
_LEAST_GAIN = 0.01  # of the loss


def _loss_noise(loss: float, labels: float) -> float:
    """Two checkpoints of a run can differ by this much, on the same masks, and be no different to anyone."""
    return max(_LEAST_GAIN * loss, 1.5 / math.sqrt(labels))


class Scores:
    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines = lines
        last = next((line for line in reversed(lines) if line["decides"]), None)
        self._deciding: list[str] = last.get("among", [last["digest"]]) if last else []
        digests = {line["name"]: line["digest"] for line in lines}
        # Each set's lines, on its data as that is now: scores of other data do not compare with them.
        self.sets: dict[str, list[Line]] = {}
        for line in lines:
            is_retired = line.get("from_spool") and line["digest"] not in self._deciding
            if line["digest"] == digests[line["name"]] and not is_retired:
                self.sets.setdefault(line["name"], []).append(line)

    def up_to(self, step: int) -> "Scores":
        return Scores([line for line in self._lines if line["step"] <= step])

    def curve(self, name: str) -> dict[int, float]:
        """A set's cost at each step, in order."""
        lines, metric = self.sets[name], self.metric_of(name)
        points = {int(step): score for line in lines for step, score in line.get("earlier", {}).items()}
        points |= {line["step"]: score_in(line) for line in lines}
        return {step: metric.cost(score) for step, score in sorted(points.items()) if score is not None}

    def metric_of(self, name: str) -> Metric:
        return Metric.of(self.sets[name][-1])

    @property
    def metric(self) -> Metric:
        """The metric of the sets that decide."""
        return self.metric_of(self.deciding[0]) if self.deciding else LOSS

    @cached_property
    def deciding(self) -> list[str]:
        by_digest = {lines[-1]["digest"]: name for name, lines in self.sets.items() if lines[-1]["decides"]}
        return [by_digest[digest] for digest in self._deciding if digest in by_digest]

    @cached_property
    def overall(self) -> dict[int, float]:
        """The mean cost over the sets that decide, at each step that has them all, in order."""
        curves = [self.curve(name) for name in self.deciding]
        steps = [step for step in (curves[0] if curves else ()) if all(step in curve for curve in curves)]
        return {step: self.mean([curve[step] for curve in curves]) for step in steps}

    @property
    def at_start(self) -> float:
        """The overall cost, with each set at its `start`."""
        return self.mean([self.curve(name)[self.start(name)] for name in self.deciding])

    @property
    def blend(self) -> tuple[float, int] | None:
        """The share and the step of the earlier model that the last scored one was blended with, if it was."""
        last = max(self.overall, default=None)
        blended = (line for line in self._lines if line["step"] == last and "blend" in line)
        return next(((line["blend"], line["blend_with"]) for line in blended), None)

    def mean(self, values: Sequence[float]) -> float:
        """The weighted mean of one value for each of the sets that decide."""
        weights = [min(self.labels(name), _AMPLE_LABELS) for name in self.deciding]
        return sum(weight / sum(weights) * value for weight, value in zip(weights, values, strict=True))

    @cached_property
    def steps_by_merit(self) -> list[int]:
        return sorted(self.overall, key=lambda step: (self.overall[step], step))

    @property
    def best_step(self) -> int | None:
        return next(iter(self.steps_by_merit), None)

    @property
    def noise(self) -> float:
        """The noise of the overall cost."""
        if self.metric == LOSS:
            return _loss_noise(min(self.overall.values()), sum(map(self.labels, self.deciding)))
        return self.mean([self.noise_of(name, 0) for name in self.deciding]) / math.sqrt(len(self.deciding))

    def noise_of(self, name: str, cost: float) -> float:
        """The noise of one set's cost, near that value."""
        stated = self.sets[name][-1].get("noise")
        return _loss_noise(cost, self.labels(name)) if stated is None else max(stated, math.ulp(1))

    def least_gain(self, cost: float) -> float:
        """The least gain from that overall cost that is worth further steps."""
        return _LEAST_GAIN * cost if self.metric == LOSS else self.noise / 4

    @property
    def to_beat_first(self) -> float:
        """The highest overall cost that counts as better than step 0's."""
        return self.overall[0] - self.least_gain(self.overall[0])

    def was_decided_otherwise(self, step: int) -> bool:
        """Whether the step has no overall figure now, or had one from --eval-data that has since changed."""
        given = (line for line in self._lines if line["decides"] and not line.get("from_spool"))
        has_changed = any(line["step"] == step and line["digest"] not in self._deciding for line in given)
        return has_changed or step not in self.overall

    @property
    def newest_since(self) -> int:
        """The step at which the newest of the deciding sets was first scored."""
        return max(map(self.since, self.deciding), default=0)

    def staleness(self, every_steps: int) -> int:
        """Evaluations since the last new best or new set. Only the regular ones count: others may be a step apart."""
        return sum(step % every_steps == 0 for step in self._stale_steps)

    @cached_property
    def _stale_steps(self) -> list[int]:
        since = max(self.best_step or 0, self.newest_since)
        return [step for step in self.overall if step > since]

    def since(self, name: str) -> int:
        return int(self.sets[name][0]["step"])

    def start(self, name: str) -> int:
        """The step that a set's gain counts from: 0 if the first model has a score on it, or else when it came."""
        curve = self.curve(name)
        return next((step for step in curve if not step or step >= self.since(name)), min(curve))

    def is_published(self, name: str) -> bool:
        return bool(self.sets[name][-1].get("from_spool"))

    def labels(self, name: str) -> int:
        return int(self.sets[name][-1]["labels"])
