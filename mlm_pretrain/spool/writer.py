"""Write a shard, and publish it."""

import hashlib
import os
import pickle
from collections.abc import Mapping
from pathlib import Path

from mlm_pretrain.common import files
from mlm_pretrain.spool.format import BACKUP, DATA, FORMAT_VERSION, INDEX, MANIFEST, PARTS, part

_BLOCK = 512


def encode(record: Mapping[str, list[int]]) -> bytes:
    """A record as it is stored. Plain lists in protocol 4 load on any Python that runs the stock trainer."""
    return pickle.dumps(record, protocol=4)


class ShardWriter:
    """Writes what a `dbm.dumb` shelve would, without opening two files for each record as that module does."""

    def __init__(self, stem: Path) -> None:
        self.stem = stem
        self.records = 0
        self.size = 0
        self._data = part(stem, DATA).open("w+b")
        self._index = bytearray()
        self._checksum = hashlib.sha256()

    def add(self, encoded: bytes) -> None:
        """Append a record that `encode` made."""
        gap = bytes(-self.size % _BLOCK)
        self._index += b"'%d', (%d, %d)\n" % (self.records, self.size + len(gap), len(encoded))
        self._data.write(gap + encoded)
        self._checksum.update(gap + encoded)
        self.records += 1
        self.size += len(gap) + len(encoded)

    def read(self, offset: int, size: int) -> bytes:
        self._data.flush()
        return os.pread(self._data.fileno(), size, offset)

    def finish(self, **described: object) -> None:
        """Write the index and the manifest, which also has what is `described`, and make all four files durable."""
        self.close()
        files.sync(part(self.stem, DATA))
        for suffix in (INDEX, BACKUP):
            files.write(part(self.stem, suffix), bytes(self._index))
        sizes = {DATA: self.size, INDEX: len(self._index)}
        checksums = {DATA: self._checksum.hexdigest(), INDEX: hashlib.sha256(self._index).hexdigest()}
        values = {"filename": self.stem.name, "format_version": FORMAT_VERSION, "samples_num": self.records}
        values |= {**described, "sizes": sizes, "sha256": checksums}
        files.write(part(self.stem, MANIFEST), files.to_json(values))
        files.sync(self.stem.parent)

    def close(self) -> None:
        self._data.close()


def publish(stem: Path, target: Path) -> None:
    """Move a shard's files to the stem `target`. Called again after a crash, it moves those that are left."""
    # Manifest last: its arrival is what makes the shard ready.
    for suffix in (*PARTS, MANIFEST):
        if os.path.lexists(part(stem, suffix)):
            files.rename(part(stem, suffix), part(target, suffix))
