"""Whether training is helping, in words, and what to do about it."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from mlm_pretrain.common import formatting
from mlm_pretrain.run.history import History
from mlm_pretrain.run.scores import Scores, noise

Kind = Literal["improving", "levelled-off", "overfitting", "forgetting", "unknown"]


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    text: str
    since_step: int | None = None  # of the lowest loss, when overfitting or forgetting
    set: str | None = None  # the one that is being forgotten


def judge(scores: Scores, settings: dict[str, Any]) -> Verdict:
    overall, curves = scores.overall, [scores.curve(name) for name in scores.deciding]
    if not scores.sets:
        advice = "It takes new text that is produced with --held-out 0.05, or --eval-data."
        return Verdict("unknown", f"No verdict, since nothing is held out. {advice}")
    if not overall or max(map(len, curves)) < 2:
        return Verdict("unknown", "No verdict yet: the held-out text has not been scored at two steps.")
    last, best, starts = max(overall), scores.steps_by_merit[0], {min(curve) for curve in curves}
    then, now = scores.mean([curve[min(curve)] for curve in curves]), overall[last]
    start = f"at step {min(starts):,}" if len(starts) == 1 else "when each set came"
    named = len(scores.deciding) == 1 < len(scores.sets)
    change = "Held-out loss" + (f" on {scores.deciding[0]}" if named else "")
    change += f" went from {_loss(then)} {start} to {_loss(now)} at step {last:,}"
    change += f" ({now / then - 1:+.1%})" if then else ""
    if forgotten := _forgetting(scores, settings, change):
        return forgotten
    if now - overall[best] > scores.noise:
        lowest = f"; it was lowest, {_loss(overall[best])}, at step {best:,}" * (best not in starts)
        advice = (
            "Export with --checkpoint best. Add new text, or next time give fewer --passes or a --patience."
            if best
            else "The model was better before. Give more text or a lower --lr, and hold out text like that in training."
        )
        return Verdict("overfitting", f"Overfitting since step {best:,}. {change}{lowest}. {advice}", best)
    # Checkpoints that are so close differ less by chance.
    falls, newest = [_recent_fall(scores, name) for name in scores.deciding], scores.deciding[-1]
    if scores.mean(falls) > scores.noise / 3 or falls[-1] > noise(now, scores.labels(newest)) / 3:
        return Verdict("improving", f"Still improving. {change}. More text, or more --passes, should help further.")
    if last < (settings.get("warmup_steps") or 0) or last == scores.newest_since:
        why = "a set has only just come" if last == scores.newest_since else "the rate is still warming up"
        return Verdict("unknown", f"No verdict yet: {why}. {change}.")
    if then - now > scores.noise:
        advice = "Export the model, or add new text: more of the same will not help."
    else:
        advice = "That is no real gain: give more text, or a higher --lr."
    return Verdict("levelled-off", f"Levelled off. {change}. {advice}")


def closing_words(history: History, settings: dict[str, Any]) -> str:
    """For the log of a trainer that has come to rest."""
    last = next(history.metrics.backwards(), {})
    sentences = judge(history.scores, settings).text, remark_on_warm_up(last.get("step", 0), last.get("lr"), settings)
    return " ".join(filter(None, sentences))


def remark_on_warm_up(step: int, rate: float | None, settings: dict[str, Any]) -> str | None:
    """For a run that has come to rest."""
    if not 0 < step < (settings.get("warmup_steps") or 0) or rate is None:
        return None
    return (
        f"The run got no further than its warm-up: step {step:,} of {settings['warmup_steps']:,}, at a rate of "
        f"{rate:.1e}. Give it more text or --passes, or fewer --warmup-steps."
    )


def remark_on_choice(scores: Scores, step: int, kept: Collection[int]) -> str | None:
    """If one of the `kept` steps is clearly better. A step that was not scored goes by the better one beside it."""
    curve, best = scores.overall, next((one for one in scores.steps_by_merit if one in kept), None)
    beside = [*[one for one in curve if one <= step][-1:], *[one for one in curve if one >= step][:1]]
    if best is None or curve[scored := min(beside, key=curve.__getitem__)] - curve[best] <= scores.noise:
        return None
    return (
        f"step {best} is clearly better: its held-out loss is {_loss(curve[best])}, against {_loss(curve[scored])} "
        f"at step {scored}. To export that one, give --checkpoint {best}."
    )


def _recent_fall(scores: Scores, name: str) -> float:
    """Over the last third of the steps since the set came."""
    curve = scores.curve(name)
    last, steps = max(curve), max(curve) - scores.since(name)
    return _by(curve, last - math.ceil(steps / 3)) - curve[last]


def _forgetting(scores: Scores, settings: dict[str, Any], change: str) -> Verdict | None:
    """The set that has risen most from its lowest, while another has fallen."""
    now = max(scores.overall)
    curves = {name: curve for name in scores.sets if now in (curve := scores.curve(name))}

    def rise(name: str, since: int) -> float:
        """In units of its noise."""
        return (curves[name][now] - (then := _by(curves[name], since))) / noise(then, scores.labels(name))

    def lowest(name: str) -> int:
        """Until other text comes, a published set can only be overfitted."""
        start = 0
        if scores.is_published(name):
            start = min(map(scores.since, scores.deciding[scores.deciding.index(name) + 1 :]), default=now)
        return min((step for step in curves[name] if step >= start), key=curves[name].__getitem__)

    for name in sorted(curves, key=lambda name: -rise(name, lowest(name))):
        if rise(name, since := lowest(name)) > 1 and any(rise(other, since) < -1 for other in curves):
            if not scores.is_published(name) and not since:
                advice = "Add general text with --anchor, or export with --blend."
            else:
                remedy = "Raise --replay" if settings.get("replay") else "Resume with --continual"
                advice = f"{remedy}, and produce that text --again."
            own = f"Its loss rose from {_loss(curves[name][since])} at step {since:,} to {_loss(curves[name][now])}"
            subject = name if scores.is_published(name) else f"set {name}"
            text = f"Forgetting {subject}. {own}, while other text improved. {change}. {advice}"
            return Verdict("forgetting", text, since, name)
    return None


def _by(curve: dict[int, float], step: int) -> float:
    """The last score by that step, or else the first."""
    return curve[max((one for one in curve if one <= step), default=min(curve))]


def _loss(value: float) -> str:
    return formatting.figure(value, 3)
