"""The ledger, `shards.jsonl`: a line for each shard that was trained or quarantined."""

import json
import re
import zlib
from array import array
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import numpy as np

from mlm_pretrain.run.journal import Journal, Line

_SHA256 = re.compile(rb'"sha256": "([^"]*)"')


class Ledger(Journal):
    """Every shard's content is looked up in it. Four bytes of memory a shard spare new content a read of the file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        known = (sha256 for block in self.blocks() for sha256 in _SHA256.findall(block))
        self._checksums = array("I", map(zlib.crc32, known))

    def append(self, *lines: Line) -> None:
        with self._lock:
            self._checksums.extend(zlib.crc32(line["sha256"].encode()) for line in lines if "sha256" in line)
        super().append(*lines)

    def having(self, key: str, value: str) -> list[Line]:
        return self.read(_entry(key, value))

    def with_content(self, sha256: str) -> list[Line]:
        with self._lock:
            may_be_known = zlib.crc32(sha256.encode()) in np.asarray(self._checksums)
        return self.having("sha256", sha256) if may_be_known else []

    def has_quarantine(self, identity: str) -> bool:
        """Also if its line waits in memory for room on the disk."""
        with self._lock:
            return _entry("id", identity).encode() in self._unwritten or bool(self.having("id", identity))


def trained_after(step: int, ledger: Journal) -> Iterator[Line]:
    """The lines of the shards that retired after the step, from the newest."""
    trained = (line for line in ledger.backwards() if line["outcome"] == "trained")
    return takewhile(lambda line: line["last_step"] > step, trained)


def _entry(key: str, value: str) -> str:
    return f'"{key}": {json.dumps(value, ensure_ascii=False)}'
