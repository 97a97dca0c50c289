"""The records of text or shards that a flag names, and that do not come through the spool."""

import errno
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

from mlm_pretrain.common import REFUSED, BadShard, UserError, files, log
from mlm_pretrain.models.model import Model
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.spool.reader import Cancelled, Shard, StoredRecord

# The producer, which ends when its standard input does, and so with us, however we end.
_PRODUCER = """
import os, runpy, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
runpy.run_module("producer", run_name="__main__")
"""
_NO_ROOM = (b"paused: the disk is full", b"Free some space")  # in its log


@dataclass(frozen=True)
class CorpusReader:
    """Text is cut into records of `max_length`, or what the model can take. It raises Cancelled once `stopping()`."""

    model: Model
    max_length: int
    spool: Path | None = None
    stopping: Callable[[], bool] = lambda: False

    def read(self, flag: str, path: Path, scratch_in: Path | None = None) -> Iterator[StoredRecord]:
        stems = find_stems(path)
        if self.spool and any(stem.parent.resolve() == self.spool.resolve() for stem in stems):
            raise UserError(f"{flag} {path} is in the spool, so it would be trained and deleted. Move it out.")
        with tempfile.TemporaryDirectory(dir=scratch_in, ignore_cleanup_errors=True) as scratch:
            try:
                stems = stems or self._produce(flag, path, Path(scratch))
            except OSError as error:
                if not files.is_disk_full(error):
                    raise
                other = "" if scratch_in else ", set TMPDIR to a folder with more"
                raise UserError(
                    f"{Path(scratch).parent} has no room for the tokens of {flag} {path}. "
                    f"Free some space there{other}, or give less text."
                ) from None
            for stem in stems:
                try:
                    with closing(Shard(stem, self.model.expected)) as shard:
                        shard.check(self.stopping)
                        yield from (shard[index] for index in range(len(shard)))
                except BadShard as error:
                    raise UserError(f"{stem}: {error}") from None

    def _produce(self, flag: str, text: Path, scratch: Path) -> list[Path]:
        for name, data in self.model.tokenizer.files().items():
            (scratch / name).write_bytes(data)
        flags: dict[str, object] = {"spool": scratch / "spool", "tokenizer": scratch, "mask": "none", "workers": 1}
        flags |= {"max-length": min(self.max_length, self.model.max_length), "max-ready": sys.maxsize}
        flags |= {"objective": self.model.objective.name}
        status, said = self._run([*(f"--{key}={value}" for key, value in flags.items()), str(text.absolute())])
        if status == REFUSED:
            reason = said.rpartition("error: ")[2].strip()
            use = "evaluated on" if flag == "--eval-data" else f"used as {flag}"
            raise UserError(f"{text} cannot be {use}: {reason} (To use mlm-produce's flags, make shards first.)")
        if status:
            raise RuntimeError(f"the producer failed on {text}:\n{said}")
        for line in said.splitlines():
            if warning := line.partition(" warning: ")[2]:
                log.warning(warning)
        return find_stems(scratch / "spool")

    def _run(self, arguments: list[str]) -> tuple[int, str]:
        """The producer's exit status and its log. Left to itself, it would wait out a full disk."""
        command, (theirs, ours) = [sys.executable, "-P", "-c", _PRODUCER, *arguments], socket.socketpair()
        # In a session of its own: a Ctrl-C that cut it short would leave a part of the set.
        producer = subprocess.Popen(command, stdin=theirs.fileno(), stdout=DEVNULL, stderr=PIPE, start_new_session=True)
        with producer, theirs, ours:
            while not self.stopping():
                try:
                    said = producer.communicate(timeout=0.2)[1]
                except subprocess.TimeoutExpired as unfinished:
                    said = unfinished.stderr or b""
                if any(words in said for words in _NO_ROOM):
                    raise OSError(errno.ENOSPC, "no room")
                if producer.returncode is not None:
                    return producer.returncode, said.decode(errors="replace")
        raise Cancelled
