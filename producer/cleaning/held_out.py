"""Which documents reach the spool: not another producer's, not held out, not seen before.

Each choice follows from a digest of the text, so copies of a document share their fate wherever they stand.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mlm_pretrain.common import files
from mlm_pretrain.common.errors import UserError
from producer.publishing.state import State

_SCOPE = ("held out", -1)  # Where the state lists what the held-out file has.
_OPENING = b'{"text": "'


def digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def is_in_part(key: bytes, number: int, parts: int) -> bool:
    return int.from_bytes(key[:8]) % parts == number - 1


def is_held_out(key: bytes, share: float) -> bool:
    return int.from_bytes(key[8:]) < share * 2**64


class HeldOutFile:
    """Gains each document once. The file itself says which it has, so restarts and other producers do no harm."""

    def __init__(self, path: Path, state: State) -> None:
        self._path, self._state = path, state
        state.forget_pass(*_SCOPE)
        try:
            files.make_folder(path.parent)
            with self._locked() as file:
                file.seek(0)
                state.add_seen(*_SCOPE, (digest(json.loads(line)["text"]) for line in file if line.strip()))
        except (ValueError, LookupError, TypeError, AttributeError, IsADirectoryError, FileExistsError):
            raise UserError(f"{path} is not a file of held-out documents. Give --held-out-file a new path.") from None

    def add(self, texts: Sequence[str]) -> None:
        new = {key: text for text in texts if not self._state.has_seen(*_SCOPE, key := digest(text))}
        if new:
            with self._locked() as file:
                file.writelines(
                    json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n" for text in new.values()
                )
            files.sync(self._path)
            self._state.add_seen(*_SCOPE, new)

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
            raise UserError(f"{self._path} is not a file of held-out documents. Give --held-out-file a new path.")
        try:
            json.loads(last)
        except ValueError:
            files.truncate(self._path, size - len(last))
        else:
            file.write(b"\n")
