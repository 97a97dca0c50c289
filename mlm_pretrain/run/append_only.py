"""A file that is only added to."""

import os
import threading
from pathlib import Path

from mlm_pretrain.common import files


class AppendOnlyFile:
    """A file that threads may share. Up to `buffered` bytes wait in memory, and while the disk is full, all do."""

    def __init__(self, path: Path, buffered: int = 0) -> None:
        self.path, self._buffered = path, buffered
        self._unwritten = bytearray()
        self._lock = threading.Lock()

    def extend(self, data: bytes) -> None:
        with self._lock:
            self._unwritten += data
            try:
                if len(self._unwritten) > self._buffered:
                    self._write()
            except OSError as error:
                if not files.is_disk_full(error):
                    raise

    def sync(self) -> None:
        """Make all so far durable, or raise."""
        with self._lock:
            if self._unwritten:
                self._write()
        if self.path.exists():
            files.sync(self.path)

    def _write(self) -> None:
        with self.path.open("ab", buffering=0) as file:
            while self._unwritten:
                del self._unwritten[: os.write(file.fileno(), self._unwritten)]
