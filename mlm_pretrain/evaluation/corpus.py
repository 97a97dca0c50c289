"""The records of text or shards that a flag names, and that do not come through the spool."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from mlm_pretrain.common import REFUSED, BadShard, UserError, log
from mlm_pretrain.models.model import Model
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.spool.reader import Shard, StoredRecord


def read_corpus(
    flag: str, path: Path, model: Model, max_length: int, spool: Path | None, scratch_in: Path | None = None
) -> Iterator[StoredRecord]:
    """Text is cut into records of `max_length`, or what the model can take."""
    stems = find_stems(path)
    if spool and any(stem.parent.resolve() == spool.resolve() for stem in stems):
        raise UserError(f"{flag} {path} is in the spool, so it would be trained and deleted. Move it out.")
    with tempfile.TemporaryDirectory(dir=scratch_in) as scratch:
        for stem in stems or _produce(flag, path, Path(scratch), model, min(max_length, model.max_length)):
            try:
                with closing(Shard(stem, model.expected)) as shard:
                    shard.check()
                    yield from (shard[index] for index in range(len(shard)))
            except BadShard as error:
                raise UserError(f"{stem}: {error}") from None


def _produce(flag: str, text: Path, scratch: Path, model: Model, max_length: int) -> list[Path]:
    for name, data in model.tokenizer.files().items():
        (scratch / name).write_bytes(data)
    flags = {"spool": scratch / "spool", "tokenizer": scratch, "max-length": max_length, "mask": "none"}
    flags |= {"objective": model.objective.name, "max-ready": sys.maxsize, "workers": 1}
    command = [sys.executable, "-P", "-m", "producer", *(f"--{key}={value}" for key, value in flags.items())]
    # In a session of its own: a Ctrl-C that cut it short would leave a part of the set.
    done = subprocess.run([*command, text.absolute()], capture_output=True, text=True, start_new_session=True)
    if done.returncode == REFUSED:
        reason = done.stderr.rpartition("error: ")[2].strip()
        use = "evaluated on" if flag == "--eval-data" else f"used as {flag}"
        raise UserError(f"{text} cannot be {use}: {reason} (To use mlm-produce's flags, make shards first.)")
    if done.returncode:
        raise RuntimeError(f"the producer failed on {text}:\n{done.stderr}")
    for line in done.stderr.splitlines():
        if warning := line.partition(" warning: ")[2]:
            log.warning(warning)
    return find_stems(scratch / "spool")
