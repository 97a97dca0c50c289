"""What both programs print, and the status that they exit with."""

import errno
import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from numbers import Number
from typing import TextIO

from tqdm import tqdm

from mlm_pretrain.common import files, log
from mlm_pretrain.common.errors import CRASHED, INTERRUPTED, REFUSED, UserError
from mlm_pretrain.common.formatting import lines, printable

_WRONG_PATH = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG}


class _Formatter(logging.Formatter):
    """Only a format string and `formatting.lines` can end a line. Whatever else is unprintable is escaped."""

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        message = _text_of(record.msg)
        if record.args:
            arguments = tuple(one if isinstance(one, Number) else _Escaped(one) for one in record.args)
            message = lines(str(record.msg).split("\n")) % arguments
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level}{message}"


class _Escaped:
    """An argument for `%s` or `%r`."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __str__(self) -> str:
        return _text_of(self._value)

    def __repr__(self) -> str:
        return printable(repr(self._value))


def _text_of(value: object) -> str:
    message = value.args[0] if isinstance(value, UserError) else value
    return printable(message if isinstance(message, str) else str(message))


class _Handler(logging.Handler):
    """Standard error, above the progress bar if there is one."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A full disk or a closed terminal must not end the run.
            tqdm.write(_Formatter().format(record), file=sys.stderr, nolock=not sys.stderr.isatty())


def show(text: str, file: TextIO | None = None) -> None:
    """`print`, for what a command says. That may have a name in it, which may not fit the locale either."""
    encoding = (file or sys.stdout).encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=file)


def set_up_log() -> None:
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Its objects are many and last. The collector would take a second to go over them, now and again at the exit."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def refuse(message: str | UserError) -> int:
    with suppress(OSError):
        print(f"error: {_text_of(message)}", file=sys.stderr)
    return REFUSED


def run_program(command: Callable[[], int | None], refuse: Callable[[str | UserError], int] = refuse) -> int:
    """Run `command` with logging set up, and turn its outcome into an exit status."""
    set_up_log()
    try:
        status = command() or 0
        sys.stdout.flush()
    except UserError as error:
        return refuse(error)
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
