"""Whether a run is alive, and how it is doing."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

from mlm_pretrain.common import counted, formatting
from mlm_pretrain.config.features import Features
from mlm_pretrain.monitoring import heartbeat
from mlm_pretrain.operations.moved_spool import find_spool
from mlm_pretrain.reports.totals import LOSS_STEPS, Counts, describe_loss, mean_loss, recent_loss
from mlm_pretrain.reports.verdict import read_verdict, remark_on_warm_up
from mlm_pretrain.run.budget import stored_end
from mlm_pretrain.run.checkpoints import step_folders, step_of
from mlm_pretrain.run.finish import decay
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.journal import Journal, Line
from mlm_pretrain.run.metric import TASK, TASK_METRICS, on_the_task, score_in
from mlm_pretrain.run.partly_trained import partly_trained
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.spool import format
from mlm_pretrain.spool.claims import Claims

_PACE_STEPS = 1000  # Many shards' worth, since a trainer that lacks data waits only between shards.
_STARVED_SHARE, _STARVED_SECONDS = 0.1, 10.0
_RESTART_SECONDS = 0.1  # of a gap between two steps, which within one start follow each other without any
_FLAGS_SHOWN = 5
_TROUBLE = ("crashed", "stalled", "disk-full", "diverged")


class Status:
    """Its attributes are what `status --json` prints. docs/monitoring.md explains each."""

    def __init__(self, run: RunFolder, scores: Scores) -> None:
        self.state, self.error = _state(run)
        settings = read_json(run.settings) or {}
        recent = [*islice(Journal(run.metrics).backwards(), _PACE_STEPS)][::-1]
        newest: Line = recent[-1] if recent else {"step": 0, "lr": None, "time": None}
        self.step: int = newest["step"]
        self.last_step = _last_step(run, settings, self.step)
        self.step_age_seconds = _age(newest["time"])

        learned = next((line for line in reversed(recent) if line["loss"] is not None), {})
        self.loss: float | None = learned.get("loss")
        self.loss_step: int | None = learned.get("step")
        self.mean_loss = mean_loss(recent[-LOSS_STEPS:])
        self.recent_loss = recent_loss(run, self.step)
        self.lr: float | None = newest["lr"]
        self.held_out = {name: _trend(lines) for name, lines in scores.sets.items()}

        self.shards_ready, self.shards_claimed = _in_spool(run, settings)
        self._measure_pace(run, settings, recent)

        counts = Counts.read(run)
        self.shards_trained = Journal(run.ledger).count('"outcome": "trained"')
        self.shards_partly_trained = len(partly_trained(run))
        self.shards_quarantined = counts.quarantined
        self.flagged = _flagged(run)
        self.checkpoint_step, self.checkpoint_age_seconds = _newest_checkpoint(run)
        self.best_step = step_of(run.best.readlink()) if run.best.is_symlink() else None
        self.steps_skipped = counts.skipped
        self.rewinds = len(Journal(run.rollback_log).read())
        self.verdict = read_verdict(run, scores, counts)
        self.warm_up = None if self.state == "training" else remark_on_warm_up(self.step, self.lr, settings)

    @property
    def needs_attention(self) -> bool:
        return self.state in _TROUBLE or self.error is not None

    def _measure_pace(self, run: RunFolder, settings: dict[str, Any], recent: Sequence[Line]) -> None:
        seconds, waited, tokens = (sum(line[key] for line in recent) for key in ("seconds", "wait_seconds", "tokens"))
        self.pace_steps = len(recent)
        self.tokens_per_second: float | None = tokens / seconds if seconds else None

        left = [max(0, self.last_step - self.step) * seconds / len(recent)] if recent and self.last_step else []
        if settings.get("max_hours"):
            left.append(max(0.0, 3600 * settings["max_hours"] - (read_json(run.budget) or {}).get("seconds", 0.0)))
        self.seconds_left: float | None = None if self.state in _TROUBLE else min(left, default=None)

        waiting = _current_wait(run) if self.state == "waiting" else 0.0
        self.wait_share: float | None = (waited + waiting) / (seconds + waiting) if seconds + waiting else None
        starved = not self.shards_ready and _waited_under_way(recent) >= max(_STARVED_SECONDS, _STARVED_SHARE * seconds)
        self.producer_is_bottleneck: bool = self.state == "waiting" or starved


def _state(run: RunFolder) -> tuple[str, str | None]:
    live = run.is_live()  # First: a trainer that ended between the two looks would seem to have crashed.
    activity = read_json(run.activity) or {"state": "stopped", "error": None}
    if heartbeat.is_stalled(run):
        return "stalled", None
    if heartbeat.lacks_room(run):
        return "disk-full", None
    if not live and activity.get("diverged"):
        return "diverged", activity["error"]
    if live:  # Any other state in activity.json is from before this start.
        return "waiting" if activity["state"] == "waiting" else "training", None
    state = "crashed" if activity["state"] in ("training", "waiting") else activity["state"]
    return state, heartbeat.failed_start(run) or activity["error"]


def _waited_under_way(steps: Sequence[Line]) -> float:
    """The first step of each start waits for a shard to be checked, however many are ready."""
    gaps = ((step, step["time"] - step["seconds"] - before["time"]) for before, step in pairwise(steps))
    return float(sum(step["wait_seconds"] for step, gap in gaps if gap < _RESTART_SECONDS))


def _current_wait(run: RunFolder) -> float:
    return _age((read_json(run.activity) or {}).get("since")) or 0.0


def _last_step(run: RunFolder, settings: dict[str, Any], step: int) -> int | None:
    """A request to finish that the trainer has not seen yet is taken to start now."""
    requests = filter(None, (read_json(run.finish), stored_end(run, settings, step))) if settings else ()
    ends = [sum(decay(request, step, ema=Features.of(settings).ema)) for request in requests]
    return min((end for end in (*ends, settings.get("max_steps")) if end is not None), default=None)


def _trend(scores: Sequence[Line]) -> Line:
    first, last = scores[0], scores[-1]
    trend = {"step": last["step"], "loss": last["loss"], "first_step": first["step"], "first_loss": first["loss"]}
    if "metric" in last:
        trend |= {"metric": last["metric"], "score": last["score"], "first_score": score_in(first)}
    if last["name"] == TASK and "0" in first.get("earlier", ()):
        trend |= {"first_step": 0, "first_score": first["earlier"]["0"]}
    return trend


def trend_in_words(trend: Line) -> tuple[str, str]:
    """A held-out set's last and first score. A metric other than the loss is named."""
    last, first = score_in(trend), trend.get("first_score", trend["first_loss"])
    is_percent = trend.get("metric") in [metric.name for metric in TASK_METRICS.values()]
    shown = "{:.1f}".format if is_percent and None not in (last, first) else formatting.loss
    return f"{trend.get('metric', '')} {shown(last)}".strip(), shown(first)


def _in_spool(run: RunFolder, settings: dict[str, Any]) -> tuple[int | None, int | None]:
    """The shards that are ready, and those that this run has claimed. Unknown where the spool is out of reach."""
    with suppress(OSError):
        if settings:
            spool = find_spool(run, settings)
            return len(format.candidates(format.file_names(spool))), len(Claims(spool, settings["run_id"]).numbers())
    return None, None


def _flagged(run: RunFolder) -> list[Line]:
    return [
        {key: line[key] for key in ("name", "source", "first_step", "last_step", "loss")} | {"reason": line["flagged"]}
        for line in Journal(run.ledger).forwards('"flagged": "')
    ]


def _newest_checkpoint(run: RunFolder) -> tuple[int | None, float | None]:
    """Its step and its age."""
    while folders := step_folders(run.checkpoints):
        with suppress(FileNotFoundError):  # The checkpoint was pruned this instant, so there is a newer one.
            return step_of(folders[-1]), _age(folders[-1].lstat().st_mtime)
    return None, None


def _age(moment: float | None) -> float | None:
    return None if moment is None else round(max(0.0, time.time() - moment), 3)


def describe(status: Status, name: object) -> Iterator[str]:
    """A status in words, line by line."""
    of = f" of {status.last_step:,} ({status.step / status.last_step:.0%})" if status.last_step else ""
    yield f"{name}: {status.state}, at step {status.step:,}{of}"
    for label, text in _facts(status):
        yield f"  {label:<12}{formatting.printable(text)}"
    yield from map(formatting.printable, remarks(status))


def _facts(status: Status) -> Iterator[tuple[str, str]]:
    if task := status.held_out.get(TASK):
        last, first = trend_in_words(task)
        now = last.replace(task["metric"], on_the_task(task["metric"]))
        yield TASK, f"{now} at step {task['step']:,}, from {first} at step {task['first_step']:,}"
    if status.step_age_seconds is not None:
        yield "last step", f"{formatting.duration(status.step_age_seconds)} ago, at a learning rate of {status.lr:.2e}"
    if status.loss_step is not None:
        mean = f", and {describe_loss(status.recent_loss)}" * (status.recent_loss["first_step"] < status.loss_step)
        yield "loss", f"{formatting.loss(status.loss)} at step {status.loss_step:,}" + mean
    for name, trend in status.held_out.items():
        last, first = trend_in_words(trend)
        then = f", from {first} at step {trend['first_step']:,}"
        now = f"{name}: {last} at step {trend['step']:,}"
        if name != TASK:
            yield "held out", now + then * (trend["step"] != trend["first_step"])
    if status.tokens_per_second is not None:
        speed = f"{status.tokens_per_second:,.0f} tokens/s over {_last(status.pace_steps, status.step)}"
        yield "speed", f"{speed}, waiting for data {status.wait_share:.0%} of the time"
    if status.steps_skipped:
        yield "skipped", f"{counted(status.steps_skipped, 'step')}, for a gradient that was a spike or not finite"
    if status.rewinds:
        yield "went back", f"{counted(status.rewinds, 'time')} to an earlier checkpoint; the report says why"
    if status.seconds_left:
        yield "time left", formatting.duration(status.seconds_left) + ", once it resumes" * (status.state == "stopped")
    spool = "" if status.shards_ready is None else f"{status.shards_ready:,} ready, {status.shards_claimed:,} claimed, "
    partly = f"{status.shards_partly_trained:,} partly trained, " * bool(status.shards_partly_trained)
    yield "shards", f"{spool}{partly}{status.shards_trained:,} trained, {status.shards_quarantined:,} quarantined"
    if status.checkpoint_age_seconds is None:
        yield "checkpoint", "none yet"
    else:
        best = "" if status.best_step is None else f"; the best is step {status.best_step:,}"
        age = formatting.duration(status.checkpoint_age_seconds)
        yield "checkpoint", f"step {status.checkpoint_step:,}, {age} ago{best}"
    if (earlier := len(status.flagged) - _FLAGS_SHOWN) > 0:
        yield "flagged", f"{counted(earlier, 'earlier shard')}, which --json lists, and:"
    for shard in status.flagged[-_FLAGS_SHOWN:]:
        yield "flagged", f"{shard['name']}, up to step {shard['last_step']:,}: {shard['reason']}"


def _last(steps: int, of: int) -> str:
    return f"the last {steps:,} steps" if steps < of else f"all {of:,} steps" if of > 1 else "one step"


def remarks(status: Status) -> Iterator[str]:
    """What the user may want to act on."""
    yield status.verdict.text
    if status.warm_up:
        yield status.warm_up
    if status.state == "crashed":
        yield (
            "The trainer ended without a word: it was killed, or its log ends with an error. "
            f"The same train command resumes from step {status.checkpoint_step or 0:,}."
        )
    if status.state == "stalled":
        yield heartbeat.STALLED
    if status.state == "disk-full":
        yield "The trainer is waiting for room on the disk of the run or of the spool. Free some, and it goes on."
    if status.error:
        yield f"It stopped with an error: {status.error}"
    if status.state == "waiting" and status.step:
        yield "It has trained all that it was given, and rests until more comes."
    elif status.producer_is_bottleneck and status.state in ("training", "waiting"):
        yield (
            "The producer is the bottleneck: the trainer runs out of shards. "
            "If mlm-produce feeds it, check that it is running, or give it more --workers."
        )
    elif status.producer_is_bottleneck:
        yield "The producer was the bottleneck: the trainer ran out of shards."
