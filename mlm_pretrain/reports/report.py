"""One HTML file about a run, or about several, with all that it needs inside it."""

import math
import time
from collections.abc import Mapping, Sequence
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.common import files, formatting
from mlm_pretrain.reports import comparison
from mlm_pretrain.reports.status import read_status, remarks
from mlm_pretrain.reports.totals import by_source
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.journal import Journal, Line
from mlm_pretrain.run.scores import Scores

_MOST_POINTS = 5000  # of a curve: many times a screen's width, so that there is more to see after zooming in
_MOST_ROWS = 200

Column = NDArray[np.float64]


def write_report(runs: Mapping[str, RunFolder], target: Path) -> None:
    """Of one run, or of several side by side, under these names."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"number": "{:,.0f}".format, "loss": formatting.loss, "duration": formatting.duration}
    template, values = (
        ("report.html", _of_one(*runs.values())) if len(runs) == 1 else ("report.several.html", _of_several(runs))
    )
    page = environment.get_template(template).render(
        values, written=time.strftime("%Y-%m-%d %H:%M %Z"), style=_asset("report.css"), script=_asset("report.js")
    )
    files.make_folder(target.absolute().parent)
    target.write_bytes(page.encode(errors="backslashreplace"))


def _of_one(run: RunFolder) -> dict[str, Any]:
    status, steps, ledger = read_status(run), Journal(run.metrics).read(), Journal(run.ledger).read()
    trained = [line for line in ledger if line["outcome"] == "trained"]
    sources, settings = by_source(trained), read_json(run.settings) or {}
    return {
        "name": run.path.resolve().name,
        "status": status,
        "remarks": list(remarks(status)),
        "totals": {key: sum(line[key] for line in steps) for key in ("tokens", "seconds", "wait_seconds")},
        "settings": {key: value for key, value in settings.items() if key not in ("format_version", "fingerprints")},
        "sources": sources,
        "quarantined": [line for line in ledger if line["outcome"] == "quarantined"],
        "skipped": [line for line in steps if "skipped" in line],
        "most_rows": _MOST_ROWS,
        "data": {
            "runs": [_charted(None, run, steps)],
            "sources": [formatting.short_paths(total["source"] or "not named") for total in sources],
            "shards": _shards(trained, sources),
        },
    }


def _of_several(runs: Mapping[str, RunFolder]) -> dict[str, Any]:
    columns = [comparison.Column.read(name, run) for name, run in runs.items()]
    charted = [_charted(name, run, Journal(run.metrics).read()) for name, run in runs.items()]
    return {
        "name": f"{len(runs)} runs",
        "columns": columns,
        "rows": list(comparison.rows(columns)),
        "remarks": [f"{column.name}: {remark}" for column in columns for remark in remarks(column.status)],
        "sets": {digest: name for one in charted[::-1] for name, _, digest in one["heldOut"]},
        "data": {"runs": charted, "sources": [], "shards": []},
    }


def _charted(name: str | None, run: RunFolder, steps: Sequence[Line]) -> dict[str, Any]:
    sets = Scores(Journal(run.evaluations).read()).sets
    held_out = [
        [set_name, [[line["step"], line["loss"]] for line in lines], lines[-1]["digest"]]
        for set_name, lines in sets.items()
    ]
    return {"name": name, "steps": _curves(steps), "heldOut": held_out}


def _curves(steps: Sequence[Line]) -> dict[str, Any]:
    """Each point stands for `size` steps: their mean, and their range, so that a spike of one step still shows."""
    size = max(1, math.ceil(len(steps) / _MOST_POINTS))
    starts = np.arange(0, len(steps), size)

    def column(key: str) -> Column:
        return np.array([line[key] for line in steps], dtype=float)  # None becomes NaN.

    def curve(values: Column, weights: Column | float = 1.0) -> dict[str, list[float | None]]:
        weights = np.where(np.isnan(values), 0.0, weights)
        total = np.add.reduceat(weights, starts)
        parts = {"mean": np.add.reduceat(np.nan_to_num(values) * weights, starts) / total, "weight": total}
        if size > 1:
            parts |= {"low": np.fmin.reduceat(values, starts), "high": np.fmax.reduceat(values, starts)}
        return {name: [_short(value) for value in part.tolist()] for name, part in parts.items()}

    numbers, seconds = [line["step"] for line in steps], column("seconds")
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            "first": numbers[::size],
            "last": [numbers[min(start + size, len(steps)) - 1] for start in range(0, len(steps), size)],
            "loss": curve(column("loss"), column("labels")),
            "lr": curve(column("lr")),
            "gradNorm": curve(column("grad_norm")),
            "speed": curve(column("tokens") / seconds, seconds),
            "waiting": curve(100 * column("wait_seconds") / seconds, seconds),
        }


def _shards(trained: Sequence[Line], sources: Sequence[Line]) -> list[list[Any]]:
    places = {total["source"]: place for place, total in enumerate(sources)}
    return [
        [s["first_step"], s["last_step"], _short(s["loss"]), places[s["source"]], int(bool(s["flagged"])), s["name"]]
        for s in trained
    ]


def _short(value: float | None) -> float | None:
    return float(f"{value:.5g}") if value is not None and math.isfinite(value) else None


def _asset(name: str) -> str:
    return package_files(__package__).joinpath(name).read_text(encoding="utf-8")
