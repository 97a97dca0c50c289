"""What can go wrong in reading. A reason is a key of the summary's `rejected`."""

from collections.abc import Callable

MAX_RECORD = 16 << 20  # characters in one JSON value or table row
TOO_LARGE = f"the record is over the limit of {MAX_RECORD:,} characters. Split it, or save it as plain text."

# Takes the reason, the number of the line (of the row, in Parquet) and a message.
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
