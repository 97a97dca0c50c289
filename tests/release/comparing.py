"""Read what a version has left on the disk, and compare it with what the release left."""

import dbm.dumb
import hashlib
import json
import math
import shelve
from pathlib import Path

from tests.support import read_lines

# Of these only the type is promised: clocks, random names and messages.
_CLOCKS = {"time", "since", "seconds", "wait_seconds", "tokens_per_second", "seconds_left", "wait_share"}
_CLOCKS |= {"step_age_seconds", "checkpoint_age_seconds", "producer_is_bottleneck"}
_VARYING = _CLOCKS | {"id", "run_id", "filename", "reason", "error", "exceptionMsg"}


def assert_kept(released, today, where="", exact=True):
    """`today` is `released`, but for keys that it has added."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            assert key in today, f"{where}/{key} is gone"
            assert_kept(value, today[key], f"{where}/{key}", exact and key not in _VARYING)
    elif isinstance(released, list) and isinstance(today, list):
        assert len(today) == len(released), f"{where} had {len(released)} items, and has {len(today)}"
        for index, pair in enumerate(zip(released, today, strict=True)):
            assert_kept(*pair, f"{where}/{index}", exact)
    elif isinstance(released, set):
        assert released <= today, f"{where} has lost {released - today}"
    elif where.endswith("/score"):  # Two right ways to compute a probability differ in its last digits.
        assert math.isclose(today, released, rel_tol=1e-4), f"{where} was {released!r}, and is {today!r}"
    else:
        kept = type(today) is type(released) and (today == released or not exact)
        assert kept, f"{where} was {released!r}, and is {today!r}"


def contents(folder):
    """The files in a folder by name: JSON as values, and any other as its digest."""
    return {path.name: _read(path) for path in Path(folder).iterdir() if path.is_file()}


def _read(path):
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    return read_lines(path) if path.suffix == ".jsonl" else hashlib.sha256(path.read_bytes()).hexdigest()


def run_folder(run="run"):
    """The history, the settings and the newest checkpoint. Which others a run takes depends on the clock."""
    run = Path(run)
    found = {name: value for name, value in contents(run).items() if name.endswith((".json", ".jsonl"))}
    found.get("shards.jsonl", []).sort(key=lambda line: line["name"])  # Shards are checked ahead, on a thread.
    trainer = contents(run / "latest/trainer")
    return found | {
        "links": {link.name: str(link.readlink()) for link in run.iterdir() if link.is_symlink()},
        "latest": contents(run / "latest"),
        "latest/trainer": {name: name.endswith(".json") and value for name, value in trainer.items()},
        "milestones": {folder.name: contents(folder) for folder in run.glob("milestones/*")},
    }


def spool_files(spool="spool"):
    """Where each shard's files are, but for the run's random id."""
    found = (path.relative_to(spool).parts for path in Path(spool).rglob("train*"))
    return sorted("/".join(parts[:1] + parts[2:] if parts[0] in (".claimed", ".archive") else parts) for parts in found)


def shards(spool="spool"):
    """The ready shards in their order, read as the stock trainer reads them."""
    found = []
    for path in sorted(Path(spool).glob("train*.json")):
        with shelve.Shelf(dbm.dumb.open(str(path.with_suffix("")), "r")) as shelf:
            records = [shelf[str(number)] for number in range(len(shelf))]
        fields = [{name: repr(value) for name, value in record.items()} for record in records]  # Quick to compare.
        found.append({"stem": path.stem.rpartition("_")[0], "manifest": _read(path), "records": fields})
    return found
