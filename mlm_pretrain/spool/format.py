"""The files of a shard, and its manifest. docs/shard-format.md is the specification."""

import json
import os
import re
import secrets
import struct
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlm_pretrain.common import BadShard, files

FORMAT_VERSION = 1

MANIFEST, DATA, INDEX, BACKUP = ".json", ".dat", ".dir", ".bak"
ONE_FILE = ("", ".db")  # SQLite and gdbm shelves have no suffix, and ndbm's is `.db`.
PARTS = (BACKUP, INDEX, DATA, *ONE_FILE)  # All but the manifest, in the order in which they move.

CLAIMED, QUARANTINE, ARCHIVE = ".claimed", "quarantine", ".archive"
PRODUCERS, STAGED = ".producers", "staged"  # a folder for each producer, and in that, its unpublished shards
HELD_OUT = ".held-out"  # shards for trainers to copy and score, in the order of their names
REASON = ".reason.txt"

MAX_MANIFEST_BYTES = 1 << 20
MAX_INDEX_BYTES = 256 << 20
MAX_RECORDS = 5_000_000
MAX_RECORD_BYTES = 4 << 20
MAX_FILES, _LONGEST_PATH = 20, 1000  # that a manifest names


def part(stem: Path, suffix: str) -> Path:
    """One file of the shard at `stem`. `Path.with_suffix` would cut a stem that has a dot in it."""
    return stem.with_name(stem.name + suffix)


def new_set_stem(number: int, producer: str) -> str:
    """For a producer's held-out set of that number."""
    return f"{time.strftime('%Y-%m-%d-%H%M%S', time.gmtime())}-{number:06d}-{secrets.token_hex(3)}-{producer}"


def producer_of_set(stem: str) -> str | None:
    return found[1] if (found := re.fullmatch(r"(?:\d+-){5}\w{6}-(.+)", stem)) else None


def data_suffixes(names: set[str], stem: str) -> tuple[str, ...]:
    """Which of the files `names` hold the records of `stem`: none, unless all that are needed are there."""
    if stem + DATA in names and stem + INDEX in names:
        return DATA, INDEX
    return next(((suffix,) for suffix in ONE_FILE if stem + suffix in names), ())


def shelve_kind(path: Path) -> str | None:
    """Which one-file shelve this is, from its first bytes. None for any other file."""
    with path.open("rb") as file:
        head = file.read(16)
    if head == b"SQLite format 3\0":
        return "SQLite"
    for order in ("<", ">"):
        first, *_, fourth = struct.unpack(f"{order}4I", head.ljust(16))
        if first >> 8 == 0x13579A:
            return "gdbm"
        if 0x061561 in (first, fourth):  # Berkeley DB, old and new
            return "ndbm"
    return None


def holds_shelve(stem: Path, names: set[str]) -> bool:
    """Whether a candidate is more than two files with like names, such as `data` and `data.json`."""
    suffixes = data_suffixes(names, stem.name)
    return DATA in suffixes or bool(shelve_kind(part(stem, suffixes[0])))


def candidates(names: set[str]) -> list[str]:
    """The stems that have a manifest beside their data, sorted. Hidden files are somebody's work in progress."""
    stems = (name.removesuffix(MANIFEST) for name in names if name.endswith(MANIFEST) and not name.startswith("."))
    return sorted(stem for stem in stems if data_suffixes(names, stem))


def file_names(folder: Path) -> set[str]:
    """The names of the files in a folder, without its subfolders."""
    with os.scandir(folder) as entries:
        return {entry.name for entry in entries if entry.is_file()}


@dataclass(frozen=True)
class Manifest:
    """What `STEM.json` says. The stock producer gives `samples_num` alone."""

    samples_num: int
    objective: str | None = None
    tokenizer_fingerprint: str | None = None
    lowercase: bool | None = None  # whether that tokenizer lowercased
    source: str | None = None
    passes: int = 1  # over the text, that its records are from
    sizes: dict[str, int] = field(default_factory=dict)  # by suffix
    sha256: dict[str, str] = field(default_factory=dict)
    screened: bool = False  # The shard was quarantined as junk once, and moved back to be trained.
    quarantines: list[str] = field(default_factory=list)  # the ids of ledger lines that say how much was trained
    origin: dict[str, Any] = field(default_factory=dict)  # `files` that its text came from, and a count of `more_files`
    shards: list[str] = field(default_factory=list)  # of a held-out set: those that its text came with

    @classmethod
    def read(cls, stem: Path) -> "Manifest":
        values = _read_object(part(stem, MANIFEST))
        version = values.get("format_version", FORMAT_VERSION)
        if type(version) is not int or version > FORMAT_VERSION:
            raise BadShard(
                f"its format version is {version!r:.40}, but this release reads up to {FORMAT_VERSION}. "
                "Upgrade mlm-pretrain."
            )
        count = values.get("samples_num")
        if type(count) is not int or not 0 < count <= MAX_RECORDS:
            found = f"has samples_num {count!r:.40}" if "samples_num" in values else "has no samples_num"
            raise BadShard(f"the manifest {found}, but it must give the number of records, from 1 to {MAX_RECORDS:,}.")
        kinds: dict[str, type] = {"objective": str, "tokenizer_fingerprint": str, "source": str, "lowercase": bool}
        kinds |= {"sizes": dict, "sha256": dict, "screened": bool, "quarantines": list}
        given = {key: values[key] for key in kinds if values.get(key) is not None}
        for key, value in given.items():
            if not isinstance(value, kinds[key]):
                raise BadShard(f"the manifest's {key} is {value!r:.40}, not a {kinds[key].__name__}. Correct it.")
        if type(passes := values.get("passes")) is int and passes > 1:
            given["passes"] = passes
        if isinstance(shards := values.get("shards"), list):
            given["shards"] = [name for name in shards if isinstance(name, str)]
        return cls(count, **given, origin=origin_of(values))


def mark_quarantined(stem: Path, quarantine_id: str, *, screened: bool) -> None:
    """Put in the manifest what a trainer must know if the shard comes back."""
    values = _read_object(part(stem, MANIFEST))
    ids = dict.fromkeys([*(values.get("quarantines") or ()), quarantine_id])
    marks = {"quarantines": list(ids), "screened": screened or bool(values.get("screened"))}
    files.replace(part(stem, MANIFEST), files.to_json(values | marks))


def origin_of(values: dict[str, Any]) -> dict[str, Any]:
    """`files` and `more_files`, within their limits. Other producers may mean something else by these keys."""
    listed, more = values.get("files"), values.get("more_files")
    if not isinstance(listed, list) or not (paths := [path for path in listed if isinstance(path, str)]):
        return {}
    more = len(paths[MAX_FILES:]) + (more if type(more) is int and 0 < more < 2**53 else 0)
    return {"files": [path[-_LONGEST_PATH:] for path in paths[:MAX_FILES]]} | ({"more_files": more} if more else {})


def _read_object(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        text = file.read(MAX_MANIFEST_BYTES + 1)
    if len(text) > MAX_MANIFEST_BYTES:
        raise BadShard(f"the manifest is over the limit of {MAX_MANIFEST_BYTES:,} bytes. Is it really a manifest?")
    remedy = 'Copy it again, or write {"samples_num": N} into it.'
    if not text.strip():
        raise BadShard(f"the manifest is empty. {remedy}")
    try:
        # `filename` may be in the code page of the producer's machine, and is never used.
        values = json.loads(text.decode(json.detect_encoding(text), errors="replace"))
    except (ValueError, RecursionError) as error:
        raise BadShard(f"the manifest is not valid JSON ({error}). {remedy}") from None
    if not isinstance(values, dict):
        raise BadShard(f"the manifest is not a JSON object. {remedy}")
    return values
