"""Pause while the spool or its disk is full, or the trainer quarantines every shard."""

import shutil
import threading
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from mlm_pretrain.common import counted, log
from mlm_pretrain.config.produce import PublishingSettings
from mlm_pretrain.formats.problems import Stopped
from mlm_pretrain.spool.format import MANIFEST, QUARANTINE, REASON, candidates, file_names
from mlm_pretrain.spool.watch import watching

QUARANTINE_STREAK = 5
POLL_SECONDS = 2.0
_GIGABYTE = 10**9


class _Obstacle(NamedTuple):
    cause: str  # It is logged once for each pause.
    details: str  # These may change during the pause.
    kind: Literal["disk", "quarantine"] | None = None  # for a trainer that started this producer, and cannot clear it


class Backpressure:
    def __init__(self, settings: PublishingSettings, stop: threading.Event, meanwhile: Callable[[], None]) -> None:
        self._settings, self._spool, self._stop, self._meanwhile = settings, settings.spool, stop, meanwhile

    def is_half_empty(self) -> bool:
        return len(candidates(file_names(self._spool))) < self._settings.max_ready / 2

    def wait_for_disk(self) -> None:
        self._wait(self._disk_is_full)

    def wait_for_trainer(self, recent: Sequence[str]) -> None:
        """`recent` has the stems of this producer's latest shards, oldest first."""
        self._wait(lambda: self._spool_is_full() or self._all_quarantined(recent))

    def _wait(self, obstacle: Callable[[], _Obstacle | None]) -> None:
        if not obstacle():
            return
        if self._stop.is_set():
            raise Stopped
        changed, said = threading.Event(), None
        with watching(self._spool, changed):
            while found := obstacle():
                if said != found.cause:
                    said = found.cause
                    log.info("paused: %s%s", found.cause, found.details, extra={"obstacle": found.kind})
                self._meanwhile()
                deadline = time.monotonic() + POLL_SECONDS
                while not changed.wait(0.2) and not self._stop.is_set() and time.monotonic() < deadline:
                    pass
                changed.clear()
                if self._stop.is_set():
                    raise Stopped

    def _spool_is_full(self) -> _Obstacle | None:
        ready = len(candidates(file_names(self._spool)))
        if ready < self._settings.max_ready:
            return None
        shards = counted(ready, "shard")
        return _Obstacle("the spool is full", f", with {shards} (--max-ready). Waiting for a trainer to claim one.")

    def _disk_is_full(self) -> _Obstacle | None:
        total, _, free = shutil.disk_usage(self._spool)
        asked = self._settings.min_free_gigabytes
        reserve = min(0.05 * total, 2 * _GIGABYTE) if asked is None else asked * _GIGABYTE
        if free >= reserve:
            return None
        return _Obstacle(
            f"the disk of {self._spool} is nearly full",
            f": {free / _GIGABYTE:.2f} GB are free, and --min-free-gigabytes is {reserve / _GIGABYTE:.2f}. "
            "Waiting for room.",
            "disk",
        )

    def _all_quarantined(self, recent: Sequence[str]) -> _Obstacle | None:
        # Shards that still wait have had no verdict, and a producer that runs ahead always has some.
        waiting, folder = file_names(self._spool), self._spool / QUARANTINE
        latest = [stem for stem in recent if stem + MANIFEST not in waiting][-QUARANTINE_STREAK:]
        if sum((folder / (stem + MANIFEST)).exists() for stem in latest) < QUARANTINE_STREAK:
            return None
        return _Obstacle(
            f"the latest {QUARANTINE_STREAK} shards were all quarantined",
            f". {folder / (latest[-1] + REASON)} says why. Correct that, then move them back or delete them.",
            "quarantine",
        )
