"""Claim and check shards ahead of need, on a thread of its own, which has the checking done aside."""

import random
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mlm_pretrain.common import BadShard, counted, files, log
from mlm_pretrain.common.worker_process import Cancelled, WorkerProcess
from mlm_pretrain.config.train import SpoolSettings
from mlm_pretrain.spool import format
from mlm_pretrain.spool.arrivals import Arrivals
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.reader import Contents, Shard
from mlm_pretrain.spool.watch import watching
from mlm_pretrain.text.records import Expected

_REST_SECONDS = 0.02  # between two looks, however many events a busy folder sends
_PRODUCER_SECONDS = 0.1  # between two looks at whether the run's own producer has finished


class Claim(NamedTuple):
    """A shard that is ours, and has passed the full check."""

    number: int
    shard: Shard
    contents: Contents
    earlier: Sequence[tuple[int, int]] = ()  # before a quarantine: its number, and how many records were trained

    @property
    def size(self) -> int:
        """The records that are this claim's to train."""
        return len(self.shard) - sum(records for _, records in self.earlier)

    @property
    def name(self) -> str:
        return self.shard.stem.name


class Hooks(NamedTuple):
    """What the supply asks of the run, and tells it."""

    screen: Callable[[Shard], str | None] | None = None  # Says why it is junk. It is pickled, and must need no torch.
    trained_before: Callable[[Sequence[str]], Sequence[tuple[int, int]]] = lambda quarantines: ()
    has_trained: Callable[[str, str], bool] | None = None  # By name and SHA-256. Without it, a copy is trained too.
    on_disk_full: Callable[[bool], None] = lambda full: None
    is_producing: Callable[[], bool] | None = None  # Of the run's own producer, if the run waits for all its shards.
    producer_lacks_room: Callable[[], bool] = lambda: False


@dataclass
class _Checker:
    expected: Expected
    screen: Callable[[Shard], str | None] | None
    cancelled: bool = False

    def check(self, stem: Path) -> tuple[Shard, Contents]:
        shard = Shard(stem, self.expected)
        return shard, shard.check(lambda: self.cancelled)

    def judge(self, shard: Shard) -> str | None:
        return self.screen(shard) if self.screen else None


class Supply:
    """Hands out the claims that the run already holds, in order, and then new ones from `first_number` on.

    A bad shard uses up no number, so the order of the good ones does not depend on when it was found.
    """

    def __init__(
        self,
        claims: Claims,
        expected: Expected,
        settings: SpoolSettings,
        first_number: int,
        step_size: int,
        seed: int,
        hooks: Hooks | None = None,
    ) -> None:
        self._hooks = hooks or Hooks()
        self._claims, self._settings = claims, settings
        self._checker = _Checker(expected, self._hooks.screen)
        self._aside = WorkerProcess(self._checker)
        self._number, self._step_size, self._seed = first_number, step_size, seed
        self._last_checked = self._ready = 0
        self._held = deque(claims.numbers())
        self._arrivals = Arrivals(claims.spool)
        self._without_backup: deque[str] = deque(maxlen=1000)
        self._recent: deque[tuple[str, str]] = deque(maxlen=1000)  # as `has_trained` will know them once they retire
        self._checked: deque[Claim] = deque()
        self._lock = threading.Condition()
        self._wake, self._closing = threading.Event(), threading.Event()
        self._paused = self._found_nothing = self._interrupted = self._was_producing = False
        self._failure: Exception | None = None
        self.remarks: list[str] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._work, name="supply", daemon=True)
        with watching(self._claims.spool, self._wake):
            thread.start()
            try:
                yield
            finally:
                self._closing.set()
                self._wake.set()
                self._checker.cancelled = True
                self._aside.close()
                thread.join()

    def take(self, timeout: float = 0) -> Claim | None:
        """The next claim, if there is one within `timeout` seconds."""
        with self._lock:
            if not self._checked and timeout:
                self._lock.wait(timeout)
            if self._failure:
                raise self._failure
            if not self._checked:
                return None
            self._found_nothing = False  # until the thread has looked again
            self._wake.set()
            return self._checked.popleft()

    def is_dry(self) -> bool:
        """Whether there is no claim to take because no whole shard is to be had, rather than not yet."""
        with self._lock:
            return self._found_nothing and not self._checked

    def is_exhausted(self) -> bool:
        """Whether the run's own producer has finished, and all its shards are taken."""
        return self._hooks.is_producing is not None and self.is_dry()

    def is_stalled(self) -> bool:
        """Whether no more shards will come until trained ones are deleted."""
        return self._hooks.producer_lacks_room()

    def is_plentiful(self, shards: int) -> bool:
        """Whether another claim is to be had, and would leave each other trainer `shards` that are ready."""
        is_full = self._interrupted or self._paused or (self.is_stalled() and not self._ready)
        if self.is_dry() or (is_full and not self._checked):
            return False  # On a full disk none can be claimed, and it is training that makes room.
        return self._ready >= shards * sum(other.is_live() for other in self._claims.others())

    def pause(self, paused: bool) -> None:
        """Claim nothing new while `paused`."""
        self._paused = paused
        self._wake.set()

    def _work(self) -> None:
        try:
            while not self._closing.is_set():
                self._wake.clear()
                if (seconds := self._try_one_move()) is not None and self._wake.wait(seconds):
                    self._closing.wait(_REST_SECONDS if self._found_nothing else 0)
        except Cancelled:
            pass
        except Exception as error:  # `take` raises the error in the training thread.
            with self._lock:
                self._failure = error
                self._lock.notify()

    def _try_one_move(self) -> float | None:
        try:
            if self._interrupted:
                self._claims.repair()
                self._arrivals.scan()  # The shard that could not move is ready again.
                self._held = deque(number for number in self._claims.numbers() if number > self._last_checked)
            seconds = self._move()
        except OSError as error:
            if not files.is_disk_full(error):
                raise
            if not self._interrupted:
                log.warning("the disk is full, so no shard can move in %s. Free some space.", self._claims.spool)
            self._interrupted = True
            self._hooks.on_disk_full(True)
            self._closing.wait(self._settings.poll_seconds)
            return None
        self._interrupted = False
        self._hooks.on_disk_full(False)
        return seconds

    def _move(self) -> float | None:
        """Claim, check or quarantine one shard. With nothing to do, return the seconds until the next look."""
        with self._lock:
            wanted = sum(claim.size for claim in self._checked) < self._step_size
        if self._held:
            self._check(self._held.popleft())
            return None
        is_producing = bool(self._hooks.is_producing and self._hooks.is_producing())
        if self._was_producing and not is_producing:  # The producer's last shard may have come after the last look.
            self._arrivals.scan()
        self._was_producing = is_producing
        if is_fresh := self._arrivals.look(self._settings.poll_seconds, self._settings.settle_seconds):
            self._remove_late_backups()
        incomplete = self._arrivals.incomplete()
        settled = [name for name, age in incomplete.items() if is_fresh and age >= self._settings.settle_seconds]
        self._ready = len(self._arrivals.ready())
        self._found_nothing = self._found_nothing and not (self._ready or settled)
        if not self._paused and (name := settled[0] if settled else self._choose() if wanted else None):
            if self._claims.take(name, self._number):
                self._tidy_after_claim(name)
                self._check(self._number)
            return None
        if is_producing:
            return _PRODUCER_SECONDS
        if not self._arrivals.ready():
            if not is_fresh:  # Other trainers have taken all that we knew of.
                return None
            self.remarks = self._arrivals.remarks()
            with self._lock:
                self._found_nothing = True
                self._lock.notify()
        due = [] if self._paused else [self._settings.settle_seconds - seconds for seconds in incomplete.values()]
        return min([self._settings.poll_seconds, *due])

    def _choose(self) -> str | None:
        while ready := self._arrivals.ready():
            place = random.Random(f"{self._seed}:{self._number}").randrange(len(ready))
            name = ready[0 if self._hooks.is_producing else place]  # so that the producer's pace decides nothing
            if self._arrivals.pick(name):
                return name
        return None

    def _check(self, number: int) -> None:
        stem = self._claims.stem(number)
        try:
            shard, contents = self._aside.call(_Checker.check, stem)
        except BadShard as error:
            self._claims.quarantine(number, str(error))
            return
        if number not in self._claims.begun and self._is_copy(stem.name, contents.sha256):
            log.warning("%s came again, so this copy is deleted. To train it twice, give it another name.", stem.name)
            self._claims.drop(number)
            return
        if number not in self._claims.begun and (junk := self._aside.call(_Checker.judge, shard)):
            self._claims.quarantine(number, junk, screened=True)
            return
        claim = Claim(number, shard, contents, self._hooks.trained_before(shard.manifest.quarantines))
        if claim.earlier:
            log.info("%s is back from quarantine, with %s left to train", claim.name, counted(claim.size, "record"))
        if self._hooks.has_trained:
            self._recent.append((claim.name, contents.sha256))
        self._last_checked, self._number = number, max(self._number, number + 1)
        with self._lock:
            self._checked.append(claim)
            self._lock.notify()

    def _is_copy(self, name: str, sha256: str) -> bool:
        """rsync sends a shard again as soon as it has left the spool's root."""
        has_trained = self._hooks.has_trained
        return has_trained is not None and ((name, sha256) in self._recent or has_trained(name, sha256))

    def _tidy_after_claim(self, name: str) -> None:
        if name + format.BACKUP not in self._arrivals.names:
            self._without_backup.append(name + format.BACKUP)
        # A shard that was moved back from quarantine is on trial again, and the old reason would mislead.
        spool = self._claims.spool
        for stem in (spool / name, spool / format.QUARANTINE / name):
            with suppress(OSError):
                if not format.part(stem, format.MANIFEST).exists():
                    format.part(stem, format.REASON).unlink()

    def _remove_late_backups(self) -> None:
        for name in self._arrivals.names.intersection(self._without_backup):
            files.remove(self._claims.spool / name)
            self._without_backup.remove(name)
            self._arrivals.names.remove(name)
