"""One run's claims: every move of a shard out of the spool's root, and out of the run's hands again.

A claim is a numbered folder. Each move starts with one atomic operation that says what is meant, so that `repair`
can finish it after a crash.
"""

import json
import os
import secrets
import shlex
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

from mlm_pretrain.common import BadShard, counted, files, formatting, locks, require_format
from mlm_pretrain.spool import format
from mlm_pretrain.spool.format import part
from mlm_pretrain.spool.writer import publish

_OWNER, _LOCK, _LEAVING, _TRASH = ".owner", ".lock", ".leaving", ".trash-"
_MANIFESTS = f"[!.]*{format.MANIFEST}"
_LONGEST_STEM = 255 - len(format.REASON)

QuarantineNote = dict[str, Any]  # A shard's line in the ledger. `stem` is its name in quarantine.


class Claims:
    """`on_quarantine` hears of each shard that is set aside, and may hear of it twice if there is a crash.

    With `keep`, trained shards are archived instead of deleted.
    """

    def __init__(
        self,
        spool: Path,
        run_id: str,
        on_quarantine: Callable[[QuarantineNote], None] = lambda note: None,
        *,
        keep: bool = False,
    ) -> None:
        self.spool = spool
        self.folder = spool / format.CLAIMED / run_id
        self._archive = spool / format.ARCHIVE / run_id
        self._on_quarantine, self._keep = on_quarantine, keep
        self.begun: Mapping[int, int] = {}  # each claim's trained records, in the checkpoint that the run began from
        self.begun_by_step = 0
        self._sweeping = threading.Lock()  # One thread claims, and another discards.

    @classmethod
    def of_all_runs(cls, spool: Path) -> list["Claims"]:
        return [cls(spool, folder.name) for folder in sorted((spool / format.CLAIMED).glob("[!.]*/"))]

    @contextmanager
    def owned(self, run_folder: Path | None = None) -> Iterator[None]:
        """Be the one process that moves these claims, starting with whatever a crash interrupted."""
        files.make_folder(self.folder)
        refusal = f"{self.folder} is in use by the trainer of {self.owner() or 'another run'}. Stop that one first."
        with locks.hold(self.folder / _LOCK, refusal):
            if run_folder and self.owner() != str(run_folder):
                owner = {"format_version": format.FORMAT_VERSION, "run": str(run_folder)}
                files.replace(self.folder / _OWNER, files.to_json(owner))
            self.repair()
            yield
            if not self.numbers():
                with suppress(OSError):  # NFS keeps the folder while the lock is open.
                    files.remove(self.folder)

    def owner(self) -> str | None:
        """The run folder that these claims belong to, as its trainer saw it."""
        try:
            return str(json.loads((self.folder / _OWNER).read_bytes())["run"])
        except (OSError, ValueError, KeyError):
            return None

    def how_to_release(self) -> str:
        run = self.owner()
        path = run if run and Path(run).is_dir() else str(self.folder)
        return f"If it is abandoned, `mlm-pretrain release {shlex.quote(path)}` gives them back."

    def is_live(self) -> bool:
        return locks.is_held(self.folder / _LOCK)

    def others(self) -> list["Claims"]:
        """The claims of the spool's other runs."""
        return [other for other in self.of_all_runs(self.spool) if other.folder != self.folder]

    def numbers(self) -> list[int]:
        return sorted(_numbers(self.folder))

    def archived(self) -> list[int]:
        return sorted(_numbers(self._archive))

    def stem(self, number: int) -> Path:
        # The longest, since the data of a one-file shelve may be named `corpus.json` too.
        manifest = max(self._claim(number).glob(_MANIFESTS), key=lambda path: len(path.name))
        return manifest.with_name(manifest.name.removesuffix(format.MANIFEST))

    def take(self, name: str, number: int) -> bool:
        """Claim a shard. False if another trainer was first."""
        manifest = self._claim(number) / (name + format.MANIFEST)
        files.make_folder(manifest.parent)
        with suppress(FileNotFoundError):  # The outcome is read from the disk: NFS may deny a rename that it made.
            files.rename(self.spool / manifest.name, manifest)
        if not manifest.is_symlink() and not manifest.exists():
            manifest.parent.rmdir()
            return False
        self._fetch_data(number)
        return True

    def quarantine(self, number: int, reason: str, *, screened: bool = False, quarantine_id: str = "") -> None:
        """A shard that is `screened` as junk will pass the screen if it comes back."""
        note = {"id": quarantine_id or secrets.token_hex(8), "name": self.stem(number).name, "claim": number}
        manifest = format.Manifest(samples_num=0)
        with suppress(BadShard, OSError):
            manifest = format.Manifest.read(self.stem(number))
        note |= {"samples": manifest.samples_num, "reason": reason} | ({"screened": True} if screened else {})
        note |= manifest.origin
        if trained := self.begun.get(number):
            note |= {"trained": trained, "step": self.begun_by_step}
        self._send(number, format.QUARANTINE, note)

    def acquit(self, note: QuarantineNote) -> None:
        """Move a shard from quarantine back into the spool, if it is still there."""
        held, target = self.spool / format.QUARANTINE / note["stem"], self.spool / note["stem"]
        if part(target, format.MANIFEST).exists():
            target = self.spool / f"{note['stem'][:50]}_{note['id']}"
        publish(held, target)
        files.remove(part(held, format.REASON))

    def give_back(self, number: int) -> None:
        self._send(number, ".", {})

    def discard(self, has_retired: Callable[[int], bool]) -> None:
        """Delete, or archive, the claims whose records are all in a durable checkpoint."""
        with self._sweeping:
            for done in filter(has_retired, self.numbers()):
                if self._keep:
                    files.make_folder(self._archive)
                    files.rename(self._claim(done), self._archive / self._claim(done).name)
                else:
                    self.drop(done)

    def restore(self, has_retired: Callable[[int], bool]) -> None:
        """Take archived shards back, for a run that has fallen back to a checkpoint before them."""
        for again in filterfalse(has_retired, self.archived()):
            files.rename(self._archive / self._claim(again).name, self._claim(again))

    def repair(self) -> None:
        """Finish the moves that were interrupted."""
        with self._sweeping:
            for trash in self.folder.glob(f"{_TRASH}*"):
                files.remove(trash)
            for number in self.numbers():
                if (self._claim(number) / _LEAVING).exists():
                    self._finish_sending(number)
                elif any(self._claim(number).glob(_MANIFESTS)):
                    self._fetch_data(number)
                else:
                    self.drop(number)

    def _claim(self, number: int) -> Path:
        return self.folder / f"{number:06d}"

    def _fetch_data(self, number: int) -> None:
        """Bring the data after the manifest. Once it is here, files of that name in the root are a new shard's."""
        stem = self.stem(number)
        self._anchor_links(stem.parent)
        here = format.file_names(stem.parent)
        if format.data_suffixes(here, stem.name):
            return
        there = {stem.name + suffix for suffix in format.PARTS if part(self.spool / stem.name, suffix).is_file()}
        wanted = format.data_suffixes(here | there, stem.name)
        for suffix in (format.BACKUP, *reversed(wanted)):
            if stem.name + suffix in there - here:
                with suppress(FileNotFoundError):
                    files.rename(part(self.spool / stem.name, suffix), part(stem, suffix))
        self._anchor_links(stem.parent)

    def _anchor_links(self, claim: Path) -> None:
        """A relative link meant a place as seen from the spool's root."""
        for path in list(claim.glob("[!.]*")):
            if path.is_symlink() and not path.readlink().is_absolute():
                files.link(path, self.spool.absolute() / path.readlink())

    def _send(self, number: int, folder: str, note: QuarantineNote) -> None:
        name = stem = self.stem(number).name
        # A name can be used again, and the shard that has it there now must not be overwritten.
        taken = any(part(self.spool / folder / name, suffix).exists() for suffix in (format.MANIFEST, *format.PARTS))
        if taken or len(name.encode(errors="replace")) > _LONGEST_STEM:
            stem = f"{name[:50]}_{secrets.token_hex(4)}"
        plan = {"format_version": format.FORMAT_VERSION, "name": name, "folder": folder, "stem": stem, "note": note}
        files.replace(self._claim(number) / _LEAVING, files.to_json(plan))
        self._finish_sending(number)

    def _finish_sending(self, number: int) -> None:
        claim = self._claim(number)
        plan = json.loads((claim / _LEAVING).read_bytes())
        require_format(plan["format_version"], format.FORMAT_VERSION, claim)
        target, note = self.spool / plan["folder"] / plan["stem"], plan["note"]
        files.make_folder(target.parent)
        if note:
            text = f"{note['name']}: {note['reason']}\n{_mark(claim / plan['name'], note)}\n{_origin(note)}"
            files.write(part(target, format.REASON), text.encode(errors="backslashreplace"))
            self._on_quarantine(note | {"stem": plan["stem"]})
        publish(claim / plan["name"], target)
        self.drop(number)

    def drop(self, number: int) -> None:
        trash = self.folder / f"{_TRASH}{number}"  # Renamed first, so that half a shard never looks like a claim.
        files.rename(self._claim(number), trash)
        files.remove(trash)


def is_set_aside(stem: Path) -> bool:
    """Whether the shard at `stem` is in quarantine, or is on its way out of a claim."""
    return stem.parent.name == format.QUARANTINE or (stem.parent / _LEAVING).exists()


def _mark(stem: Path, note: QuarantineNote) -> str:
    """Prepare a shard for being moved back, and say what will happen then."""
    marked = False
    if note.keys() & {"screened", "trained"}:
        try:
            files.with_retries(lambda: format.mark_quarantined(stem, note["id"], screened="screened" in note))
            marked = True
        except (BadShard, OSError) as error:
            if files.is_disk_full(error):
                raise
            marked = isinstance(error, FileNotFoundError)  # The manifest moved into quarantine before a crash.
    aim = "train it all the same" if "screened" in note else "try it again"
    advice = f"To {aim}, move its files back into the spool."
    if "trained" not in note:
        return advice
    then = "This run will then train only the others, unless you replace its manifest" if marked else "They will repeat"
    return f"{advice} {note['trained']:,} of its records are trained already. {then}."


def _origin(note: QuarantineNote) -> str:
    if "files" not in note:
        return ""
    more = [f"and {counted(note['more_files'], 'more file')}"] if "more_files" in note else []
    return "Its text came from:\n" + "".join(f"  {formatting.printable(line)}\n" for line in (*note["files"], *more))


def _numbers(folder: Path) -> Iterator[int]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        yield from (int(entry.name) for entry in entries if entry.name.isdecimal())
