"""The held-out sets that producers publish. A run keeps its own copies, so its scores outlast the spool's."""

import os
import shutil
from pathlib import Path

from mlm_pretrain.common import UserError, counted, files, formatting, log
from mlm_pretrain.evaluation.corpus import CorpusReader
from mlm_pretrain.evaluation.held_out import HeldOut, load_set
from mlm_pretrain.models.model import Model
from mlm_pretrain.spool import format
from mlm_pretrain.spool.inspection import find_stems

MOST_SETS = 8
_STAGING = ".copying"


class PublishedSets:
    """The copy of the Nth is in the folder `N-STEM`, which stays, empty, once the set is no longer current."""

    def __init__(self, spool: Path, folder: Path, model: Model) -> None:
        self._published, self._folder = spool / format.HELD_OUT, folder
        self._reader = CorpusReader(model, model.max_length)
        copies = {int(copy.name[:6]): copy for copy in sorted(folder.glob("[0-9]" * 6 + "-*"))}
        self._count, self._known = max(copies, default=0), {copy.name[7:] for copy in copies.values()}
        self._sets: dict[int, HeldOut] = {}
        self._listed: list[str] = []
        self._unfit: dict[str, dict[str, int]] = {}
        self._last_errno: int | None = None
        for number, copy in copies.items():
            if find_stems(copy) and (one := self._load(number, copy.name[7:], copy)):
                self._sets[number] = one

    @property
    def current(self) -> list[HeldOut]:
        return list(self._sets.values())

    def take_new(self) -> None:
        """It costs one listing of a small folder if there is none. What cannot be copied now is tried again."""
        try:
            if self._published.exists() and ((listed := os.listdir(self._published)) != self._listed or self._unfit):
                for stem in find_stems(self._published):
                    if stem.name not in self._known and self._unfit.get(stem.name) != _sizes(stem):
                        self._copy(stem)
                self._listed = listed
        except OSError as error:
            if error.errno != self._last_errno:
                log.warning("a held-out set cannot be copied yet: %s", error)
            self._last_errno = error.errno

    def drop_those_of_earlier_runs(self) -> None:
        """Before a run's first step: those whose producer has nothing in the spool, unless that is all of them."""
        spool, gone = self._published.parent, []
        shards = [path.name for path in spool.rglob(f"train_*{format.DATA}") if format.ARCHIVE not in path.parts]
        for number in self._sets:
            producer = format.producer_of_set(next(self._folder.glob(f"{number:06d}-*")).name[7:])
            if producer and not any(name.startswith(f"train_{producer}_") for name in shards):
                gone.append(number)
        for number in gone if len(gone) < len(self._sets) else ():
            self._drop(number, "its text was used up before this run")

    def _copy(self, stem: Path) -> None:
        files.remove(staging := self._folder / _STAGING)
        files.make_folder(staging)
        sizes, number = _sizes(stem), self._count + 1
        for name in sizes:
            files.sync(shutil.copyfile(stem.with_name(name), staging / name))
        files.sync(staging)
        if not (one := self._load(number, stem.name, staging)):
            self._unfit[stem.name] = sizes  # Someone may still be copying it in.
        else:
            if all(one.digest != other.digest for other in self.current):
                source = formatting.printable(format.Manifest.read(staging / stem.name).source or stem.name)
                files.rename(staging, self._folder / f"{number:06d}-{stem.name}")
                self._count, self._sets[number] = number, one
                log.info("%s of %s are held out, as %s", counted(len(one.records), "record"), source, one.name)
            self._known.add(stem.name)
            self._unfit.pop(stem.name, None)
        files.remove(staging)
        self._thin()

    def _load(self, number: int, stem: str, copy: Path) -> HeldOut | None:
        try:
            one = load_set(f"set-{number}-{formatting.printable(stem[:10])}", copy, self._reader)
        except UserError as error:
            log.warning("the held-out set %s is left out: %s", formatting.printable(stem), error)
            return None
        return one._replace(from_spool=True)

    def _thin(self) -> None:
        """Keep the first and the newest, and of the others fewer the older they are."""
        while len(numbers := list(self._sets)) > MOST_SETS:
            threes = zip(numbers, numbers[1:], numbers[2:], strict=False)
            _, number = min(((after - before) / (numbers[-1] - one), one) for before, one, after in threes)
            self._drop(number, f"a run keeps {MOST_SETS} sets")

    def _drop(self, number: int, reason: str) -> None:
        log.info("%s is no longer scored, since %s", self._sets.pop(number).name, reason)
        for path in self._folder.glob(f"{number:06d}-*/*"):
            path.unlink()


def _sizes(stem: Path) -> dict[str, int]:
    parts = (format.part(stem, suffix) for suffix in (*format.PARTS, format.MANIFEST))
    return {part.name: part.stat().st_size for part in parts if part.is_file()}
