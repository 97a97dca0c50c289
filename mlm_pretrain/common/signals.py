"""Turn SIGTERM and Ctrl-C into a request to stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mlm_pretrain.common import log

SAME_REQUEST_SECONDS = 1.0  # One Ctrl-C arrives twice: from the terminal, and passed on by a parent.


def stop_signals() -> list[signal.Signals]:
    """A closed terminal stops the program too, unless `nohup` said otherwise."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, *hangup]


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second signal ends the process at once."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return
    # A thread does the work, since a Python handler would not run until a long call into torch returned.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    previous_writer = signal.set_wakeup_fd(writer)
    previous = {number: signal.signal(number, lambda *_: None) for number in stop_signals()}
    threading.Thread(target=_listen, args=(reader, set(previous), stop), name="signals", daemon=True).start()
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous_writer)
        os.close(writer)


def _listen(reader: int, numbers: set[int], stop: threading.Event) -> None:
    first = None
    with open(reader, "rb", buffering=0) as pipe:
        while received := pipe.read(1):
            if received[0] not in numbers:
                continue
            if first is None:
                first = time.monotonic()
                stop.set()
                log.info("%s: stopping cleanly. A second signal exits at once.", signal.Signals(received[0]).name)
            elif time.monotonic() - first > SAME_REQUEST_SECONDS:
                os._exit(128 + received[0])
