"""A JSONL file that only grows, except when a resume cuts its end off."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from mlm_pretrain.common import files
from mlm_pretrain.run.growing import GrowingFile

Line = dict[str, Any]

_BLOCK = 1 << 16


class Journal(GrowingFile):
    """Other processes may read it at any time."""

    def append(self, *lines: Line) -> None:
        self.extend(b"".join(map(_encode, lines)))

    def mentions(self, text: str) -> bool:
        with self._lock:
            return text.encode() in self._unwritten or self.count(text) > 0

    def count(self, text: str) -> int:
        """How often the file has `text`. Nothing is parsed."""
        return sum(block.count(text.encode()) for _, block in self._blocks())

    def backwards(self, containing: str = "") -> Iterator[Line]:
        """The whole lines, from the newest."""
        return (line for line, _ in self._lines(containing.encode()))

    def read(self, containing: str = "") -> list[Line]:
        return [*self.backwards(containing)][::-1]

    def first(self) -> Line | None:
        with suppress(OSError, ValueError), self.path.open("rb") as file:
            return dict(json.loads(file.readline()))
        return None

    def rewind(self, is_settled: Callable[[Line], bool], revise: Callable[[Line], Line | None]) -> None:
        """Revise, or drop, each line after the last that `is_settled`. Only those are read, however long the file."""
        if not self.path.exists():
            return
        with self._lock, self.path.open("rb") as file:
            lines, end = [], 0
            for line, line_end in self._lines():
                if is_settled(line):
                    end = line_end
                    break
                lines.append(_encode(revised) if (revised := revise(line)) else b"")
            kept = b"".join(reversed(lines))
            file.seek(end)
            if not (tail := file.read()).startswith(kept):
                files.replace(self.path, self.path.read_bytes()[:end] + kept)
            elif tail != kept:
                files.truncate(self.path, end + len(kept))

    def _lines(self, containing: bytes = b"") -> Iterator[tuple[Line, int]]:
        """From the newest, each with the offset of its end. Any that a crash has torn is passed over."""
        for start, block in self._blocks():
            end = start + len(block)
            for text in reversed(block.split(b"\n")[:-1]):
                try:
                    line = json.loads(text.decode()) if containing in text else None
                except ValueError:
                    line = None
                if isinstance(line, dict):
                    yield line, end
                end -= len(text) + 1

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        """Runs of whole lines with their offsets, from the end.

        They are read, not mapped: if a resume cut the file meanwhile, a map would end another process in SIGBUS.
        """
        with suppress(FileNotFoundError), self.path.open("rb", buffering=0) as file:
            end, size = file.seek(0, os.SEEK_END), _BLOCK
            while end:
                start = max(0, end - size)
                data = os.pread(file.fileno(), end - start, start)
                first, last = data.find(b"\n") + 1 if start else 0, data.rfind(b"\n") + 1
                if start and first == last:  # No line is whole in it.
                    size *= 2
                else:
                    yield start + first, data[first:last]
                    end = start + first


def _encode(line: Line) -> bytes:
    return json.dumps(line, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace") + b"\n"
