"""A JSONL file that only grows, except when a resume cuts its end off."""

import json
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlm_pretrain.common import files

Line = dict[str, Any]


class Journal:
    """Safe to share between threads. While the disk is full, lines wait in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten = bytearray()
        self._lock = threading.Lock()

    def append(self, line: Line) -> None:
        with self._lock:
            self._unwritten += _encode(line)
            try:
                self._write()
            except OSError as error:
                if not files.is_disk_full(error):
                    raise

    def sync(self) -> None:
        """Make every line so far durable, or raise."""
        with self._lock:
            if not self._unwritten and not self.path.exists():
                return
            self._write()
        files.sync(self.path)

    def mentions(self, text: str) -> bool:
        with self._lock, self._mapped() as data:
            return data.find(text.encode()) >= 0 or text.encode() in self._unwritten

    def rewind(self, is_settled: Callable[[Line], bool], revise: Callable[[Line], Line | None]) -> None:
        """Revise, or drop, each line after the last that `is_settled`. Only those are read, however long the file."""
        with self._lock:
            kept = b""
            with self._mapped() as data:
                end = 0
                for line, line_end in _backwards(data):
                    if is_settled(line):
                        end = line_end
                        break
                    kept = (_encode(revised) if (revised := revise(line)) else b"") + kept
                tail = data[end:]
                rewritten = None if tail.startswith(kept) else data[:end] + kept
            if rewritten is not None:
                files.replace(self.path, rewritten)
            elif tail != kept:
                files.truncate(self.path, end + len(kept))

    def backwards(self) -> Iterator[Line]:
        """The whole lines, from the newest."""
        with self._mapped() as data:
            yield from (line for line, _ in _backwards(data))

    def _write(self) -> None:
        with self.path.open("ab", buffering=0) as file:
            while self._unwritten:
                del self._unwritten[: os.write(file.fileno(), self._unwritten)]

    @contextmanager
    def _mapped(self) -> Iterator[mmap.mmap | bytes]:
        if not self.path.exists() or not self.path.stat().st_size:
            yield b""
            return
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data


def _encode(line: Line) -> bytes:
    return json.dumps(line, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace") + b"\n"


def _backwards(data: mmap.mmap | bytes) -> Iterator[tuple[Line, int]]:
    """Each line with the offset of its end, passing over any that a crash has torn."""
    end = data.rfind(b"\n") + 1
    while end:
        start = data.rfind(b"\n", 0, end - 1) + 1
        try:
            line = json.loads(data[start:end])
        except ValueError:
            line = None
        if isinstance(line, dict):
            yield line, end
        end = start
