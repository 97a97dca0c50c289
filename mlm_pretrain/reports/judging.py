"""What a run's held-out scores say of its model, in words."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from mlm_pretrain.common import formatting
from mlm_pretrain.run.metric import TASK, TASK_METRICS, Metric, on_the_task
from mlm_pretrain.run.scores import Scores

Kind = Literal["worse", "forgetting", "overfitting", "no-gain", "better", "improving", "levelled-off", "unknown"]


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    text: str
    since_step: int | None = None  # of the best score, when overfitting or forgetting
    set: str | None = None  # the one that is being forgotten, or is worse while others are not


def judge(scores: Scores, settings: dict[str, Any], step: int | None = None, *, is_final: bool = False) -> Verdict:
    """The verdict on the model of `step`, bad news first. A model that `is_final` is given no trend."""
    if not scores.sets:
        return Verdict("unknown", "No verdict, since nothing is held out.")
    if not scores.overall or max(len(scores.curve(name)) for name in scores.deciding) < 2:
        return Verdict("unknown", "No verdict yet: the held-out text has not been scored at two steps.")
    is_final |= bool(scores.blend)  # A blend is made only at rest, and the fall that it brings is no trend.
    verdict = _worse(scores) or _forgetting(scores) or _overfitting(scores) or _gain(scores, settings, is_final)
    sentences = _on_task(scores, verdict) if scores.deciding == [TASK] else [verdict.text, _change(scores)]
    if step and step != max(scores.overall):
        sentences.append(f"The model is of step {step:,}, which was not scored.")
    elif scores.blend == (1, 0):
        sentences.append("No step beat the start, so the trainer took all of these weights from the first model.")
    elif blend := scores.blend:
        share, other = blend[0], f"step {blend[1]:,}" if blend[1] else "the first model"
        sentences.append(f"The trainer took {share:.0%} of these weights from {other}, which had scored better.")
    return replace(verdict, text=" ".join(sentences))


def clearly_better(scores: Scores, step: int, kept: Collection[int]) -> int | None:
    """The best of the `kept` steps, if it beats `step` by more than noise."""
    best = next((one for one in scores.steps_by_merit if one in kept), None)
    if best is None or scores.overall[_standing_for(scores, step)] - scores.overall[best] <= scores.noise:
        return None
    return best


def remark_on_choice(scores: Scores, step: int, kept: Collection[int]) -> str | None:
    if (best := clearly_better(scores, step, kept)) is None:
        return None
    scored, metric = _standing_for(scores, step), scores.metric
    better, worse = (_shown(metric, scores.overall[one]) for one in (best, scored))
    return (
        f"step {best} is clearly better: its held-out {metric.name} is {better}, against {worse} "
        f"at step {scored}. To export that one, give --checkpoint {best}."
    )


def _standing_for(scores: Scores, step: int) -> int:
    """The step whose score stands for this one: itself, or the better of the scored steps beside it."""
    curve = scores.overall
    beside = [*[one for one in curve if one <= step][-1:], *[one for one in curve if one >= step][:1]]
    return min(beside, key=curve.__getitem__)


def _change(scores: Scores) -> str:
    last, starts = max(scores.overall), set(map(scores.start, scores.deciding))
    then, now = scores.at_start, scores.overall[last]
    start = f"at step {min(starts):,}" if len(starts) == 1 else "when each set came"
    named = f" on {scores.deciding[0]}" * (len(scores.deciding) == 1 < len(scores.sets))
    share = f" ({scores.metric.score(now - then) / abs(then):+.1%})" if then else ""
    first, final = _shown(scores.metric, then), _shown(scores.metric, now)
    return f"Held-out {scores.metric.name}{named} went from {first} {start} to {final} at step {last:,}{share}."


def _on_task(scores: Scores, verdict: Verdict) -> list[str]:
    first, last = scores.start(TASK), max(scores.overall)
    sentences = [
        f"On {TASK}, {-scores.overall[first]:.1f} to {-scores.overall[last]:.1f}.",
        verdict.text,
        f"That is {on_the_task(scores.metric.name)} at step {first:,} and at step {last:,}, with a noise of "
        f"{scores.noise:.1f}. The run was chosen by it, {_for_a_fair_figure(scores)}",
    ]
    others = (name for name in scores.sets if name != TASK and last in scores.curve(name))
    worse = (name for name in others if _rise(scores, name, scores.start(name)) > 1)
    return sentences + [f"It is worse on {name}. {_change_on(scores, name, scores.start(name))}." for name in worse]


def _for_a_fair_figure(scores: Scores) -> str:
    if not (means := scores.sets[TASK][-1].get("retrieval")):
        return "and `finetune` gives the fine-tuned figure."
    return f"so confirm it with `eval` on other queries. BM25 scores {means['BM25'][scores.metric.name]:.1f}."


def _worse(scores: Scores) -> Verdict | None:
    """Whether the model is worse than at its start: over all, or on any one set."""
    rises = {name: _rise(scores, name, scores.start(name)) for name in _scored_last(scores)}
    worse = [name for name, rise in rises.items() if rise > 1]
    if worse and not set(worse) >= set(scores.deciding):
        name = max(worse, key=rises.__getitem__)
        return Verdict(
            "worse", f"Worse than its start on {name}. {_change_on(scores, name, scores.start(name))}.", set=name
        )
    if worse or scores.overall[max(scores.overall)] - scores.at_start > scores.noise:
        return Verdict("worse", "Worse than its start.")
    return None


def _forgetting(scores: Scores) -> Verdict | None:
    """The set whose cost has risen most from its lowest, while another's has fallen."""
    names = _scored_last(scores)

    def lowest(name: str) -> int:
        """Until other text comes, a published set can only be overfitted."""
        curve, start = scores.curve(name), 0
        if scores.is_published(name):
            later = scores.deciding[scores.deciding.index(name) + 1 :]
            start = min(map(scores.since, later), default=max(scores.overall))
        return min((step for step in curve if step >= start), key=curve.__getitem__)

    for name in sorted(names, key=lambda name: -_rise(scores, name, lowest(name))):
        if _rise(scores, name, since := lowest(name)) > 1 and any(_rise(scores, one, since) < -1 for one in names):
            text = f"Forgetting {name}. {_change_on(scores, name, since)}, while other text improved."
            return Verdict("forgetting", text, since, name)
    return None


def _overfitting(scores: Scores) -> Verdict | None:
    overall, best = scores.overall, scores.steps_by_merit[0]
    if overall[max(overall)] - overall[best] <= scores.noise:
        return None
    metric, extreme = scores.metric, "highest" if scores.metric.higher_is_better else "lowest"
    there = f"The {metric.name} was {extreme} there, {_shown(metric, overall[best])}."
    return Verdict("overfitting", f"Overfitting since step {best:,}. {there}", best)


def _gain(scores: Scores, settings: dict[str, Any], is_final: bool) -> Verdict:
    """The verdict on a model that has got no worse on any set."""
    last, newest = max(scores.overall), scores.deciding[-1]
    now, falls = scores.overall[last], [_recent_fall(scores, name) for name in scores.deciding]
    has_gained = scores.at_start - now > scores.noise
    # Checkpoints that are so close differ less by chance.
    is_falling = scores.mean(falls) > scores.noise / 3 or falls[-1] > scores.noise_of(newest, now) / 3
    if has_gained and is_final:
        return Verdict("better", "Better than its start.")
    if has_gained and is_falling:
        return Verdict("improving", "Still improving.")
    if scores.blend and not scores.blend[1]:
        return Verdict("no-gain", "No clear gain. Training did not help, and was taken back.")
    if last == scores.newest_since:
        return Verdict("unknown", "No verdict yet: a set has only just come.")
    if last < (settings.get("warmup_steps") or 0) and not is_final:
        return Verdict("unknown", "No verdict yet: the rate is still warming up.")
    return Verdict("levelled-off", "Levelled off.") if has_gained else Verdict("no-gain", "No clear gain.")


def _recent_fall(scores: Scores, name: str) -> float:
    """How far a set's cost fell over the last third of the steps since it came."""
    curve = scores.curve(name)
    last, steps = max(curve), max(curve) - scores.since(name)
    return _cost_by(curve, last - math.ceil(steps / 3)) - curve[last]


def _scored_last(scores: Scores) -> list[str]:
    """The sets that the verdict goes by. A task's is its own."""
    names = [TASK] if scores.deciding == [TASK] else scores.sets
    return [name for name in names if max(scores.overall) in scores.curve(name)]


def _rise(scores: Scores, name: str, since: int) -> float:
    """How far a set's cost has risen since that step, in units of its noise."""
    curve = scores.curve(name)
    return (curve[max(scores.overall)] - (then := _cost_by(curve, since))) / scores.noise_of(name, then)


def _change_on(scores: Scores, name: str, since: int) -> str:
    curve, metric = scores.curve(name), scores.metric_of(name)
    then, now = _shown(metric, _cost_by(curve, since)), _shown(metric, curve[max(scores.overall)])
    return f"Its {metric.name} {metric.worsened} from {then} at step {since:,} to {now}"


def _cost_by(curve: dict[int, float], step: int) -> float:
    """The last cost by that step, or else the first."""
    return curve[max((one for one in curve if one <= step), default=min(curve))]


def _shown(metric: Metric, cost: float) -> str:
    return formatting.figure(metric.score(cost), 1 if metric in TASK_METRICS.values() else 3)
