"""Locks that the kernel drops when their holder dies, so that none is ever stale."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlm_pretrain.common import UserError

_PATIENCE_SECONDS = 1.0  # `is_held` takes the lock for an instant, which must not turn a real holder away.


@contextmanager
def hold(path: Path, refusal: str) -> Iterator[None]:
    """Hold the lock on `path`, or raise a UserError with `refusal` if another process does."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _take(path, descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise UserError(refusal)
            time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _take(path, file.fileno(), fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _take(path: Path, descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL):
            raise
        raise UserError(
            f"the file system of {path.parent} has no working flock ({error.strerror}), which keeps two programs from "
            "spoiling each other's files. Choose a folder on another, or mount it with locks (`-o flock` on Lustre)."
        ) from None
    return True
