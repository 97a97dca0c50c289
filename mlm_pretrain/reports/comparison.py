"""Several runs side by side, for `status` and the report."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mlm_pretrain.common import formatting
from mlm_pretrain.reports.status import Status, read_status, remarks
from mlm_pretrain.run.evaluations import read_scores
from mlm_pretrain.run.folder import RunFolder, read_json

_UNALIKE = ("format_version", "fingerprints", "run_id", "out", "spool")  # Any two runs may differ in these.


class Column(NamedTuple):
    name: str
    status: Status
    settings: dict[str, Any]
    sets: dict[str, str]  # the name of each held-out set, by its digest

    @classmethod
    def read(cls, name: str, run: RunFolder) -> "Column":
        sets = {line["digest"]: line["name"] for *_, line in read_scores(run).sets.values()}
        return cls(name, read_status(run), read_json(run.settings) or {}, sets)


def rows(runs: Sequence[Column]) -> Iterator[list[str]]:
    """Each is a label, and a cell for each run. Only the scores of the same data share a row."""
    facts = [_facts(run.status) for run in runs]
    for label in facts[0]:
        yield [label, *(one[label] for one in facts)]
    names = {digest: name for run in runs[::-1] for digest, name in run.sets.items()}
    for digest, name in sorted(names.items(), key=lambda item: item[1]):
        is_shared = [*names.values()].count(name) > 1
        yield [f"held out: {name}" + f" ({digest})" * is_shared, *(_score(run, digest) for run in runs)]
    for key in dict.fromkeys(key for run in runs for key in run.settings if key not in _UNALIKE):
        if len({json.dumps(run.settings.get(key)) for run in runs}) > 1:
            yield [key, *(_shown(run.settings.get(key)) for run in runs)]


def describe(runs: Sequence[Column]) -> Iterator[str]:
    table = [list(map(formatting.printable, row)) for row in (["", *(run.name for run in runs)], *rows(runs))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    yield ""
    yield from (formatting.printable(f"{run.name}: {remark}") for run in runs for remark in remarks(run.status))


def _facts(status: Status) -> dict[str, str]:
    kind, since = status.verdict.kind.replace("-", " "), status.verdict.since_step
    return {
        "state": status.state,
        "verdict": kind if since is None else f"{kind} since step {since:,}",
        "step": f"{status.step:,} of {status.last_step:,}" if status.last_step else f"{status.step:,}",
        "best step": _shown(status.best_step),
        "training loss": formatting.loss(status.mean_loss),
        "tokens a second": _shown(status.tokens_per_second and round(status.tokens_per_second)),
        "shards trained": _shown(status.shards_trained),
        "quarantined": _shown(status.shards_quarantined),
    }


def _score(run: Column, digest: str) -> str:
    trend = run.status.held_out.get(run.sets.get(digest, ""))
    return f"{formatting.loss(trend['loss'])}, from {formatting.loss(trend['first_loss'])}" if trend else "-"


def _shown(value: object) -> str:
    if isinstance(value, list):
        value = ", ".join(value) or None
    return "-" if value is None else f"{value:,}" if type(value) is int else formatting.short_paths(str(value))
