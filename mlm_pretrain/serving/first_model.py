"""The model that a run began with, loaded when it is first asked for."""

import asyncio
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE
from tempfile import TemporaryDirectory

from mlm_pretrain.common import UserError, log
from mlm_pretrain.run.checkpoints import Checkpoints
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.serving.source import Loaded, Source


class FirstModel:
    """For use from one event loop. Other requests go on while it loads."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._loading: asyncio.Task[Loaded] | None = None
        self._settings: object = None

    async def get(self) -> Loaded:
        if not (run := self._source.run):
            raise UserError(f"{self._source.name} is not a run, so it has no first model. Serve a run's folder.")
        settings = read_json(run.settings)  # Another run may have taken the folder.
        failed = self._loading and self._loading.done() and self._loading.exception()
        if not self._loading or failed or settings != self._settings:
            self._loading, self._settings = asyncio.create_task(self._load(run)), settings
        return await asyncio.shield(self._loading)  # The loading goes on if this client leaves.

    async def _load(self, run: RunFolder) -> Loaded:
        log.info("loading the first model of %s", run.path)
        with TemporaryDirectory() as spare:
            folder = run.first if Checkpoints(run).has_first() else Path(spare)
            origin = None if folder == run.first else await _rebuild(run, folder)
            return Loaded(await self._source.load_copy(folder), 0, origin)


async def _rebuild(run: RunFolder, folder: Path) -> str:
    """In another process, which can be ended at once, and takes the trainer's libraries with it. Returns its origin."""
    command = (sys.executable, "-P", "-m", "mlm_pretrain.serving.rebuild", run.path, folder)
    process = await asyncio.create_subprocess_exec(*command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
    try:
        outputs = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    origin, error = (text.decode(errors="replace").strip().rpartition("\n")[2] for text in outputs)
    if process.returncode:
        cause = error.removeprefix("error: ") or f"The process that builds it ended with status {process.returncode}."
        raise UserError(f"The run kept no copy of its first model, and it cannot be built again. {cause}")
    return origin
