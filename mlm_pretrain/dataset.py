"""Claimed shards as an endless, resumable stream of steps."""

import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from mlm_pretrain.common import counted, formatting, log
from mlm_pretrain.common.flat import PackedRows
from mlm_pretrain.common.worker_process import WorkerProcess
from mlm_pretrain.config.train import SpoolSettings
from mlm_pretrain.run.progress import BufferExtent, Delivery, ShardSlice
from mlm_pretrain.spool.supply import Claim
from mlm_pretrain.stream.backlog import Backlog
from mlm_pretrain.stream.decoding import Decoder
from mlm_pretrain.stream.repeats import Repeat, Repeats
from mlm_pretrain.stream.replay import ReplayMixer
from mlm_pretrain.text.records import MakeExample, PlainRecord, Record, count_labels
from mlm_pretrain.training.step import PreparedStep

_TICK_SECONDS = 0.2  # how often a wait looks for a request to stop
_IDLE_SECONDS = 1.0  # A shorter wait is not worth a checkpoint, or a line in the log.
_STALL_SECONDS, _REMINDER_SECONDS = 30.0, 3600.0


@dataclass(frozen=True)
class Step:
    prepared: PreparedStep
    new: list[Record]  # or in a repeat, those that take their place
    shard_slices: list[ShardSlice]
    counts: dict[str, int]  # as its line of the metrics has them
    is_short: bool
    replay: BufferExtent | None  # the replay buffer, with this step's records in it
    delivery: Delivery | None  # after this step
    is_last_repeat: bool


Load = Callable[[], Step]


class StepStream:
    """Cuts the claims into steps, across their boundaries, and has a thread load each step during the one before.

    `prepare` turns a step's records, and the place of the first in the whole stream, into what the model takes.
    """

    def __init__(
        self,
        backlog: Backlog,
        mixer: ReplayMixer,
        make_example: MakeExample,
        prepare: Callable[[list[Record], int], PreparedStep],
        settings: SpoolSettings,
        position: int,
        seed: int,
    ) -> None:
        self._backlog, self._mixer, self._prepare = backlog, mixer, prepare
        self._decoder = WorkerProcess(Decoder(make_example, seed, keep_plain=mixer.is_on))
        self._settings, self._position = settings, position
        self._open: set[int] = set()  # the claims that the decoder has
        self._repeats: Repeats | None = None

    def steps(
        self,
        stopping: Callable[[], bool],
        on_idle: Callable[[], None],
        on_stall: Callable[[], None],
        repeats: Repeats | None,
    ) -> Generator[Step, None, None]:
        """Ends when `stopping()`, or after --exit-when-idle.

        `on_idle` is called again and again while there is no data, and `on_stall` while data that is due does not come.
        """
        self._repeats = repeats
        with closing(self._decoder), ThreadPoolExecutor(1, thread_name_prefix="loader") as loader:
            # A step is planned only while the loader is idle, since loading moves the position and fills the buffer.
            ahead = None
            while ahead or ((load := self._wait(stopping, on_idle, on_stall)) and (ahead := loader.submit(load))):
                step = ahead.result()
                ahead = loader.submit(load) if (load := self._plan_ahead()) else None
                yield step

    def _room(self) -> int:
        return self._mixer.room(self._position)

    def _gather(self, timeout: float = 0) -> bool:
        return self._backlog.gather(self._room(), timeout)

    def _plan_ahead(self) -> Load | None:
        if self._gather():
            return self._plan()
        is_dry = self._backlog.supply.is_dry() and not len(self._backlog)
        return partial(self._repeat, "more") if is_dry and self._repeats and self._repeats.is_within_round() else None

    def _wait(
        self, stopping: Callable[[], bool], on_idle: Callable[[], None], on_stall: Callable[[], None]
    ) -> Load | None:
        """Wait until a step is due: a full one, a short one or a repeat. None if the stream ends instead."""
        settings, seen, since = self._settings, len(self._backlog), time.monotonic()
        said, remind_at, tick = "", 0.0, 0.0
        while not stopping():
            if self._gather(tick):
                return self._plan()
            tick = _TICK_SECONDS
            if len(self._backlog) != seen:
                seen, since = len(self._backlog), time.monotonic()
            waited = time.monotonic() - since
            if not self._backlog.supply.is_dry():
                if waited >= (_IDLE_SECONDS if self._backlog.supply.is_stalled() else _STALL_SECONDS):
                    on_stall()
                continue
            leaving = settings.exit_when_idle is not None and waited >= settings.exit_when_idle
            if len(self._backlog):
                if leaving or waited >= settings.flush_seconds or (self._repeats and self._repeats.has_score()):
                    return self._plan()
            elif self._repeats and (repeat := self._repeats.decide()):
                # New records that came while the model was scored go first.
                if self._backlog.supply.is_dry():
                    return partial(self._repeat, repeat)
                continue
            if leaving and self._backlog.supply.is_exhausted():
                on_idle()
                break
            if leaving or waited >= _IDLE_SECONDS:
                if (message := self._waiting_for()) != said or time.monotonic() > remind_at:
                    log.info(said := message)
                    remind_at = time.monotonic() + _REMINDER_SECONDS
                on_idle()
            if leaving:
                log.info("no data for %g seconds, so stopping", settings.exit_when_idle)
                break
        return None

    def _waiting_for(self) -> str:
        leftovers = f" ({counted(len(self._backlog), 'record')} at hand, a step takes {self._room()})"
        first = f"waiting for shards in {self._settings.spool}{leftovers if len(self._backlog) else ''}"
        return formatting.lines([first, *(f"  {remark}" for remark in self._backlog.supply.remarks)])

    def _plan(self) -> Load:
        return partial(self._load, self._backlog.deal(min(self._room(), len(self._backlog)), self._position))

    def _load(self, plan: list[tuple[Claim, range]]) -> Step:
        plain: list[PlainRecord] = []
        new: list[Record] = []
        shard_slices = []
        for claim, places in plan:
            if claim.number not in self._open:
                self._decoder.call(Decoder.open, claim.number, claim.shard, claim.earlier)
            taken, unmasked = self._decoder.call(Decoder.read, claim.number, places)
            retires = places.stop == claim.size
            (self._open.discard if retires else self._open.add)(claim.number)
            shard = claim.number, claim.name, claim.shard.manifest.source, claim.contents.sha256
            shard_slices.append(ShardSlice(*shard, len(taken), *_sizes(taken), retires, claim.shard.manifest.origin))
            plain += unmasked
            new += taken
        is_short = len(new) < self._room()
        if self._repeats:
            self._repeats.note_new(len(new))
        old = self._mixer.old_examples(plain, self._position, self._examples)
        return self._step(new, old, shard_slices, is_short=is_short)

    def _repeat(self, repeat: Repeat) -> Step:
        assert self._repeats and self._repeats.delivery
        again, old = self._mixer.repeat(self._repeats.delivery.before, self._position, self._examples)
        self._repeats.note_repeat(len(again) + len(old), repeat)
        return self._step(again, old, [], is_last_repeat=repeat == "last")

    def _step(
        self,
        first: list[Record],
        old: list[Record],
        shard_slices: list[ShardSlice],
        *,
        is_short: bool = False,
        is_last_repeat: bool = False,
    ) -> Step:
        records = first + old
        (tokens, labels), samples = _sizes(records), sum(shard_slice.samples for shard_slice in shard_slices)
        counts = {"samples": samples, "tokens": tokens, "labels": labels}
        if self._mixer.is_on:
            new_tokens = sum(shard_slice.tokens for shard_slice in shard_slices)
            counts |= {"replayed": len(records) - samples, "replayed_tokens": tokens - new_tokens}
        prepared = self._prepare(records, self._position)
        self._position += len(records)
        delivery = self._repeats.delivery if self._repeats else None
        return Step(prepared, first, shard_slices, counts, is_short, self._mixer.extent, delivery, is_last_repeat)

    def _examples(self, records: Sequence[PlainRecord], rng: np.random.Generator) -> list[Record]:
        return self._decoder.call(Decoder.examples, PackedRows(records), rng)


def _sizes(records: Sequence[Record]) -> tuple[int, int]:
    """The tokens and the labels."""
    return sum(len(record.ids) for record in records), count_labels(records)
