"""For --watch: say when the inputs are worth another look. It polls, which works on any file system."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlm_pretrain.common import log
from producer.reading.problems import Stopped
from producer.reading.sources import Signature, Source

SETTLE_SECONDS = 5.0  # Writers pause in the middle of a line, so this is the least wait for the rest of one.
_POLL_SECONDS = 0.25


class InputWatcher:
    """Each look ends in a short record, so a trickle of text is left to gather until it is `enough` bytes."""

    def __init__(self, sources: Sequence[Source], quiet_seconds: float, enough: int, stop: threading.Event) -> None:
        self._sources, self._quiet, self._enough, self._stop = sources, quiet_seconds, enough, stop
        self._settle = max(quiet_seconds, SETTLE_SECONDS)
        self._files: dict[Path, tuple[Signature, float]] = {}  # with the time of the last change, on our own clock
        self._changed = self._next_scan = time.monotonic()
        self._grown = self._enough
        self._scan()

    def finished(self, path: Path) -> bool:
        """Whether a file has stayed unchanged for so long that its end can be taken as it is."""
        if time.monotonic() >= self._next_scan:  # Endless passes never come back to `looks`.
            self._scan()
        signature, since = self._files.get(path, (None, time.monotonic()))
        try:
            return time.monotonic() - since >= self._settle and Signature.of(os.stat(path)) == signature
        except OSError:
            return False

    def looks(self) -> Iterator[bool]:
        """Yield when it is time to read, and whether all is quiet, so that a partly filled shard should go out."""
        log.info("watching for new files and appended lines")
        looked = 0.0
        while True:
            now = time.monotonic()
            quiet = any(looked < self._changed + seconds <= now for seconds in (self._quiet, self._settle))
            if quiet or self._grown >= self._enough:
                looked, self._grown = now, 0
                yield quiet
            if self._stop.wait(self._next_scan - time.monotonic()):
                raise Stopped
            self._scan()

    def _scan(self) -> None:
        before, self._files, now = self._files, {}, time.monotonic()
        for source in self._sources:
            for path, signature in source.files().items():
                old, since = before.get(path, (Signature(0, 0, 0), now))
                if old != signature:
                    since = self._changed = now
                    self._grown += abs(signature.size - old.size)
                self._files[path] = signature, since
        self._next_scan = now + max(_POLL_SECONDS, 50 * (time.monotonic() - now))  # A large tree is polled less often.
