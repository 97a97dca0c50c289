"""A shard as a torch Dataset, and shards as an endless, resumable stream of steps."""

import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from torch.utils.data import Dataset

from mlm_pretrain.common import counted, log
from mlm_pretrain.config.train import SpoolSettings
from mlm_pretrain.run.progress import Portion, Progress
from mlm_pretrain.spool.supply import Claim, Supply
from mlm_pretrain.text.objectives import Labeller
from mlm_pretrain.text.records import Ids, Record

Batches = TypeVar("Batches")

_TICK_SECONDS = 0.2  # how often a wait looks for a request to stop
_IDLE_SECONDS = 1.0  # A shorter wait is not worth a checkpoint, or a line in the log.
_REMINDER_SECONDS = 3600.0


class ShardDataset(Dataset[Record]):
    """A claim's records, shuffled and labelled. Both follow from the seed and the claim's number: a resume seeks."""

    def __init__(self, claim: Claim, labeller: Labeller, seed: int) -> None:
        self.claim = claim
        self._label = labeller
        self._seed = seed

    def __len__(self) -> int:
        return len(self.claim.shard)

    def __getitem__(self, index: int) -> Record:
        ids, labels, word_starts = self.claim.shard[int(self._order[index])]
        return Record(ids, labels) if labels is not None else self._label(ids, word_starts, self._random(index + 1))

    @cached_property
    def _order(self) -> Ids:
        return self._random(0).permutation(len(self))

    def _random(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.claim.number, purpose, self._seed])


@dataclass(frozen=True)
class Step(Generic[Batches]):
    batches: Batches
    portions: list[Portion]
    samples: int
    tokens: int
    labels: int


class StepStream(Generic[Batches]):
    """Cuts the claims into steps, across their boundaries, and has a thread load each step during the one before.

    `prepare` turns a step's records, and the place of the first in the whole stream, into what the model takes.
    """

    def __init__(
        self,
        supply: Supply,
        labeller: Labeller,
        prepare: Callable[[Sequence[Record], int], Batches],
        settings: SpoolSettings,
        start: Progress,
        step_size: int,
        seed: int,
        on_claim: Callable[[Claim], None] = lambda claim: None,
    ) -> None:
        self._supply, self._labeller, self._prepare, self._settings = supply, labeller, prepare, settings
        self._start, self._on_claim, self._step_size, self._seed = start, on_claim, step_size, seed
        self._position = start.records
        self._unplanned: deque[tuple[ShardDataset, range]] = deque()
        self._at_hand = 0

    def steps(self, stopping: Callable[[], bool], on_idle: Callable[[], None]) -> Generator[Step[Batches], None, None]:
        """Ends when `stopping()`, or after --exit-when-idle. `on_idle` is called again and again during a wait."""
        with ThreadPoolExecutor(1, thread_name_prefix="loader") as loader:
            ahead = None
            while ahead or self._wait(stopping, on_idle):
                step = (ahead or self._plan(loader)).result()
                ahead = self._plan(loader) if self._gather() else None
                yield step

    def _gather(self, timeout: float = 0) -> bool:
        """Take claims until there are records for a full step, and say whether there are."""
        while self._at_hand < self._step_size and (claim := self._supply.take(timeout)):
            self._on_claim(claim)
            places = range(self._start.offset if claim.number == self._start.claim else 0, len(claim.shard))
            self._unplanned.append((ShardDataset(claim, self._labeller, self._seed), places))
            self._at_hand += len(places)
            timeout = 0
        return self._at_hand >= self._step_size

    def _wait(self, stopping: Callable[[], bool], on_idle: Callable[[], None]) -> bool:
        """Wait until a step is due, full or short. False if the stream ends instead."""
        settings, seen, since = self._settings, self._at_hand, time.monotonic()
        said, remind_at = "", 0.0
        while not stopping():
            if self._gather(_TICK_SECONDS):
                return True
            if self._at_hand != seen:
                seen, since = self._at_hand, time.monotonic()
            if not self._supply.is_dry():
                continue
            waited = time.monotonic() - since
            leaving = settings.exit_when_idle is not None and waited >= settings.exit_when_idle
            if self._at_hand and (leaving or waited >= settings.flush_seconds):
                return True
            if leaving or waited >= _IDLE_SECONDS:
                if (message := self._waiting_for()) != said or time.monotonic() > remind_at:
                    log.info(said := message)
                    remind_at = time.monotonic() + _REMINDER_SECONDS
                on_idle()
            if leaving:
                log.info("no data for %g seconds, so stopping", settings.exit_when_idle)
                break
        return False

    def _waiting_for(self) -> str:
        leftovers = f" ({counted(self._at_hand, 'record')} at hand, a step takes {self._step_size})"
        first = f"waiting for shards in {self._settings.spool}{leftovers if self._at_hand else ''}"
        return "\n  ".join([first, *self._supply.remarks])

    def _plan(self, loader: ThreadPoolExecutor) -> Future[Step[Batches]]:
        size = missing = min(self._step_size, self._at_hand)
        plan = []
        while missing:
            dataset, places = self._unplanned.popleft()
            plan.append((dataset, places[:missing]))
            if rest := places[missing:]:
                self._unplanned.appendleft((dataset, rest))
            missing -= len(plan[-1][1])
        self._at_hand -= size
        self._position += size
        return loader.submit(self._load, plan, self._position - size)

    def _load(self, plan: list[tuple[ShardDataset, range]], position: int) -> Step[Batches]:
        records, portions = [], []
        for dataset, places in plan:
            claim, taken = dataset.claim, [dataset[place] for place in places]
            claim.shard.close()
            records += taken
            portions.append(
                Portion(
                    claim=claim.number,
                    name=claim.name,
                    source=claim.shard.manifest.source,
                    sha256=claim.contents.sha256,
                    samples=len(taken),
                    tokens=sum(len(record.ids) for record in taken),
                    labels=sum(len(record.labelled) for record in taken),
                    retires=places.stop == len(dataset),
                )
            )
        tokens = sum(portion.tokens for portion in portions)
        labels = sum(portion.labels for portion in portions)
        return Step(self._prepare(records, position), portions, len(records), tokens, labels)
