"""The heartbeat: how others see that a trainer has stalled, or has no room. It is a file's time, and a lock on it."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mlm_pretrain.common import UserError, cause_of, locks
from mlm_pretrain.monitoring.notify import Notifier
from mlm_pretrain.run.folder import RunFolder

STALLED = "The trainer is running, but has shown no sign of life for a while. Kill it, and start it again."

_BEAT_SECONDS, _SILENT_SECONDS = 2.0, 60.0
_HUNG_SECONDS = 1800.0  # without any work, or ten times the longest such time so far


def is_stalled(run: RunFolder) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - run.heartbeat.stat().st_mtime > _SILENT_SECONDS and run.has_trainer()
    return False


def lacks_room(run: RunFolder) -> bool:
    return locks.is_held(run.heartbeat)


def failed_start(run: RunFolder) -> str | None:
    """The error of a trainer that did not get as far as saying what it was doing."""
    with suppress(FileNotFoundError):
        return run.heartbeat.read_text(errors="replace") or None
    return None


class Heartbeat:
    """Beats for as long as the thread that made it keeps `working`, so a frozen process and a hung one both show."""

    def __init__(self, run: RunFolder, notifier: Notifier) -> None:
        self._run, self._notifier, self._thread = run, notifier, threading.current_thread()
        self._worked_at, self._patience = time.monotonic(), _HUNG_SECONDS
        self._full: set[Path] = set()
        self._saying_full, self._lock = ExitStack(), threading.Lock()
        self._said_full_at = -math.inf

    @contextmanager
    def beating(self) -> Iterator[None]:
        done = threading.Event()
        self._beat()
        threading.Thread(target=self._beat_until, args=[done], name="heartbeat", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self._saying_full.close()

    @contextmanager
    def starting(self) -> Iterator[None]:
        try:
            with suppress(OSError):
                self._run.heartbeat.write_bytes(b"")
            yield
        except Exception as error:
            with suppress(OSError):
                self._run.heartbeat.write_text(cause_of(error), errors="backslashreplace")
            raise

    def working(self) -> None:
        if threading.current_thread() is self._thread:
            gap = time.monotonic() - self._worked_at
            self._worked_at += gap
            if gap < self._patience:
                self._patience = max(self._patience, 10 * gap)

    def note_room(self, folder: Path, full: bool) -> None:
        """Say whether the disk of `folder` is holding the trainer up."""
        with self._lock:
            if full and not self._full:
                with suppress(OSError, UserError):
                    self._saying_full.enter_context(locks.hold(self._run.heartbeat, ""))
                if time.monotonic() - self._said_full_at > 3600:  # A disk that is nearly full comes and goes.
                    self._said_full_at = time.monotonic()
                    self._notifier.send("disk-full", f"The disk of {folder} is full. Free some space.")
            (self._full.add if full else self._full.discard)(folder)
            if not self._full:
                self._saying_full.close()

    def _beat_until(self, done: threading.Event) -> None:
        was_hung = False
        while not done.wait(_BEAT_SECONDS):
            if not (hung := time.monotonic() - self._worked_at > self._patience and not self._full):
                self._beat()
            elif not was_hung and not self._run.has_supervisor():  # A supervisor would report the stall itself.
                self._notifier.send("stalled", STALLED)
            was_hung = hung

    def _beat(self) -> None:
        with suppress(OSError):
            self._run.heartbeat.touch()
