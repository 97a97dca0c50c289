"""The share of each step that goes to old text: replayed records, and the anchor's."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mlm_pretrain.common import UserError, counted
from mlm_pretrain.run.progress import BufferExtent
from mlm_pretrain.stream.replay_buffer import ReplayBuffer
from mlm_pretrain.text.records import PlainRecord, Record

ANCHOR_SHARE = 0.125
_LATEST_SHARE = 0.25  # of the room for new records, in a repeat

MakeExamples = Callable[[Sequence[PlainRecord], np.random.Generator], list[Record]]


def divide_step(size: int, replay: float, *, anchor: bool) -> tuple[int, int]:
    """The replayed records of a full step, and the anchor's. Each has at least one, if it is asked for."""
    replayed, anchored = (max(1, round(share * size)) if share else 0 for share in (replay, ANCHOR_SHARE * anchor))
    if replayed + anchored >= size:
        taking = " and ".join([f"--replay {replay:g}"] * bool(replay) + ["--anchor"] * anchor)
        raise UserError(
            f"with {taking}, a step of {counted(size, 'record')} has no room for a new one. "
            "Lower --replay, or start with a larger --batch-size or --grad-accum."
        )
    return replayed, anchored


class ReplayMixer:
    """Mixes old records into steps. Every choice follows from the seed and the step's position in the stream."""

    def __init__(
        self,
        buffer: ReplayBuffer | None,
        anchor: ReplayBuffer | None,
        replay_share: float,
        step_size_at: Callable[[int], int],
        seed: int,
    ) -> None:
        self.buffer, self._anchor, self._seed = buffer, anchor, seed
        self._replay_share, self._step_size_at = replay_share, step_size_at
        self.is_on = buffer is not None or anchor is not None

    @property
    def extent(self) -> BufferExtent | None:
        return None if self.buffer is None else self.buffer.extent

    def room(self, position: int) -> int:
        """The new records that fill the next step."""
        return self._step_size_at(position) - sum(count for _, count in self._shares(position))

    def old_examples(self, new: Sequence[PlainRecord], position: int, examples_of: MakeExamples) -> list[Record]:
        """The old examples for a step with these new records, which then enter the replay buffer."""
        if not self.is_on:
            return []
        old = self._old(len(new), position, rng := self._random(position))
        if self.buffer is not None:
            self.buffer.offer(new, rng)
        return examples_of(old, rng)

    def repeat(
        self, after: BufferExtent, position: int, examples_of: MakeExamples
    ) -> tuple[list[Record], list[Record]]:
        """A step without new records: those that take their place, and then the old ones.

        Some are from `after` that extent, or a small delivery would hardly be drawn. With more, old text is forgotten.
        """
        assert self.buffer is not None
        rng, room = self._random(position), min(self.room(position), self.buffer.count(after))
        again = self.buffer.draw(latest := math.ceil(room * _LATEST_SHARE), rng, after)
        again += self.buffer.draw(room - latest, rng)
        # One call, and the last use of `rng`: in a worker process, making examples advances only a copy of it.
        examples = examples_of(again + self._old(len(again), position, rng), rng)
        return examples[: len(again)], examples[len(again) :]

    def sync(self) -> None:
        if self.buffer is not None:
            self.buffer.sync()

    def _random(self, position: int) -> np.random.Generator:
        return np.random.default_rng([0, position, self._seed])

    def _old(self, others: int, position: int, rng: np.random.Generator) -> list[PlainRecord]:
        """A short step gets fewer old records too."""
        fullness, shares = others / self.room(position), self._shares(position)
        return [record for buffer, count in shares for record in buffer.draw(math.ceil(count * fullness), rng)]

    def _shares(self, position: int) -> list[tuple[ReplayBuffer, int]]:
        quotas = divide_step(self._step_size_at(position), self._replay_share, anchor=self._anchor is not None)
        buffers = zip((self.buffer, self._anchor), quotas, strict=True)
        return [(buffer, min(quota, len(buffer))) for buffer, quota in buffers if buffer]
