"""Whether to go over the latest text again, when no new records are ready.

Repeats come in rounds, and the held-out sets are scored after each. Every decision follows from the run's progress and
those scores, so a resume decides the same.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from mlm_pretrain.run.history import History
from mlm_pretrain.run.metric import TASK
from mlm_pretrain.run.progress import Delivery, Progress
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.stream.replay_buffer import ReplayBuffer

MOST_PASSES = 32  # over a delivery, so that a small one makes few steps
_SHORTEST_ROUND = 8  # steps
_LEAST_PATIENCE = 3  # rounds

Repeat = Literal["more", "last"]


class Repeats:
    """Follows the stream of steps, which may be a step ahead of training.

    `score` has the model scored as it is, if anything is held out. `round_steps` are the least and the most of a round.
    """

    def __init__(
        self,
        start: Progress,
        buffer: ReplayBuffer,
        round_steps: tuple[int, int],
        history: History,
        score: Callable[[], None],
    ) -> None:
        self.delivery, self._step = start.delivery, start.step
        self._buffer, self._round_steps, self._history, self._score = buffer, round_steps, history, score

    def has_score(self) -> bool:
        """Without a held-out score nothing says when to stop, so there are no repeats."""
        return bool(self._history.scores.overall)

    def note_new(self, records: int) -> None:
        """Count a step with new records, before they enter the replay buffer."""
        self._step += 1
        old = self.delivery or Delivery(self._buffer.extent)
        self.delivery = old._replace(records=old.records + records, round_ends=(self._step,))

    def note_repeat(self, records: int, repeat: Repeat) -> None:
        """A round is one pass over the delivery, within bounds."""
        old = self.delivery
        assert old
        ends = old.round_ends
        if self._step >= ends[-1]:
            least, most = self._round_steps
            ends = (*ends, self._step + max(_SHORTEST_ROUND, min(max(least, old.records // max(1, records)), most)))
        self._step += 1
        self.delivery = old._replace(repeated=old.repeated + records, round_ends=ends) if repeat == "more" else None

    def is_within_round(self) -> bool:
        """Whether the next step is a repeat whatever the scores are, so that it can be loaded ahead."""
        delivery = self.delivery
        return delivery is not None and self._step < delivery.round_ends[-1] and not self._has_had_enough(delivery)

    def decide(self) -> Repeat | None:
        """What the next step is, or None for a rest. Ask when training has caught up with the stream."""
        if self.is_within_round():
            return "more"
        if not (delivery := self.delivery) or not self._buffer.count(after=delivery.before):
            return None
        self._score()
        if self._step not in (scores := self._history.scores).overall:
            return None
        return "more" if _is_improving(scores, delivery.round_ends) and not self._has_had_enough(delivery) else "last"

    def _has_had_enough(self, delivery: Delivery) -> bool:
        """A corpus that has outgrown the replay buffer needs no repeats."""
        return delivery.repeated >= MOST_PASSES * delivery.records or self._buffer.extent.lowest > 0


def _is_improving(scores: Scores, round_ends: Sequence[int]) -> bool:
    """Whether the last third of the rounds has clearly bettered the best score. One bad round may be chance."""
    costs = [scores.overall[step] for step in round_ends if step in scores.overall]
    recent = max(_LEAST_PATIENCE, len(costs) // 3)
    if scores.deciding == [TASK]:  # A probe on few labels is noisier, and goes on gaining for longer.
        recent = max(2 * _LEAST_PATIENCE, len(costs) // 2)
    if len(costs) <= recent:
        return True
    before, now = min(costs[:-recent]), min(costs[-recent:])
    sets = len(scores.deciding)  # In their mean, the old sets would hide what the newest gains.
    return (before - now) * sets > scores.least_gain(before)
