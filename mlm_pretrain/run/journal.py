"""A JSONL file that only grows, except when a resume cuts its end off."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from mlm_pretrain.common import files
from mlm_pretrain.run.append_only import AppendOnlyFile

Line = dict[str, Any]

_BLOCK = 1 << 16


class Journal(AppendOnlyFile):
    """Other processes may read a journal at any time. A line that a crash has torn is passed over.

    The file is read, not mapped: if a resume cut the file meanwhile, a map would end another process in SIGBUS.
    """

    def append(self, *lines: Line) -> None:
        self.extend(b"".join(map(encode, lines)))

    def read(self, containing: str = "") -> list[Line]:
        return list(self.forwards(containing))

    def forwards(self, containing: str = "") -> Iterator[Line]:
        """Only the lines that have the text are parsed. A name cannot imitate a key, since its quotes are escaped."""
        wanted = containing.encode(errors="backslashreplace")
        blocks = (block for block in self.blocks() if wanted in block)
        return decode(text for block in blocks for text in block.split(b"\n") if wanted in text)

    def count(self, text: str) -> int:
        return sum(block.count(text.encode()) for block in self.blocks())

    def total(self, key: str) -> float:
        """The sum of a key's values, none of which is negative. Parsing each line would take ten times as long."""
        # The pattern does not begin with the quote, since `re` stops at each occurrence of its first character.
        value = re.compile(rf'{key}": (?<="{key}": )(?!0[,}}])(\d[\d.e+-]*)[,}}]'.encode())
        return sum(sum(map(float, value.findall(block))) for block in self.blocks())

    def backwards(self) -> Iterator[Line]:
        return (line for line, _ in self._from_the_end())

    def first(self) -> Line | None:
        with suppress(OSError, ValueError), self.path.open("rb") as file:
            return dict(json.loads(file.readline()))
        return None

    def blocks(self, end: int = sys.maxsize) -> Iterator[bytes]:
        """Runs of whole lines, up to the offset `end`, which lies between lines."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            while block := file.read(min(_BLOCK, end - file.tell())):
                if not block.endswith(b"\n") and not (block := block + file.readline()).endswith(b"\n"):
                    yield block[: block.rfind(b"\n") + 1]
                    return
                yield block

    def rewind(self, is_settled: Callable[[Line], bool], revise: Callable[[Line], Line | None]) -> None:
        """Revise, or drop, each line after the last that `is_settled`. Only those are parsed, however long the file.

        Lines that wait in memory for room on the disk are among them, and go on waiting.
        """
        with self._lock:
            self._take_back_torn_line()
            waiting = _lines_from_the_end([(0, bytes(self._unwritten))])
            end, kept = _revised(waiting, is_settled, revise)
            if not end and self.path.exists():
                self._replace_end(*_revised(self._from_the_end(), is_settled, revise))
            self._unwritten[end:] = kept

    def _take_back_torn_line(self) -> None:
        """A disk that fills up takes the start of a line, and leaves its end in memory."""
        if self._unwritten and self.path.exists():
            end = next((start + len(block) for start, block in self._blocks_from_the_end() if block), 0)
            with self.path.open("rb") as file:
                file.seek(end)
                torn = file.read()
            files.truncate(self.path, end)
            self._unwritten[:0] = torn

    def _replace_end(self, end: int, kept: bytes) -> None:
        with self.path.open("rb") as file:
            file.seek(end)
            if (tail := file.read(len(kept) + 1)) == kept:
                return
        if tail.startswith(kept):
            files.truncate(self.path, end + len(kept))
        else:
            files.replace(self.path, chain(self.blocks(end), [kept]))

    def _from_the_end(self) -> Iterator[tuple[Line, int]]:
        return _lines_from_the_end(self._blocks_from_the_end())

    def _blocks_from_the_end(self) -> Iterator[tuple[int, bytes]]:
        with suppress(FileNotFoundError), self.path.open("rb", buffering=0) as file:
            end, size = file.seek(0, os.SEEK_END), _BLOCK
            while end:
                start = max(0, end - size)
                data = os.pread(file.fileno(), end - start, start)
                first, last = data.find(b"\n") + 1 if start else 0, data.rfind(b"\n") + 1
                if start and first == last:  # The block is shorter than one line.
                    size *= 2
                else:
                    yield start + first, data[first:last]
                    end = start + first


def encode(line: Line) -> bytes:
    return json.dumps(line, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace") + b"\n"


def decode(texts: Iterable[bytes]) -> Iterator[Line]:
    for text in texts:
        try:
            line = json.loads(text.decode())
        except ValueError:
            continue
        if isinstance(line, dict):
            yield line


def _lines_from_the_end(blocks: Iterable[tuple[int, bytes]]) -> Iterator[tuple[Line, int]]:
    """Each line with the offset of its end."""
    for start, block in blocks:
        end = start + len(block)
        for text in reversed(block.split(b"\n")[:-1]):
            for line in decode([text]):
                yield line, end
            end -= len(text) + 1


def _revised(
    backwards: Iterable[tuple[Line, int]], is_settled: Callable[[Line], bool], revise: Callable[[Line], Line | None]
) -> tuple[int, bytes]:
    """Where the last settled line ends, or 0, and what is to follow it."""
    lines, end = [], 0
    for line, line_end in backwards:
        if is_settled(line):
            end = line_end
            break
        if revised := revise(line):
            lines.append(encode(revised))
    return end, b"".join(reversed(lines))
