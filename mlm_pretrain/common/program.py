"""What both programs print, and the status that they exit with."""

import errno
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from tqdm import tqdm

from mlm_pretrain.common import files, log
from mlm_pretrain.common.errors import CRASHED, INTERRUPTED, REFUSED, UserError

_WRONG_PATH = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG}


class _Handler(logging.Handler):
    """Dated lines on standard error, printed above the progress bar if there is one."""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        date = logging.Formatter().formatTime(record, "%Y-%m-%d %H:%M:%S")
        with suppress(OSError):  # A full disk or a closed terminal must not end the run.
            tqdm.write(f"{date} {level}{self.format(record)}", file=sys.stderr, nolock=not sys.stderr.isatty())


def set_up_log() -> None:
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)


def run_program(command: Callable[[], int | None]) -> int:
    """Run `command` with logging set up, and turn its outcome into an exit status."""
    set_up_log()
    try:
        status = command() or 0
        sys.stdout.flush()
    except UserError as error:
        return refuse(str(error))
    except BrokenPipeError:  # As in `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CRASHED
    except OSError as error:
        if files.is_disk_full(error):
            return refuse(f"{error.filename or 'cannot write'}: {error.strerror}. Free some space, and run it again.")
        if error.errno in _WRONG_PATH and error.filename:
            return refuse(f"{error.filename}: {error.strerror}. Correct that, or choose another path.")
        raise
    except KeyboardInterrupt:
        return INTERRUPTED
    return status


def refuse(message: str) -> int:
    with suppress(OSError):
        print(f"error: {message}", file=sys.stderr)
    return REFUSED
