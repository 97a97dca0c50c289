"""--held-out-file: keep a share of the documents out of the spool, and add them to a file instead."""

import fcntl
import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mlm_pretrain.common import UserError, files
from mlm_pretrain.formats.pairs import identity
from producer.cleaning.digests import DigestSet, digest
from producer.sources.reader import Passage

HELD_OUT = "held_out"
_SCOPE = ("held out", -1)  # Where the state lists what the held-out file has.
_FOREIGN = "{} is not a file of held-out documents. Give --held-out-file a new path."
_OPENING = b'{"text": "'


def is_held_out(text: str, share: float) -> bool:
    return is_within(digest(identity(text)), share)


def is_within(key: bytes, share: float) -> bool:
    return int.from_bytes(key[8:]) < share * 2**64


class HoldoutFile:
    """The file gets each document once. It is read at each start, so restarts and other producers do no harm."""

    def __init__(self, path: Path, share: float, db: sqlite3.Connection, is_fit: Callable[[str], bool]) -> None:
        self._path, self._share, self._seen, self._is_fit = path, share, DigestSet(db, *_SCOPE), is_fit
        db.execute("DELETE FROM seen WHERE source = ? AND pass = ?", _SCOPE)
        try:
            files.make_folder(path.parent)
            with self._locked() as file:
                file.seek(0)
                self._seen.save(digest(json.loads(line)["text"]) for line in file if line.strip())
        except (ValueError, LookupError, TypeError, AttributeError, IsADirectoryError, FileExistsError):
            raise UserError(_FOREIGN.format(path)) from None

    def hold_out(self, passages: Sequence[Passage]) -> list[str]:
        held = []
        for passage in passages:
            if is_held_out(passage.section.text, self._share):
                body = passage.section.body.strip()
                if digest(body) in self._seen or self._is_fit(body):
                    passage.fate, passage.notes[self._add] = HELD_OUT, body
                    held.append(body)
        return held

    def _add(self, texts: Sequence[str]) -> None:
        new = {key: text for text in texts if text and (key := digest(text)) not in self._seen}
        if new:
            with self._locked() as file:
                for text in new.values():
                    file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")
            files.sync(self._path)
            self._seen.save(new)

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        with self._path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - (1 << 18)))
            if last := file.read().rpartition(b"\n")[2]:
                self._mend(file, last, size)
            yield file

    def _mend(self, file: BinaryIO, last: bytes, size: int) -> None:
        """A crash can cut the last line short. Its document was not counted as done, so it comes again."""
        if not _OPENING.startswith(last[: len(_OPENING)]):
            raise UserError(_FOREIGN.format(self._path))
        try:
            json.loads(last)
        except ValueError:
            files.truncate(self._path, size - len(last))
        else:
            file.write(b"\n")
