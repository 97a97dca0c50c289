"""--notify: tell somebody, through their own command, without ever waiting for it while training."""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from mlm_pretrain.common import UserError, cause_of, files, log
from mlm_pretrain.monitoring.activity import Diverged
from mlm_pretrain.run.folder import RunFolder

Event = Literal["quarantined", "went-back", "diverged", "disk-full", "stalled", "crashed", "stopped", "finished"]

_TIMEOUT_SECONDS, _PARTING_SECONDS = 120.0, 10.0
_MOST_AT_ONCE = 32  # A flood of junk must not become a flood of processes.


class Notifier:
    """Runs the command of --notify for each event. Any thread may use it."""

    def __init__(self, command: str | None, run: RunFolder) -> None:
        self._command, self._run = command, run
        self._threads: list[threading.Thread] = []

    def send(self, event: Event, message: str, **details: object) -> None:
        if not self._command:
            return
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if event == "quarantined" and len(self._threads) >= _MOST_AT_ONCE:
            log.warning("--notify is still busy with %d events, so it is not told of this one", _MOST_AT_ONCE)
            return
        line = {"event": event, "run": str(self._run.path), "time": round(time.time(), 3), "message": message} | details
        arguments = self._command, event, json.dumps(line).encode() + b"\n"
        self._threads.append(thread := threading.Thread(target=_tell, args=arguments, name="notify", daemon=True))
        thread.start()

    @contextmanager
    def telling_of_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, UserError) or files.is_disk_full(error):
                self.send("diverged" if isinstance(error, Diverged) else "stopped", str(error), error=True)
            elif not self._run.has_supervisor():  # A supervisor reports every crash itself.
                self.send("crashed", f"The trainer crashed: {type(error).__name__}: {cause_of(error)}")
            raise

    def close(self) -> None:
        """Give the last commands a moment. Any that take longer go on without us."""
        deadline = time.monotonic() + _PARTING_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))


def _tell(command: str, event: Event, line: bytes) -> None:
    try:
        with subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, start_new_session=True) as process:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(line, _TIMEOUT_SECONDS)
            if (status := process.returncode) is None:
                os.killpg(process.pid, signal.SIGKILL)
        problem = f"it took over {_TIMEOUT_SECONDS:g} s" if status is None else status and f"it exited with {status}"
    except OSError as error:
        problem = str(error)
    if problem:
        log.warning("--notify failed on the event %r: %s", event, problem)
