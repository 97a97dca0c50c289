"""What can go wrong in reading. A reason is a key of the summary's `rejected`."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mlm_pretrain.common import cause_of

MAX_RECORD = 16 << 20  # characters in one JSON value or table row
TOO_LARGE = f"the record is over the limit of {MAX_RECORD:,} characters. Split it, or save it as plain text."
GRACE_SECONDS = 2.0

# Takes the reason, the number of the line (of the row, in Parquet and Arrow) and a message.
Reject = Callable[[str, int, str], None]


class Unreadable(Exception):
    """The file, or the rest of it, cannot be read."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Rewritten(Exception):
    """The file does not hold what was read from it before."""


class Stopped(Exception):
    """A signal asked the producer to stop."""


class Grace(threading.Event):
    """Counts as set a little after `stop` is first seen to be: the time to read what may be gone by the next start."""

    def __init__(self, stop: threading.Event) -> None:
        super().__init__()
        self._stop, self._end = stop, 0.0

    def is_set(self) -> bool:
        if not self._stop.is_set():
            return False
        self._end = self._end or time.monotonic() + GRACE_SECONDS
        return time.monotonic() >= self._end


@contextmanager
def contained() -> Iterator[None]:
    """Whatever a parser or a decompressor raises on one file may cost only that file."""
    try:
        yield
    except (Unreadable, Rewritten, Stopped, OSError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {cause_of(error):.200}"
        raise Unreadable("unreadable_file", f"reading it failed ({cause}). Convert it to plain text.") from error


class Report:
    """What one reading of a file has to say. It is a `Reject`. Only its subclasses tell anyone."""

    def __init__(self) -> None:
        self.is_muted = False  # An earlier reading has been through this part.
        self.member = ""  # that is being read, if the file is an archive
        self.members = 0  # so far

    def __call__(self, reason: str, line: int, message: str) -> None:
        """Reject a line, or with 0 the rest of the member."""
        if not self.is_muted:
            self.reject(reason, line, message)

    def enter(self, member: str) -> None:
        self.member, self.members = member if member.isprintable() else ascii(member), self.members + 1

    def reject(self, reason: str, line: int, message: str) -> None:
        """Tell of a line that no earlier reading has been through."""

    def advise(self, topic: str, message: str) -> None:
        """Say how the file is read, where its owner may not expect it. Each topic is said once."""
