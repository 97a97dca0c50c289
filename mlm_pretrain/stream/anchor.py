"""--anchor: general text for every step. The run keeps a sample of it, so that a start need not read it again."""

import hashlib
import itertools
from contextlib import suppress
from pathlib import Path

import numpy as np

from mlm_pretrain.common import UserError, counted, files, log
from mlm_pretrain.inputs.corpus import CorpusReader
from mlm_pretrain.run.folder import read_json, write_json
from mlm_pretrain.run.progress import BufferExtent
from mlm_pretrain.spool.format import MANIFEST, part
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.stream.replay_buffer import ReplayBuffer, prune

_SOURCE = "source.json"  # written last, so its presence means that the sample is whole


def load_anchor(path: Path, folder: Path, reader: CorpusReader) -> ReplayBuffer:
    """The sample in `folder`, which is made anew unless it is whole and `path` is as it was, or is gone."""
    if path.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"--anchor {path} is in {folder}, where the run keeps its own copy. Move it elsewhere.")
    wanted = {"path": str(path.resolve()), "model": list(reader.expected), "max_length": reader.max_length}
    signature = _signature(path)
    with suppress(UserError, KeyError, TypeError, ValueError):  # A sample that is faulty in any way is made again.
        stored = read_json(folder / _SOURCE) or {}
        if wanted.items() <= stored.items() and signature in (None, stored["signature"]):
            kept = ReplayBuffer(folder, BufferExtent.from_json(stored["extent"]))
            if len(kept) == stored["records"] or (len(kept) and not signature):
                if not signature:
                    log.warning("--anchor %s is gone, so the run's own copy of it serves", path)
                return kept
    if not signature:
        problem = "the folder has no files" if path.is_dir() else "no such file or folder"
        raise UserError(f"--anchor {path}: {problem}. Check the path.")

    log.info("reading the anchor %s", path)
    files.remove(folder / _SOURCE)
    files.remove(scratch := folder / ".reading")
    files.make_folder(scratch)
    buffer, rng = ReplayBuffer(folder, BufferExtent()), np.random.default_rng(0)
    records = (stored.plain() for stored in reader.read("--anchor", path, scratch))
    while some := list(itertools.islice(records, 1000)):
        buffer.offer(some, rng)
    files.remove(scratch)
    buffer.sync()
    prune(folder, [buffer.extent])
    write_json(folder / _SOURCE, wanted | {"signature": signature, "extent": buffer.extent, "records": len(buffer)})
    log.info("the anchor has %s", counted(len(buffer), "record"))
    return buffer


def _signature(path: Path) -> str | None:
    """A digest that changes when the files at `path` do. None if there are none."""
    shards = [part(stem, MANIFEST) for stem in find_stems(path)]
    found = sorted(filter(Path.is_file, shards or [path, *path.rglob("*")]))
    listed = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in found]
    return hashlib.sha256(ascii(listed).encode()).hexdigest() if found else None
