"""The records of text or shards that a flag names, and that do not come through the spool."""

import errno
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mlm_pretrain.common import BadShard, UserError, files
from mlm_pretrain.inputs.producer_process import ProducerProcess
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.spool.reader import Cancelled, Shard
from mlm_pretrain.text.records import Expected, StoredRecord
from mlm_pretrain.text.tokenizer import Tokenizer

# All of the text counts, so none is cleaned away or held out. The shards are only for this process to read.
_ALL_OF_IT = {"clean": False, "held_out": 0, "mask": "none", "workers": 1}
_PACKED = {"document": "paragraph", "whole_texts": False}
_NO_PAUSES = {"max_ready": sys.maxsize, "min_free_gigabytes": 0}


@dataclass(frozen=True)
class CorpusReader:
    """Text is cut into records of `max_length`, or what the model can take. It raises Cancelled once `stopping()`."""

    tokenizer: Tokenizer
    expected: Expected
    max_length: int
    spool: Path | None = None
    stopping: Callable[[], bool] = lambda: False
    packed: bool = False  # as the releases cut text: by paragraph, with one sequence a record
    pair_fields: str | None = None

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
                    with closing(Shard(stem, self.expected)) as shard:
                        shard.check(self.stopping)
                        yield from (shard[index] for index in range(len(shard)))
                except BadShard as error:
                    raise UserError(f"{stem}: {error}") from None

    def _produce(self, flag: str, text: Path, scratch: Path) -> list[Path]:
        settings = {
            "inputs": (text.absolute(),),
            "spool": scratch / "spool",
            "objective": self.expected.objective,
            "max_length": min(self.max_length, self.expected.max_length),
            "pair_fields": self.pair_fields,
            **_ALL_OF_IT,
            **(_PACKED if self.packed else {}),
            **_NO_PAUSES,
        }
        with closing(ProducerProcess(settings, self.tokenizer, scratch / "tokenizer", logging.WARNING)) as producer:
            while producer.is_running(wait_seconds=0.2) and not producer.obstacle:
                if self.stopping():
                    raise Cancelled
        if producer.obstacle:  # The producer would wait for ever on a full disk.
            raise OSError(errno.ENOSPC, "no room")
        if isinstance(failure := producer.failure, UserError):
            use = "evaluated on" if flag == "--eval-data" else f"used as {flag}"
            raise UserError(f"{text} cannot be {use}: {failure} (To use mlm-produce's flags, make shards first.)")
        if failure:
            raise failure
        return find_stems(scratch / "spool")
