"""A producer's name follows from the paths of its inputs. Find its state again when they have moved or changed."""

import json
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlm_pretrain.common import UserError, files, locks, log
from mlm_pretrain.formats.documents import Cursor
from mlm_pretrain.formats.problems import Unreadable
from producer.publishing.state import State, last_used, peek, stored_fact
from producer.sources.contents import Contents
from producer.sources.inputs import Signature, Source
from producer.sources.marks import as_cursor

Namer = Callable[[Sequence[Source]], str]

_COMPARED = 9
_QUERIES = (
    "SELECT source, path, json_extract(mark, '$[0]'), json_extract(mark, '$[1]') FROM files ORDER BY rowid DESC",
    "SELECT texts.source, path, signature, cursor FROM texts JOIN marks ON text = id WHERE path NOT NULL "
    "ORDER BY id DESC",
)


class _KnownFile(NamedTuple):
    """A file that a producer has read."""

    source: str
    path: Path
    signature: Signature
    cursor: Cursor


def follow(producers: Path, sources: Sequence[Source], namers: Sequence[Namer]) -> None:
    """Take over a state that had the same settings, and the same files in another place."""
    own = [folder for name in namers if (folder := producers / name(sources)).is_dir()]
    for folder in own or sorted(producers.glob("*")):
        known_files = _known_files(folder)
        if own and {known.source for known in known_files} <= {source.key for source in sources}:
            return
        for old_root, new_root in _moves(known_files, sources):
            before = [source.moved(new_root, old_root) for source in sources]
            name = next((name for name in namers if name(before) == folder.name), None)
            now = {old.key: new for old, new in zip(before, sources, strict=True)}
            if name and _were_moved(known_files, now, old_root, new_root, producers.resolve().is_relative_to(new_root)):
                with suppress(UserError, sqlite3.IntegrityError), locks.hold(folder / "lock", "it is running"):
                    with closing(State(folder)) as state, state:
                        for old, new in zip(before, sources, strict=True):
                            state.rename_source(old, new)
                    if not own:
                        files.rename(folder, producers / name(sources))
                    log.info("the inputs are those that were in %s", old_root)
                return


def take_over_overlapping(producers: Path, sources: Sequence[Source], namers: Sequence[Namer]) -> None:
    """Take over a state that had the same settings and some of the same inputs, as when a shell lists the files."""
    if len(sources) > 1 or sources[0].pipes or any((producers / name(sources)).is_dir() for name in namers):
        return
    for folder in sorted(producers.glob("*"), key=last_used, reverse=True):
        inputs = map(Path, stored_fact(folder, "inputs") or _files_of(folder))
        new, old = sources[0], replace(sources[0], inputs=tuple(sorted(inputs)))
        name = next((name for name in namers if name([old]) == folder.name), None)
        if name and not old.pipes and _overlap(old, new):
            with suppress(UserError), locks.hold(folder / "lock", "it is running"):
                files.rename(folder, producers / name(sources))
                return


def _overlap(one: Source, other: Source) -> bool:
    """Whether an input of either is an input of the other, or lies in one."""
    return any(
        not set(outer.inputs).isdisjoint(above for path in inner.inputs for above in (path, *path.parents))
        for outer, inner in ((one, other), (other, one))
    )


def _files_of(folder: Path) -> set[str]:
    """States of formats 1 and 2 do not list their inputs. Where the shell listed them, they are the files."""
    rows = peek(folder, "SELECT path FROM files") + peek(folder, "SELECT path FROM texts")
    return {os.fsdecode(path) for (path,) in rows if path}


def _known_files(folder: Path) -> list[_KnownFile]:
    found: dict[bytes, _KnownFile] = {}
    for query in _QUERIES:
        for source, path, signature, cursor in peek(folder, f"{query} LIMIT {10 * _COMPARED}"):
            facts = Signature(*json.loads(signature)), as_cursor(json.loads(cursor))
            found[path] = _KnownFile(source, Path(os.fsdecode(path)), *facts)
    return [known for known in found.values() if known.cursor != Cursor()]


def _moves(known_files: Sequence[_KnownFile], sources: Sequence[Source]) -> Iterator[tuple[Path, Path]]:
    """Pairs of a place in the old paths and one in the new, under which some file is found again, widest first."""
    new_roots = dict.fromkeys(root for source in sources for path in source.local[:1] for root in (path, *path.parents))
    tried = set()
    for path in (known.path for known in known_files[:_COMPARED]):
        for old in reversed((path, *path.parents)):
            for new in new_roots:
                if old != new and (old, new) not in tried and os.path.isfile(new / path.relative_to(old)):
                    tried.add((old, new))
                    yield old, new


def _were_moved(
    known_files: Sequence[_KnownFile], sources: dict[str, Source], old_root: Path, new_root: Path, with_spool: bool
) -> bool:
    """Whether most known files are at the new place. Two corpora may share a README, and logs may be rotated."""
    votes: list[bool] = []
    for known in known_files:
        if len(votes) < _COMPARED and known.source in sources and known.path.is_relative_to(old_root):
            path, stays = new_root / known.path.relative_to(old_root), os.path.exists(known.path)
            if stays or os.path.exists(path):
                votes.append(_is_same_file(sources[known.source], path, known, may_have_grown=with_spool or not stays))
    return 2 * sum(votes) > len(votes)


def _is_same_file(source: Source, path: Path, known: _KnownFile, *, may_have_grown: bool) -> bool:
    with suppress(Unreadable, OSError):
        now, then = Signature.of(path.stat()), known.signature
        if may_have_grown or now.size == then.size:
            return now.version == then.version or Contents(source, threading.Event()).fits(path, known.cursor)
    return False
