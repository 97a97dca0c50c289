"""The model that a name stands for. For a run folder that is its newest checkpoint, which keeps changing."""

import asyncio
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from mlm_pretrain.common import UserError, hub, log, user_path
from mlm_pretrain.config.serving import Loading
from mlm_pretrain.hardware.device import choose_device, tune
from mlm_pretrain.models.configs import CONFIG_FILES
from mlm_pretrain.run.checkpoints import TRAINER, read_progress, step_of
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.serving import out_of_memory
from mlm_pretrain.serving.loading import Model, copy_weights, load, set_up_transformers
from mlm_pretrain.serving.worker import on_temporary_thread

POLL_SECONDS = 0.5

_TWO_MODELS = " Switching needs room for two models, and a restart for one."


class Loaded(NamedTuple):
    model: Model
    step: int | None
    origin: str | None = None  # what a run's first model was built again from


class Source:
    """`current` is always a whole model: a new one is loaded first, and put there in one assignment."""

    def __init__(self, name: str, options: Loading, *, small: bool = False) -> None:
        self.name, self.device = name, choose_device(options.device)
        if self.device.type == "cuda":  # A CPU's tuning never gives memory back.
            tune(self.device)
        self._trust, self._small = options.trust_remote_code, small
        self._path = user_path(name).absolute()
        self._is_local = self._path.exists()
        self._loading = threading.Lock()  # transformers changes torch's globals while it loads.
        self._tried: tuple[Path, int] | None = None
        if self._path.is_file():
            raise UserError(f"{name} is a file, but a model is a folder. Give the folder that holds its weights.")
        set_up_transformers(progress_bars=not self._is_local and sys.stderr.isatty())
        _wait_for_first_checkpoint(RunFolder(self._path))
        while not (loaded := self._load_if_new()):
            self._tried = None
        self.current = loaded
        self.run = RunFolder.around(self._path) if loaded.step is not None else None

    def describe(self) -> str:
        model, step, _ = self.current
        dtype = str(model.network.dtype).removeprefix("torch.")
        details = [model.kind, f"step {step}" * (step is not None), f"{self.device}", dtype]
        return f"{self.name} ({', '.join(filter(None, [*details, '8-bit weights' * self._small]))})"

    def follow(self, stop: threading.Event) -> None:
        """Switch to each new checkpoint until `stop`."""
        reported = None
        while self._is_local and not stop.wait(POLL_SECONDS):
            try:
                if loaded := on_temporary_thread(self._load_if_new):
                    self.current, reported = loaded, None
                    log.info("now serving %s", self.describe())
            except Exception as error:  # Whatever failed, requests still have the old model.
                if str(error) != reported:
                    reported = str(error)
                    hint = _TWO_MODELS if isinstance(error, out_of_memory.OutOfMemory) else ""
                    log.warning("%s%s Still serving %s.", error, hint, self.describe())

    async def load_copy(self, folder: Path) -> Model:
        """Another model on the same device. Its folder is not needed afterwards."""
        return await asyncio.to_thread(on_temporary_thread, lambda: self._load(str(folder), folder, copy=True))

    def _load(self, name: str, folder: Path, *, copy: bool) -> Model:
        with self._loading, out_of_memory.explaining(f"loading {name}"):
            model = load(name, folder, self.device, trust_remote_code=self._trust, small=self._small)
            if copy:  # A mapped file that is pruned keeps its disk space, or on NFS crashes its reader.
                copy_weights(model.network)
        return model

    def _load_if_new(self) -> Loaded | None:
        """None if this folder was tried before, or if the trainer pruned it meanwhile."""
        folder = hub.locate(str(self._path) if self._is_local else self.name, CONFIG_FILES)
        version = _version(folder)
        if version == self._tried:
            return None
        self._tried = version
        name = str(folder) if self._is_local else self.name
        try:
            step = _step(folder)
            model = self._load(name, folder, copy=step is not None)
        except UserError:
            if _version(folder) == version and folder.exists():
                raise
            return None
        # Pruning starts with a rename. After one, transformers may have taken defaults for files that it did not find.
        return Loaded(model, step) if _version(folder) == version else None


def _wait_for_first_checkpoint(run: RunFolder) -> None:
    if not run.latest.exists() and run.is_live():
        log.info("waiting for the first checkpoint of %s", run.path)
        while not run.latest.exists() and run.is_live():
            time.sleep(POLL_SECONDS)


def _version(folder: Path) -> tuple[Path, int]:
    """A trainer that fell back from a damaged checkpoint writes the same step again, so the name is not enough."""
    try:
        return folder, (folder / TRAINER).stat().st_mtime_ns
    except OSError:
        return folder, 0 if folder.exists() else -1


def _step(folder: Path) -> int | None:
    try:
        return read_progress(folder).step
    except FileNotFoundError:  # A milestone has only its name to tell.
        return step_of(folder) if folder.parent.name == "milestones" and folder.name[5:].isdecimal() else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{folder / TRAINER} is damaged. Use another checkpoint.") from None
