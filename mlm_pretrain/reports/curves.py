"""What the report draws of a run's steps and scores. However long the run, it is a few thousand points."""

import math
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlm_pretrain.reports.columns import Column, Extremes, as_table, counts, numbers, pieces
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.journal import Journal, Line
from mlm_pretrain.run.metric import TASK

MOST_ROWS = 200  # of a table

_MOST_POINTS = 5000  # of a curve: many times a screen's width, so that there is more to see after zooming in
_MOST_SCORES, _SCORE_SPANS = 20_000, 1000

_TOTALS = ("samples", "tokens", "replayed", "replayed_tokens", "seconds", "wait_seconds")
_STEP = pa.schema(
    {"step": pa.int64(), "skipped": pa.list_(pa.string())}
    | dict.fromkeys(("loss", "lr", "grad_norm", "labels", *_TOTALS), pa.float64())
)
_SCORE = pa.schema({"step": pa.int64(), "name": pa.string(), "digest": pa.string(), "loss": pa.float64()})
_REWIND = pa.schema({"time": pa.float64(), "from_step": pa.int64(), "to_step": pa.int64(), "reason": pa.string()})


class Axis:
    """A run's steps, cut into points of `size` steps each."""

    def __init__(self, last_step: int) -> None:
        self.last_step, self.size = last_step, max(1, math.ceil(last_step / _MOST_POINTS))
        self.points = math.ceil(last_step / self.size)

    def places(self, steps: Column) -> Column:
        return np.maximum(steps - 1, 0) // self.size


class Events:
    """How often something happened at each point, and the last few `rows` that tell of it."""

    def __init__(self, axis: Axis) -> None:
        self._axis, self._counts = axis, Counter[int]()
        self.rows: list[Line] = []  # from the newest

    @property
    def count(self) -> int:
        return self._counts.total()

    def add(self, rows: pa.Table, step_key: str) -> None:
        self.rows = (rows[max(0, len(rows) - MOST_ROWS) :].to_pylist()[::-1] + self.rows)[:MOST_ROWS]
        steps = np.minimum(numbers(rows, step_key), self._axis.last_step)
        self._counts.update((self._axis.places(steps) + (steps > 0)).tolist())  # Step 0 has a place of its own.

    def to_json(self) -> list[list[int]]:
        """Each point's first and last step, and its count."""
        size, end = self._axis.size, self._axis.last_step
        return [[max(0, (n - 1) * size + 1), min(n * size, end), count] for n, count in sorted(self._counts.items())]


class _Curve:
    """A point has the mean of its steps, and their range, so that a spike of one step still shows."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._sum, self._weight = np.zeros((2, axis.points))
        self._low, self._high = np.full((2, axis.points), np.nan)

    def add(self, steps: Column, values: Column, weights: Column | float = 1.0) -> None:
        known = np.isfinite(values * weights)
        places, weights = self._axis.places(steps[known]), np.broadcast_to(weights, known.shape)[known]
        np.add.at(self._sum, places, values[known] * weights)
        np.add.at(self._weight, places, weights)
        np.fmin.at(self._low, places, values[known])
        np.fmax.at(self._high, places, values[known])

    def to_json(self) -> dict[str, list[float | None]]:
        parts = {"mean": self._sum / np.where(self._weight, self._weight, np.nan), "weight": self._weight}
        if self._axis.size > 1:
            parts |= {"low": self._low, "high": self._high}
        return {name: [short(value) for value in part.tolist()] for name, part in parts.items()}


class Steps:
    """The metrics up to the axis's last step. A trainer may be adding more."""

    def __init__(self, run: RunFolder, axis: Axis) -> None:
        self.axis, self.totals = axis, dict.fromkeys(_TOTALS, 0.0)
        self.skipped = Events(axis)
        self._curves = {name: _Curve(axis) for name in ("loss", "lr", "gradNorm", "speed", "waiting", "replay")}
        for piece in pieces(run.metrics, _STEP):
            self._add(piece.filter(pc.less_equal(piece["step"], axis.last_step)))

    def to_json(self) -> dict[str, Any]:
        shown = (name for name in self._curves if name != "replay" or self.totals["replayed"])
        return {name: self._curves[name].to_json() for name in shown}

    def _add(self, piece: pa.Table) -> None:
        steps, sums = numbers(piece, "step"), {key: counts(piece, key) for key in _TOTALS}
        for key, values in sums.items():
            self.totals[key] += values.sum()
        seconds, records = sums["seconds"], sums["samples"] + sums["replayed"]
        with np.errstate(invalid="ignore", divide="ignore"):
            self._curves["loss"].add(steps, numbers(piece, "loss"), numbers(piece, "labels"))
            self._curves["lr"].add(steps, numbers(piece, "lr"))
            self._curves["gradNorm"].add(steps, numbers(piece, "grad_norm"))
            self._curves["speed"].add(steps, sums["tokens"] / seconds, seconds)
            self._curves["waiting"].add(steps, 100 * sums["wait_seconds"] / seconds, seconds)
            self._curves["replay"].add(steps, 100 * sums["replayed"] / records, records)
        self.skipped.add(piece.filter(piece["skipped"].is_valid()), "step")


def rewinds(run: RunFolder, axis: Axis) -> Events:
    events = Events(axis)
    events.add(as_table(Journal(run.rollback_log).read(), _REWIND), "to_step")
    return events


def held_out(run: RunFolder, last_step: int) -> list[Line]:
    """Each set that was ever scored: its `name`, `digest`, `scores`, and those of `earlier` models if it came late."""

    def group_by(table: pa.Table) -> list[Column]:
        sets = [np.asarray(pc.index_in(table[key], table[key].unique())) for key in ("name", "digest")]
        return [*sets, np.ceil(numbers(table, "step") * _SCORE_SPANS / max(1, last_step))]

    scores = Extremes(_SCORE, _MOST_SCORES, group_by)
    for piece in pieces(run.evaluations, _SCORE.append(pa.field("score", pa.float64()))):
        piece = pa.table([*piece.columns[:3], pc.coalesce(piece["score"], piece["loss"])], schema=_SCORE)
        scores.add(piece.filter(pc.less_equal(piece["step"], last_step)).drop_null())
    earlier = {
        (line["name"], line["digest"]): sorted([int(step), loss] for step, loss in line["earlier"].items())
        for line in Journal(run.evaluations).read(containing='"earlier": {')
    }
    sets: dict[tuple[str, str], Line] = {}
    for step, name, digest, loss in map(dict.values, scores.table.to_pylist()):
        new = {"name": name, "digest": digest, "scores": [], "earlier": earlier.get((name, digest), [])}
        sets.setdefault((name, digest), new | {"isTask": name == TASK})["scores"].append([step, short(loss, 7)])
    return list(sets.values())


def short(value: float | None, digits: int = 5) -> float | None:
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None
