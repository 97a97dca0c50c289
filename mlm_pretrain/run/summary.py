"""A long journal's summary, which stands for its first part, so that nobody has to read that part again.

It is a cache. The trainer writes it, and only of lines that a checkpoint has made final. One that is missing, or does
not fit its journal, is ignored: the answers are the same, and take longer.
"""

import io
import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mlm_pretrain.common import files, log
from mlm_pretrain.run.journal import Journal, Line, encode

_VERSION = 2
_WORTH_IT = 1 << 18  # new bytes in the journal
_SLOW = 1 << 26
_CHECKED = 1 << 12  # the last bytes of the part that it stands for


class Summary(NamedTuple):
    """Its file has a line of JSON, and then the body."""

    covers: int  # bytes of the journal
    sums: dict[str, float]
    body: BinaryIO  # at its start
    length: int  # of the body


class Summarized(Journal, ABC):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._summary_path = path.parent / ".summaries" / path.stem

    def summarize(self, is_final: Callable[[Line], bool]) -> None:
        """Up to the last line that `is_final`."""
        with self._summary() as old:
            if not self.path.exists() or self.path.stat().st_size - old.covers < _WORTH_IT:
                return
            end = next((end for line, end in self._from_the_end() if end <= old.covers or is_final(line)), 0)
            if end - old.covers < _WORTH_IT:
                return
            if end - old.covers > _SLOW:
                log.info("summarizing %s, which is done once", self.path)
            sums, length, body = self._extended(old, end)
            head = {"version": _VERSION, "covers": end, "check": self._check(end), "sums": sums, "length": length}
            files.make_folder(self._summary_path.parent)
            files.replace(self._summary_path, chain([encode(head)], body))

    @abstractmethod
    def _extended(self, old: Summary, end: int) -> tuple[dict[str, float], int, Iterable[bytes]]:
        """The sums, the length and the body of a summary that goes on from `old` to `end`."""

    @contextmanager
    def _summary(self) -> Iterator[Summary]:
        with ExitStack() as stack:
            summary = Summary(0, {}, io.BytesIO(), 0)
            with suppress(OSError, ValueError, KeyError, TypeError):
                file = stack.enter_context(self._summary_path.open("rb"))
                head, start = json.loads(file.readline()), file.tell()
                is_whole = head["version"] == _VERSION and file.seek(0, io.SEEK_END) == start + head["length"]
                if is_whole and head["check"] == self._check(head["covers"]):
                    file.seek(start)
                    summary = Summary(head["covers"], head["sums"], file, head["length"])
            yield summary

    def _check(self, end: int) -> int:
        """It tells if a program that knows of no summary, such as an earlier release, has changed the journal."""
        with self.path.open("rb", buffering=0) as file:
            start = file.seek(max(0, end - _CHECKED))
            return zlib.crc32(file.read(end - start))

    def _before_changing(self, offset: int) -> None:
        with self._summary() as summary:
            is_outdated = offset < summary.covers
        if is_outdated:
            files.remove(self._summary_path)
            files.sync(self._summary_path.parent)
