"""Whether training is helping, in words, and what to do about it."""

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
    curve = scores.overall
    if not scores.sets:
        return Verdict("unknown", "No verdict: nothing is held out. Give the producer --held-out 0.05, or --eval-data.")
    if len(curve) < 2:
        return Verdict("unknown", "No verdict yet: the held-out text has not been scored at two steps.")
    (first, *_, last), best = curve, scores.steps_by_merit[0]
    change = (
        f"Held-out loss went from {_loss(curve[first])} at step {first:,} to {_loss(curve[last])} at step {last:,}"
        f" ({curve[last] / max(curve[first], 1e-9) - 1:+.1%})"
    )
    if forgotten := _forgetting(scores, settings, change):
        return forgotten
    if curve[last] - curve[best] > scores.noise:
        lowest = f"; it was lowest, {_loss(curve[best])}, at step {best:,}" * (best != first)
        advice = (
            "Export with --checkpoint best. Add new text, or next time give fewer --passes or a --patience."
            if best
            else "The model was better before. Give more text or a lower --lr, and hold out text like that in training."
        )
        return Verdict("overfitting", f"Overfitting since step {best:,}. {change}{lowest}. {advice}", best)
    # Over the last third of the steps since the newest set came. Checkpoints that are so close differ less by chance.
    lately = last - max(1, (last - scores.newest_since) // 3)
    before = max((step for step in curve if step <= lately), default=first)
    if curve[before] - curve[last] > scores.noise / 3:
        return Verdict("improving", f"Still improving. {change}. More text, or more --passes, should help further.")
    if curve[first] - curve[last] > scores.noise:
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


def _forgetting(scores: Scores, settings: dict[str, Any], change: str) -> Verdict | None:
    """The set that has risen most from its lowest, while another has fallen."""
    now = max(scores.overall)
    curves = {name: curve for name in scores.sets if now in (curve := scores.curve(name))}

    def rise(name: str, since: int) -> float:
        """In units of its noise, from its last score by that step."""
        curve = curves[name]
        then = curve[max((step for step in curve if step <= since), default=min(curve))]
        return (curve[max(curve)] - then) / noise(then, scores.labels(name))

    lowest = {name: min(curve, key=curve.__getitem__) for name, curve in curves.items()}
    for name in sorted(curves, key=lambda name: -rise(name, lowest[name])):
        curve, since, from_spool = curves[name], lowest[name], scores.is_published(name)
        if from_spool and scores.sets[name][0]["step"] == max(curve):
            continue  # Its text has only just come.
        if rise(name, since) > 1 and any(rise(other, since) < -1 for other in curves):
            if not from_spool and not since:
                advice = "Add general text with --anchor, or export with --blend."
            elif settings.get("replay"):
                advice = "Raise --replay, or produce that text again."
            else:
                advice = "Resume with --continual, and produce that text again."
            own = f"Its loss rose from {_loss(curve[since])} at step {since:,} to {_loss(curve[max(curve)])}"
            text = f"Forgetting set {name}. {own}, while other text improved. {change}. {advice}"
            return Verdict("forgetting", text, since, name)
    return None


def _loss(value: float) -> str:
    return formatting.figure(value, 3)
