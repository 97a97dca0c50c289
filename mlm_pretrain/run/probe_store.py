"""How the divergence monitor's probe is stored.

Its records decode to the user's text, and a checkpoint gets copied and uploaded. So they lie beside the replay buffer,
the run's other trained text, and a checkpoint has only their SHA-256.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlm_pretrain.common import files, log
from mlm_pretrain.run import checksums
from mlm_pretrain.run.folder import RunFolder

State = dict[str, Any]

FILE = "trainer/probe.json"  # in a checkpoint
RECORDS, _DIGEST = "records", "records_sha256"


def store(run: RunFolder, state: State) -> bytes:
    """Put the records on the disk, and return what the checkpoint keeps."""
    kept = dict(state)
    if RECORDS in kept:
        data = json.dumps(kept.pop(RECORDS)).encode()
        digest = kept[_DIGEST] = hashlib.sha256(data).hexdigest()
        if not _read_records(run, digest):
            files.make_folder(run.replay)
            files.replace(_path(run, digest), data)
    return json.dumps(kept).encode()


def kept_in(checkpoint: Path) -> State:
    try:
        return dict(json.loads((checkpoint / FILE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def load(checkpoint: Path) -> State:
    """The monitor's state with the probe's records, unless those have been removed from the run."""
    run, state = RunFolder(checkpoint.parents[1]), kept_in(checkpoint)
    if digest := state.pop(_DIGEST, None):
        if data := _read_records(run, digest):
            state[RECORDS] = json.loads(data)
        else:
            log.info("the probe's records are no longer in %s, so it takes new ones", run.replay)
    return state


def prune(run: RunFolder, checkpoints: Sequence[Path]) -> None:
    """Remove the records that none of the checkpoints needs, and what a crash left of any."""
    needed = {_path(run, state[_DIGEST]) for state in map(kept_in, checkpoints) if _DIGEST in state}
    for path in sorted(set(run.replay.glob("*probe-*")) - needed):
        files.remove(path)


def move_records_out(run: RunFolder, checkpoint: Path) -> None:
    """The second release kept the records in the checkpoint, which matches its checksums throughout the move."""
    if not (path := checkpoint / FILE).exists():
        return
    try:
        digests = checksums.read(checkpoint)
    except (FileNotFoundError, ValueError):
        digests = {}
    if not digests or digests.get(FILE) not in (None, checksums.sha256(path)):
        files.remove(path)  # The checkpoint is damaged, and stays so.
    elif RECORDS in (state := kept_in(checkpoint)) or FILE not in digests:
        without_records = store(run, state)
        digests.pop(FILE, None)
        files.replace(checkpoint / checksums.FILE, checksums.listing(digests))
        files.replace(path, without_records)
        files.replace(checkpoint / checksums.FILE, checksums.listing(digests | {FILE: checksums.sha256(path)}))


def _path(run: RunFolder, digest: str) -> Path:
    return run.replay / f"probe-{digest[:16]}.json"


def _read_records(run: RunFolder, digest: str) -> bytes | None:
    with suppress(FileNotFoundError):
        if hashlib.sha256(data := files.with_retries(_path(run, digest).read_bytes)).hexdigest() == digest:
            return data
    return None
