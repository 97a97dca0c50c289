"""Whether to go over the latest text again, when no new records are ready.

Repeats come in rounds, and the held-out sets are scored after each. Every decision follows from the run's progress and
those scores, so a resume decides the same.
"""

from collections.abc import Callable
from typing import Literal

from mlm_pretrain.run.history import History
from mlm_pretrain.run.progress import Delivery, Progress
from mlm_pretrain.stream.replay_buffer import ReplayBuffer

MOST_PASSES = 32  # over a delivery, so that a small one makes few steps
_SHORTEST_ROUND = 8  # steps

Repeat = Literal["more", "last"]


class Repeats:
    """Follows the stream of steps, which may be a step ahead of training.

    `score` has the model scored as it is, if anything is held out.
    """

    def __init__(
        self, start: Progress, buffer: ReplayBuffer, longest_round: int, history: History, score: Callable[[], None]
    ) -> None:
        self.delivery, self._step = start.delivery, start.step
        self._buffer, self._longest_round, self._history, self._score = buffer, longest_round, history, score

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
            steps = max(_SHORTEST_ROUND, min(old.records // max(1, records), self._longest_round))
            ends = (*ends[-2:], self._step + steps)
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
        scores = self._history.scores
        if self._step not in (costs := scores.overall):
            return None
        earlier = costs.get(delivery.round_ends[0]) if len(delivery.round_ends) == 3 else None  # two rounds ago
        sets = len(scores.deciding)  # In their mean, the old sets would hide what the newest gains.
        is_improving = earlier is None or (earlier - costs[self._step]) * sets > scores.least_gain(earlier)
        return "more" if is_improving and not self._has_had_enough(delivery) else "last"

    def _has_had_enough(self, delivery: Delivery) -> bool:
        """A corpus that has outgrown the replay buffer needs no repeats."""
        return delivery.repeated >= MOST_PASSES * delivery.records or self._buffer.extent.lowest > 0
