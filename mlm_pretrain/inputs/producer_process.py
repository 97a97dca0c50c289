"""The producer as a child process, which ends when its parent does. producer/child.py is the other end."""

import json
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError, files, log
from mlm_pretrain.config.parsing import as_flags
from mlm_pretrain.text.tokenizer import Tokenizer

_TRACEBACK_BYTES = 10_000


class ProducerProcess:
    """The child gets a copy of `tokenizer` in `folder`. What it logs at `level` or above goes into our log."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: Tokenizer, folder: Path, level: int) -> None:
        files.remove(folder)
        files.make_folder(folder)
        for name, data in tokenizer.files().items():
            (folder / name).write_bytes(data)
        lowercase = "auto" if tokenizer.lowercase else False
        given = {name: value for name, value in settings.items() if value not in (None, ())}
        flags = as_flags({"model": folder, "tokenizer": folder, "lowercase": lowercase, **given})
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "producer.child", *flags],
                stdout=theirs.fileno(),
                stderr=theirs.fileno(),
                start_new_session=True,  # Ctrl-C is for the parent to heed.
                close_fds=False,  # An input may be a pipe that the shell has opened.
            )
        self.summary: dict[str, Any] = {}  # as `mlm-produce --json` prints it
        self.failure: Exception | None = None
        self.obstacle: dict[str, str] = {}  # the `kind` and `message` of what it has paused for
        self._is_closing = False
        self._listener = threading.Thread(target=self._listen, args=[level], name="producer", daemon=True)
        self._listener.start()

    def is_running(self, wait_seconds: float = 0) -> bool:
        self._listener.join(wait_seconds)
        return self._listener.is_alive()

    def close(self) -> None:
        """Ask it to stop, and wait until it has."""
        self._is_closing = True
        self._process.terminate()
        self._listener.join()
        self._socket.close()

    def _listen(self, level: int) -> None:
        stray = b""
        with self._socket.makefile("rb") as lines:
            for line in lines:
                match _event(line):
                    case {"summary": summary}:
                        self.summary = summary
                    case {"error": message}:
                        self.failure = UserError(message)
                    case {"level": said_at, "message": message, "obstacle": kind}:
                        if not self._is_closing:  # What the child says as it stops would mislead in our log.
                            if said_at >= level:
                                log.log(said_at, "%s", message)
                            self.obstacle = {"kind": kind, "message": message} if kind else {}
                    case _ if line.strip():
                        stray = (stray + line)[-_TRACEBACK_BYTES:]
        if (status := self._process.wait()) and not self.failure:
            self.failure = RuntimeError(f"the producer ended with status {status}\n{stray.decode(errors='replace')}")


def _event(line: bytes) -> object:
    try:
        return json.loads(line)
    except ValueError:  # A traceback, or a library's warning.
        return None
