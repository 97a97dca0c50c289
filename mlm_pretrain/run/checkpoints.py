"""The checkpoint folders of a run: adding one atomically, finding the newest whole one, and pruning."""

import errno
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlm_pretrain.common import UserError, files, log, require_format
from mlm_pretrain.run import checksums, probe_store, rollback_log
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.journal import Journal
from mlm_pretrain.run.progress import FORMAT_VERSION, Progress
from mlm_pretrain.run.scores import Scores

TRAINER = "trainer"  # A subfolder, since bert4torch would take any other weights file beside the model's for them.
LIVE_WEIGHTS = f"{TRAINER}/live.safetensors"  # where the model itself is an average
EXTRAS = f"{TRAINER}/objective.safetensors"  # what the objective trains besides the model
_STATE = f"{TRAINER}/state.json"
_STAGING, _TRASH = ".writing", ".trash"
_PERIODS = {600: 1, 3600: 2, 86_400: 3, 604_800: 2}  # seconds, and how many such periods keep a checkpoint


class Checkpoint(NamedTuple):
    folder: Path
    progress: Progress


class Checkpoints:
    def __init__(self, run: RunFolder) -> None:
        self._run = run

    def folders(self) -> list[Path]:
        """The checkpoints, from the oldest to the newest."""
        return step_folders(self._run.checkpoints)

    def recover(self) -> Checkpoint | None:
        """Return the newest whole checkpoint. Set later ones aside, and clear away what a crash left."""
        files.make_folder(self._run.checkpoints)
        files.remove(self._run.checkpoints / _STAGING)
        files.remove(self._run.checkpoints / _TRASH)
        if rewinding := read_json(self._run.rewinding):
            self._undo_after(rewinding["step"])
        damaged = {}
        for folder in reversed(self.folders()):
            if damage := find_damage(folder):
                damaged[folder] = damage
                continue
            for later, damage in damaged.items():
                log.warning("%s is damaged: %s. Falling back to %s.", later, damage, folder.name)
                self._move(later, self._run.damaged / later.name)
            if newest := next(iter(damaged), None):
                reason = f"the checkpoint of step {step_of(newest)} was damaged: {damaged[newest]}"
                rollback_log.record(self._run, rollback_log.entry("damage", step_of(newest), step_of(folder), reason))
            self._point(self._run.latest, folder)
            return Checkpoint(folder, read_progress(folder))
        if damaged:
            folder, damage = next(iter(damaged.items()))
            raise UserError(
                f"{folder} is damaged: {damage}, and there is no whole checkpoint before it. Restore it from a "
                f"backup, or move {self._run.checkpoints} away to start again from step 0."
            )
        files.remove(self._run.latest)
        return None

    def add(self, progress: Progress, fill: Callable[[Path], None], probe: probe_store.State | None = None) -> None:
        folder = self._run.checkpoints / f"step-{progress.step}"
        if not folder.exists():  # It exists if an earlier try failed only at the link.
            self._write(folder, progress, fill, probe_store.store(self._run, probe) if probe else None)
        self._point(self._run.latest, folder)

    def replace_file(self, step: int, name: str, fill: Callable[[Path], None]) -> None:
        """`fill` writes it into a folder. The checksums omit it meanwhile, so that they always hold."""
        folder, staging = self._run.checkpoints / f"step-{step}", self._run.checkpoints / _STAGING
        others = {other: digest for other, digest in checksums.read(folder).items() if other != name}
        try:
            staging.mkdir()
            fill(staging)
            files.sync(staging / name)
            files.replace(folder / checksums.FILE, checksums.listing(others))
            files.rename(staging / name, folder / name)
        finally:
            files.remove(staging)
        files.replace(folder / checksums.FILE, checksums.listing(others | {name: checksums.sha256(folder / name)}))

    def keep_first(self, fill: Callable[[Path], None]) -> None:
        """Store the model that the run began with."""
        if self._run.first.exists():
            raise UserError(f"{self._run.first} is where the run keeps its first model. Move what is there elsewhere.")
        self._write(self._run.first, Progress(), fill)

    def has_first(self) -> bool:
        return (self._run.first / _STATE).exists()

    def forget_first(self) -> None:
        if self.has_first():
            self._delete(self._run.first)

    def clear(self) -> None:
        for folder in self.folders():
            self._delete(folder)
        files.remove(self._run.latest)

    def best(self) -> Path | None:
        return next((folder for folder in self.folders() if folder.name == self._run.best.resolve().name), None)

    def mark_best(self, scores: Scores) -> None:
        """Point `best` at the best step that has a checkpoint. A model that was best on other data is kept for good."""
        folders, former = {step_of(folder): folder for folder in self.folders()}, self.best()
        if former and scores.was_decided_otherwise(step_of(former)):
            self._keep_as_milestone(former)
        if best := next((folders[step] for step in scores.steps_by_merit if step in folders), None):
            self._point(self._run.best, best)
        elif self._run.best.is_symlink():
            files.remove(self._run.best)

    def prune(self, keep: int, milestone_steps: int, *, thin: bool = False) -> None:
        """Keep the newest few checkpoints. With `thin`, a few older ones stay as well, fewer the older they are."""
        spared = self._spread_over_time() if thin else set()
        for folder in self._older_than(keep):
            if folder not in spared:
                self._retire(folder, milestone_steps)
        for milestone in step_folders(self._run.milestones):  # A crash may have come in the middle of `_retire`.
            files.remove(milestone / TRAINER)
        for folder in (*self.folders(), *step_folders(self._run.damaged)):
            probe_store.move_records_out(self._run, folder)
        probe_store.prune(self._run, self.folders())

    def make_room(self, needed: int, milestone_steps: int) -> bool:
        """Prune the oldest checkpoint if doing without all but the newest could free `needed` bytes."""
        older = self._older_than(1)
        held = sum(path.stat().st_size for folder in older for path in folder.rglob("*"))
        if not older or shutil.disk_usage(self._run.checkpoints).free + held < needed:
            return False
        log.warning("pruning %s to make room", older[0])
        self._retire(older[0], milestone_steps)
        return True

    def _undo_after(self, step: int) -> None:
        self._point(self._run.latest, self._run.checkpoints / f"step-{step}")
        for folder in (*step_folders(self._run.milestones), *reversed(self.folders())):
            if step_of(folder) > step:
                self._move(folder, self._run.undone / folder.name)
        for folder in step_folders(self._run.undone):
            files.remove(folder / TRAINER)

    def _write(
        self, folder: Path, progress: Progress, fill: Callable[[Path], None], probe: bytes | None = None
    ) -> None:
        """Let `fill` write into a hidden folder, and rename that into sight once all of it is on the disk."""
        staging = self._run.checkpoints / _STAGING
        try:
            (staging / TRAINER).mkdir(parents=True)
            fill(staging)
            if probe:
                (staging / probe_store.FILE).write_bytes(probe)
            _seal(staging, progress)
            files.rename(staging, folder)
        finally:
            files.remove(staging)

    def _older_than(self, newest: int) -> list[Path]:
        """All checkpoints but the `newest` few, the best, and the last that the divergence monitor found healthy."""
        folders, spared = self.folders(), [self._run.best.resolve().name]
        with suppress(IndexError, KeyError):
            spared.append(f"step-{probe_store.kept_in(folders[-1])['healthy_step']}")
        return [folder for folder in folders[:-newest] if folder.name not in spared]

    def _spread_over_time(self) -> set[Path]:
        """The last checkpoint of each of the last few hours, days and weeks that had one, from the run's first step."""
        began, spared = (Journal(self._run.metrics).first() or {}).get("time", 0), set()
        ages = {folder: max(0, folder.stat().st_mtime - began) for folder in self.folders()}
        for seconds, count in _PERIODS.items():
            last_of_each = list({age // seconds: folder for folder, age in ages.items()}.values())
            spared |= set(last_of_each[-1 - count : -1])  # The present period is not over.
        if 3600 < max(ages.values(), default=0) < 2 * 604_800:  # The oldest stands in until a whole week is over.
            spared.add(next(iter(ages)))
        return spared

    def _retire(self, folder: Path, milestone_steps: int) -> None:
        if step_of(folder) and step_of(folder) % milestone_steps == 0:
            self._move(folder, self._run.milestones / folder.name)
            files.remove(self._run.milestones / folder.name / TRAINER)
        else:
            self._delete(folder)

    def _keep_as_milestone(self, folder: Path) -> None:
        if (milestone := self._run.milestones / folder.name).exists():
            return
        staging = self._run.checkpoints / _STAGING
        try:
            staging.mkdir()
            for name in model_file_names(folder):
                files.make_folder((staging / name).parent)
                files.sync(shutil.copyfile(folder / name, staging / name))
            for inner in _inner_folders(staging):
                files.sync(inner)
            self._move(staging, milestone)
        finally:
            files.remove(staging)
        log.warning("the best model on the earlier held-out data is kept in %s", milestone)

    def _point(self, link: Path, folder: Path) -> None:
        target = folder.relative_to(self._run.path)
        if link.is_dir() and not link.is_symlink():  # The run was copied by a tool that follows links.
            self._delete(link)
        if not link.is_symlink() or link.readlink() != target:
            files.link(link, target)

    def _move(self, folder: Path, target: Path) -> None:
        files.make_folder(target.parent)
        files.remove(target)
        files.rename(folder, target)

    def _delete(self, folder: Path) -> None:
        files.rename(folder, self._run.checkpoints / _TRASH)  # So that half a checkpoint is never in sight.
        files.remove(self._run.checkpoints / _TRASH)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def step_folders(parent: Path) -> list[Path]:
    return sorted((path for path in parent.glob("step-*") if path.name[5:].isdecimal()), key=step_of)


def model_file_names(folder: Path) -> list[str]:
    """The paths within a checkpoint of all its files but the trainer's."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return [name.as_posix() for name in names if name.parts[0] != TRAINER]


def read_progress(folder: Path) -> Progress:
    state = json.loads((folder / _STATE).read_bytes())
    require_format(state["format_version"], FORMAT_VERSION, folder)
    return Progress.from_json(state)


def _seal(folder: Path, progress: Progress) -> None:
    (folder / _STATE).write_bytes(files.to_json(progress.to_json()))
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    digests = {str(path.relative_to(folder)): checksums.sha256(path) for path in paths}
    (folder / checksums.FILE).write_bytes(checksums.listing(digests))
    for path in (*paths, folder / checksums.FILE, *_inner_folders(folder), folder):
        files.sync(path)


def _inner_folders(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_dir, folder.rglob("*")))


def find_damage(folder: Path) -> str | None:
    def compare() -> str | None:
        read_progress(folder)  # First, so that a later release's checkpoint is refused rather than called damaged.
        listed = checksums.read(folder)
        if _STATE not in listed:
            return f"{checksums.FILE} is incomplete"
        changed = (name for name, digest in listed.items() if checksums.sha256(folder / name) != digest)
        return next((f"{name} has changed" for name in changed), None)

    try:
        return files.with_retries(compare)
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG, getattr(errno, "EUCLEAN", errno.EIO)):
            raise
        return f"it cannot be read ({error.strerror})"
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{_STATE} or {checksums.FILE} cannot be parsed"
