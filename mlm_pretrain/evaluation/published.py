"""The held-out sets that producers publish. A run keeps its own copies, so its scores outlast the spool's."""

import os
import shutil
from contextlib import suppress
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
        for number, copy in copies.items():
            if find_stems(copy):
                self._load(number, copy.name[7:], copy)

    @property
    def current(self) -> list[HeldOut]:
        return list(self._sets.values())

    def take_new(self) -> None:
        """It costs one listing of a small folder if there is none. What cannot be copied now is tried again."""
        with suppress(OSError):
            if (listed := os.listdir(self._published)) != self._listed:
                for stem in find_stems(self._published):
                    if stem.name not in self._known:
                        self._copy(stem)
                self._listed = listed

    def _copy(self, stem: Path) -> None:
        files.remove(staging := self._folder / _STAGING)
        files.make_folder(staging)
        for part in filter(Path.is_file, (format.part(stem, suffix) for suffix in (*format.PARTS, format.MANIFEST))):
            files.sync(shutil.copyfile(part, staging / part.name))
        files.sync(staging)
        number = self._count + 1
        if one := self._load(number, stem.name, staging):
            try:
                files.rename(staging, self._folder / f"{number:06d}-{stem.name}")
            except OSError:
                del self._sets[number]
                raise
            self._count = number
            source = formatting.printable(format.Manifest.read(stem).source or stem.name)
            log.info("%s of %s are held out, as %s", counted(len(one.records), "record"), source, one.name)
        self._known.add(stem.name)
        files.remove(staging)
        self._thin()

    def _load(self, number: int, stem: str, copy: Path) -> HeldOut | None:
        """None for a set that cannot be scored, or that the run has already."""
        try:
            one = load_set(f"set-{number}-{formatting.printable(stem[:10])}", copy, self._reader)
        except UserError as error:
            log.warning("the held-out set %s is left out: %s", formatting.printable(stem), error)
            return None
        if any(one.digest == other.digest for other in self.current):
            return None
        return self._sets.setdefault(number, one._replace(from_spool=True))

    def _thin(self) -> None:
        """Keep the first and the newest, and of the others fewer the older they are."""
        while len(numbers := list(self._sets)) > MOST_SETS:
            threes = zip(numbers, numbers[1:], numbers[2:], strict=False)
            _, number = min(((after - before) / (numbers[-1] - one), one) for before, one, after in threes)
            log.info("%s is no longer scored, since a run keeps %d sets", self._sets.pop(number).name, MOST_SETS)
            for path in self._folder.glob(f"{number:06d}-*/*"):
                path.unlink()
