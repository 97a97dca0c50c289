"""Where things are in a run folder, and the locks through which other processes deal with its trainer."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args

from mlm_pretrain.common import UserError, files, locks, require_format

FORMAT_VERSION = 3  # of settings.json. The other files are at 1.

Role = Literal["supervisor", "starter", "trainer"]  # The starter becomes the trainer, or launches its ranks.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.settings = self.path / "settings.json"
        self.metrics = self.path / "metrics.jsonl"
        self.ledger = self.path / "shards.jsonl"
        self.evaluations = self.path / "eval.jsonl"
        self.rollback_log = self.path / "rewinds.jsonl"
        self.underway = self.path / ".underway"
        self.activity = self.path / "activity.json"
        self.tensorboard = self.path / "tensorboard"
        self.finish = self.path / "finish.json"
        self.budget = self.path / "budget.json"
        self.blame = self.path / "setback.json"
        self.rewinding = self.path / "rewinding.json"
        self.checkpoints = self.path / "checkpoints"
        self.milestones = self.path / "milestones"
        self.damaged = self.path / "damaged"
        self.undone = self.path / "undone"
        self.first = self.path / "first"
        self.replay = self.path / "replay"
        self.teacher_cache = self.replay / "teacher.sqlite"
        self.passage_cache = self.replay / "passages.sqlite"
        self.anchor = self.path / "anchor"
        self.spool = self.path / "spool"  # for a run that produces its own shards
        self.tokenizer = self.path / ".tokenizer"  # for its producer
        self.held_out = self.path / "held-out"
        self.latest = self.path / "latest"
        self.best = self.path / "best"
        self.holding = self.path / ".holding"  # there from before the first claim until after the last
        self.heartbeat = self.path / ".pulse"
        self._locks = {role: self.path / f".{role}.lock" for role in get_args(Role)}
        self._stop_lock = self.path / ".stop.lock"

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """Of RUN, RUN/best or RUN/checkpoints/step-N."""
        runs = map(cls, (path.absolute(), *path.absolute().parents[:2]))
        return next((run for run in runs if run.settings.is_file() and run.checkpoints.is_dir()), None)

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        run = cls(path)
        if not run.settings.is_file() and not run.is_live():
            raise UserError(f"{path} is not a run folder: it has no settings.json. Give the folder that --out named.")
        return run

    @contextmanager
    def locked(self, role: Role = "trainer") -> Iterator[None]:
        """Be the only one that has this role in the run."""
        files.make_folder(self.path)
        refusal = (
            f"{self.path} is in use by another trainer. End that one with `mlm-pretrain stop {self.path}`, "
            "or give this one its own --out."
        )
        with locks.hold(self._locks[role], refusal):
            yield

    def is_live(self) -> bool:
        """Whether a trainer is running, or is about to be."""
        return any(map(locks.is_held, self._locks.values()))

    def has_trainer(self) -> bool:
        return locks.is_held(self._locks["trainer"])

    def has_supervisor(self) -> bool:
        return locks.is_held(self._locks["supervisor"])

    def stop(self) -> None:
        """Ask the trainer to stop, and wait until it has.

        The request is a held lock rather than a signal, so it reaches a trainer in another container or on another
        machine, and cannot be left behind to stop a later one.
        """
        with locks.hold(self._stop_lock, f"{self.path} is already being stopped. Wait for that to end."):
            while self.is_live():
                time.sleep(0.05)

    def stop_requested(self) -> bool:
        return locks.is_held(self._stop_lock)


def read_json(path: Path) -> dict[str, Any] | None:
    """One of the run's JSON files, or None if it is not there."""
    try:
        values = json.loads(path.read_bytes())
        version = values["format_version"]
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or is not ours. Restore it, or choose another --out.") from None
    require_format(version, FORMAT_VERSION, path)
    return dict(values)


def write_json(path: Path, values: dict[str, Any]) -> None:
    data = files.to_json({"format_version": 1} | values)
    if not path.exists() or path.read_bytes() != data:  # So a run can still start on a full disk.
        files.replace(path, data)
