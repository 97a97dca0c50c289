"""One HTML file about a run, or about several, with all that it needs inside it."""

import time
from collections.abc import Mapping
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import jinja2

from mlm_pretrain.common import files, formatting
from mlm_pretrain.reports import comparison
from mlm_pretrain.reports.curves import MOST_ROWS, Axis, Steps, held_out, rewinds
from mlm_pretrain.reports.shards import Shards
from mlm_pretrain.reports.status import remarks, trend_in_words
from mlm_pretrain.reports.totals import recent_loss
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.metric import TASK, on_the_task
from mlm_pretrain.run.partly_trained import partly_trained

_COLOURS = 10  # in report.css


def write_report(runs: Mapping[str, RunFolder], target: Path) -> None:
    """Of one run, or of several side by side, under these names."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters |= {"number": "{:,.0f}".format, "loss": formatting.loss, "duration": formatting.duration}
    environment.filters |= {"moment": _moment, "setting": comparison.as_text, "trend": trend_in_words}
    template, values = (
        ("report.html", _of_one(*runs.values())) if len(runs) == 1 else ("report.several.html", _of_several(runs))
    )
    script = _asset("report.layers.js") + _asset("report.js")
    page = environment.get_template(template).render(
        values, written=_moment(time.time()), style=_asset("report.css"), script=script, colours=_COLOURS
    )
    files.make_folder(target.absolute().parent)
    target.write_bytes(page.encode(errors="backslashreplace"))


def _of_one(run: RunFolder) -> dict[str, Any]:
    column, partly = comparison.RunSummary.read(run.path.resolve().name, run), partly_trained(run)
    status = column.status
    # A trainer may be at work, so all figures are cut at one step.
    status.step = max([status.step, *(shard["last_step"] for shard in partly)])
    axis = Axis(status.step)
    steps, shards = Steps(run, axis), Shards(run, axis, partly)
    events = shards.events | {"skipped": steps.skipped, "rewound": rewinds(run, axis)}
    return {
        "name": column.name,
        "status": status,
        "task": TASK,
        "on_the_task": on_the_task,
        "remarks": list(remarks(status)),
        "settings": {k: v for k, v in column.settings.items() if k not in ("format_version", "fingerprints")},
        "recent": recent_loss(run, status.step),
        "steps": steps,
        "shards": shards,
        "events": events,
        **_tokens(steps, shards),
        "data": {
            "runs": [_charted(None, run, column, steps)],
            "events": {kind: one.to_json() for kind, one in events.items()},
            **shards.to_json(_COLOURS),
        },
    }


def _of_several(runs: Mapping[str, RunFolder]) -> dict[str, Any]:
    columns = [comparison.RunSummary.read(name, run) for name, run in runs.items()]
    charted = [
        _charted(column.name, run, column, Steps(run, Axis(column.status.step)))
        for column, run in zip(columns, runs.values(), strict=True)
    ]
    return {
        "name": f"{len(runs)} runs",
        "columns": columns,
        "rows": list(comparison.rows(columns)),
        "remarks": [(column, remarks(column.status)) for column in columns],
        "sets": {digest: name for column in columns[::-1] for digest, name in column.sets.items()},
        "data": {"runs": charted, "events": {}, "sources": [], "shards": []},
    }


def _charted(name: str | None, run: RunFolder, column: comparison.RunSummary, steps: Steps) -> dict[str, Any]:
    """A current set has its `place` among the status's."""
    places = {(name, column.digests.get(name)): place for place, name in enumerate(column.status.held_out)}
    sets = [one | {"place": places.get((one["name"], one["digest"]))} for one in held_out(run, steps.axis.last_step)]
    axis = {"lastStep": steps.axis.last_step, "size": steps.axis.size}
    return {"name": name, **axis, "curves": steps.to_json(), "heldOut": sets}


def _tokens(steps: Steps, shards: Shards) -> dict[str, Any]:
    """Where the steps' tokens came from: the largest `sources`, the `others`, replay, and the `rest`."""
    sources, total = list(shards.sources())[:MOST_ROWS], shards.total
    others = {key: total[key] - sum(one[key] for one in sources) for key in total}
    new = {"samples": steps.totals["samples"], "tokens": steps.totals["tokens"] - steps.totals["replayed_tokens"]}
    return {"sources": sources, "others": others, "rest": {key: new[key] - total[key] for key in new}}


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def _asset(name: str) -> str:
    return package_files(__package__).joinpath(name).read_text(encoding="utf-8")
