"""Several runs side by side, for `status` and the report."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mlm_pretrain.common import counted, formatting
from mlm_pretrain.reports.status import Status, remarks, trend_in_words
from mlm_pretrain.reports.totals import describe_loss
from mlm_pretrain.run.evaluations import read_scores
from mlm_pretrain.run.folder import RunFolder, read_json

_NOT_COMPARED = ("format_version", "fingerprints", "run_id", "out", "spool")  # Any two runs differ in these.


class RunSummary(NamedTuple):
    name: str
    status: Status
    settings: dict[str, Any]
    digests: dict[str, str]  # of each held-out set's data, by its name

    @classmethod
    def read(cls, name: str, run: RunFolder) -> "RunSummary":
        scores = read_scores(run)
        digests = {name: lines[-1]["digest"] for name, lines in scores.sets.items()}
        return cls(name, Status(run, scores), read_json(run.settings) or {}, digests)

    @property
    def sets(self) -> dict[str, str]:
        """The name of each set, by its digest."""
        return {digest: name for name, digest in self.digests.items()}


def rows(runs: Sequence[RunSummary]) -> Iterator[list[str]]:
    """Each is a label, and a cell for each run. Only the scores of the same data share a row."""
    facts = [_facts(run.status) for run in runs]
    for label in facts[0]:
        yield [label, *(one[label] for one in facts)]
    names = {digest: name for run in runs[::-1] for digest, name in run.sets.items()}
    for digest, name in sorted(names.items(), key=lambda item: item[1]):
        is_shared = [*names.values()].count(name) > 1
        yield [f"held out: {name}" + f" ({digest})" * is_shared, *(_score(run, digest) for run in runs)]
    for key in dict.fromkeys(key for run in runs for key in run.settings if key not in _NOT_COMPARED):
        if len({json.dumps(run.settings.get(key)) for run in runs}) > 1:
            yield [key, *(_shown(run.settings.get(key)) for run in runs)]


def describe(runs: Sequence[RunSummary]) -> Iterator[str]:
    table = (["", *(run.name for run in runs)], *rows(runs))
    yield from formatting.aligned([*map(formatting.printable, row)] for row in table)
    yield ""
    yield from (formatting.printable(f"{run.name}: {remark}") for run in runs for remark in remarks(run.status))


def _facts(status: Status) -> dict[str, str]:
    kind, since = status.verdict.kind.replace("-", " "), status.verdict.since_step
    if kind == "worse":
        kind += " than its start" + f" on {status.verdict.set}" * bool(status.verdict.set)
    partly = status.shards_partly_trained
    return {
        "state": status.state,
        "verdict": kind if since is None else f"{kind} since step {since:,}",
        "step": f"{status.step:,} of {status.last_step:,}" if status.last_step else f"{status.step:,}",
        "best step": _shown(status.best_step),
        "last loss": f"{formatting.loss(status.loss)} at step {status.loss_step:,}" if status.loss_step else "-",
        "training loss": describe_loss(status.recent_loss) if status.step else "-",
        "tokens a second": _over(status.pace_steps, f"{status.tokens_per_second or 0:,.0f}"),
        "shards trained": f"{status.shards_trained:,}" + (f", and {partly:,} in part" if partly else ""),
        "quarantined": _shown(status.shards_quarantined),
    }


def _over(steps: int, figure: str) -> str:
    return f"{figure} over the last {counted(steps, 'step')}" if steps else "-"


def _score(run: RunSummary, digest: str) -> str:
    """A held-out set's cell, which names the score's step if that is not the run's last."""
    if not (trend := run.status.held_out.get(run.sets.get(digest, ""))):
        return "-"
    when = f" at step {trend['step']:,}" * (trend["step"] != run.status.step)
    last, first = trend_in_words(trend)
    before = f", from {first}" * (trend["first_step"] != trend["step"])
    return last + when + before


def as_text(setting: object) -> str:
    if isinstance(setting, dict):
        setting = [f"{key}={value}" for key, value in setting.items()]
    if isinstance(setting, list):
        setting = ", ".join(setting) or None
    return "-" if setting is None else str(setting)


def _shown(value: object) -> str:
    return f"{value:,}" if type(value) is int else formatting.short_paths(as_text(value))
