"""The held-out sets that producers publish. A run keeps its own copies, so its scores outlast the spool's."""

import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from mlm_pretrain.common import BadShard, UserError, files, formatting, log
from mlm_pretrain.evaluation.held_out import HeldOut, load_set
from mlm_pretrain.guards.junk_sets import JunkFinder
from mlm_pretrain.inputs.corpus import CorpusReader
from mlm_pretrain.objectives.base import Objective
from mlm_pretrain.spool import format
from mlm_pretrain.spool.inspection import find_stems

MOST_SETS = 8
_STAGING, _NAME = ".copying", ".name"
_LONGEST_PART = 30  # characters of a folder's or a file's name


class PublishedSets:
    """The copy of the Nth is in the folder `N-STEM`, which keeps only its name once the set is no longer current.

    `forget` removes a set's scores from the run, given its digest.
    """

    def __init__(
        self, spool: Path, folder: Path, objective: Objective, junk: JunkFinder, forget: Callable[[str], None]
    ) -> None:
        self._spool, self._folder, self._junk, self._forget = spool, folder, junk, forget
        self._objective, model = objective, objective.model
        self._reader = CorpusReader(model.tokenizer, model.expected, model.max_length)
        self._copies = {int(copy.name[:6]): copy for copy in sorted(folder.glob("[0-9]" * 6 + "-*"))}
        self._known = {copy.name[7:] for copy in self._copies.values()}
        self._sets: dict[int, HeldOut] = {}
        self._listed: list[list[str]] | None = None
        self._unfit: dict[str, dict[str, int]] = {}
        self._refused: set[str] = set()
        self._last_errno: int | None = None
        files.remove(folder / _STAGING)  # A crash may have left it.
        for number, copy in self._copies.items():
            if find_stems(copy) and (one := self._load(copy.name[7:], copy)):
                self._sets[number] = one._replace(name=_stored_name(copy))

    @property
    def current(self) -> list[HeldOut]:
        return list(self._sets.values())

    def take_new(self, with_shards: Collection[str] | None = None) -> None:
        """Copy all new sets, or those that came with one of these shards. What fails now is tried again later.

        It costs a listing of two small folders if there is no news.
        """
        if with_shards is not None and not with_shards:
            return
        try:
            published, quarantine = self._spool / format.HELD_OUT, self._spool / format.QUARANTINE
            listed = [os.listdir(folder) if folder.exists() else [] for folder in (published, quarantine)]
            if has_changed := listed != self._listed:
                self._withdraw_junk()
            for stem in find_stems(published) if listed[0] and (has_changed or self._unfit) else ():
                is_due = self._unfit[stem.name] != _sizes(stem) if stem.name in self._unfit else has_changed
                is_due = is_due and stem.name not in self._known
                if is_due and (with_shards is None or _last_shard(stem) in with_shards) and not self._is_junk(stem):
                    self._copy(stem)
            self._listed = listed if with_shards is None else None
        except OSError as error:
            if error.errno != self._last_errno:
                log.warning("the held-out sets cannot be brought up to date yet: %s", error)
            self._last_errno = error.errno

    def drop_those_of_earlier_runs(self) -> None:
        """Before a run's first step: drop the sets whose producer has no shard in the spool, unless that is all."""
        spool, gone = self._spool, []
        shards = [path.name for path in spool.rglob(f"train_*{format.DATA}") if format.ARCHIVE not in path.parts]
        for number in self._sets:
            producer = format.producer_of_set(self._copies[number].name[7:])
            if producer and not any(name.startswith(f"train_{producer}_") for name in shards):
                gone.append(number)
        for number in gone if len(gone) < len(self._sets) else ():
            self._drop(number, "its text was used up before this run")

    def _is_junk(self, stem: Path) -> bool:
        with suppress(BadShard, OverflowError):  # Loading the set will say what is wrong with it.
            if shard := self._junk.junk_of(stem):
                if stem.name not in self._refused:
                    log.warning("a held-out set does not count, since %s is junk", formatting.printable(shard))
                self._refused.add(stem.name)
                return True
        return False

    def _withdraw_junk(self) -> None:
        """Remove every trace of a junk set, so that it is taken anew if its shard is moved back from quarantine."""
        for number, one in list(self._sets.items()):
            copy = self._copies[number]
            if self._is_junk(copy / copy.name[7:]):
                self._forget(one.digest)  # Before the copy goes: after a crash, only the copy leads back here.
                files.remove(self._folder / _STAGING)
                files.rename(copy, self._folder / _STAGING)
                del self._sets[number], self._copies[number]
                self._known.remove(copy.name[7:])
                files.remove(self._folder / _STAGING)

    def _copy(self, stem: Path) -> None:
        files.remove(staging := self._folder / _STAGING)
        files.make_folder(staging)
        sizes, number = _sizes(stem), max(self._copies, default=0) + 1
        for name in sizes:
            files.sync(shutil.copyfile(stem.with_name(name), staging / name))
        if not (one := self._load(stem.name, staging)):
            self._unfit[stem.name] = sizes  # Someone may still be copying it in.
        else:
            if all(one.digest != other.digest for other in self.current):
                copy = self._folder / f"{number:06d}-{stem.name}"
                taken = set(map(_stored_name, self._copies.values()))
                if name := _name_by_origin(format.Manifest.read(staging / stem.name), taken):
                    files.write(staging / _NAME, name.encode())
                files.sync(staging)
                files.rename(staging, copy)
                self._copies[number], self._sets[number] = copy, one._replace(name=_stored_name(copy))
                log.info("%s is held out, and is scored from now on", self._sets[number].name)
            self._known.add(stem.name)
            self._unfit.pop(stem.name, None)
        files.remove(staging)
        self._thin()

    def _load(self, stem: str, copy: Path) -> HeldOut | None:
        try:
            # A set that names no files is an earlier release's, whose scores so far would not fit further masks.
            enlarge = "files" in format.Manifest.read(copy / stem).origin
            return load_set(stem, copy, self._objective, self._reader, enlarge=enlarge)._replace(from_spool=True)
        except (UserError, BadShard) as error:
            log.warning("the held-out set %s is left out: %s", formatting.printable(stem), error)
            return None

    def _thin(self) -> None:
        """Keep the first and the newest set, and of the others fewer the older they are."""
        while len(numbers := list(self._sets)) > MOST_SETS:
            threes = zip(numbers, numbers[1:], numbers[2:], strict=False)
            _, number = min(((after - before) / (numbers[-1] - one), one) for before, one, after in threes)
            self._drop(number, f"a run keeps {MOST_SETS} sets")

    def _drop(self, number: int, reason: str) -> None:
        log.info("%s is no longer scored, since %s", self._sets.pop(number).name, reason)
        for path in self._copies[number].glob("[!.]*"):
            path.unlink()


def _name_by_origin(manifest: format.Manifest, taken: Collection[str]) -> str:
    """A name such as `texts/news.txt`. No name of --eval-data can have a slash, so the two never clash."""
    first, *others = manifest.origin.get("files") or [manifest.source or ""]
    parts = [re.sub(r"[^\w.-]+", "_", part)[-_LONGEST_PART:] for part in first.split("/") if part.strip(".")]
    if not parts:
        return ""
    more = len(others) + manifest.origin.get("more_files", 0)
    name = "/".join(["from", *parts][-2:]) + f"-and-{more}-more" * bool(more)
    return next(one for one in chain([name], (f"{name}-{number}" for number in count(2))) if one not in taken)


def _last_shard(stem: Path) -> str | None:
    """The shard that a set is published just before."""
    with suppress(BadShard):
        return next(reversed(format.Manifest.read(stem).shards), None)
    return None


def _stored_name(copy: Path) -> str:
    """A set of unknown origin goes by its number and its day, as do all that earlier releases copied."""
    with suppress(FileNotFoundError):
        return (copy / _NAME).read_bytes().decode()
    return f"set-{int(copy.name[:6])}-{formatting.printable(copy.name[7:17])}"


def _sizes(stem: Path) -> dict[str, int]:
    parts = (format.part(stem, suffix) for suffix in (*format.PARTS, format.MANIFEST))
    return {part.name: part.stat().st_size for part in parts if part.is_file()}
