"""Write checkpoints while training goes on, and wait out a full disk."""

import errno
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors.torch import load_file

from mlm_pretrain.common import UserError, files, log
from mlm_pretrain.config.train import CheckpointSettings
from mlm_pretrain.models.snapshot import WEIGHTS, Snapshot, model_files, model_tensors
from mlm_pretrain.run import probe_store
from mlm_pretrain.run.checkpoints import EXTRAS, LIVE_WEIGHTS, TRAINER, Checkpoints, read_progress
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.run.progress import Progress
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.stream import replay_buffer
from mlm_pretrain.training.ema import LIVE
from mlm_pretrain.training.step import Learner

_OPTIMIZER = f"{TRAINER}/optimizer.safetensors"
_LONGEST_RETRY_SECONDS = 60.0
_SHARE_OF_TIME = 0.05  # that may go to writing checkpoints which could have waited


def restore_learner(learner: Learner, folder: Path) -> None:
    live = load_file(folder / LIVE_WEIGHTS) if (folder / LIVE_WEIGHTS).exists() else {}
    learner.load_state_tensors(load_file(folder / _OPTIMIZER) | {LIVE + name: tensor for name, tensor in live.items()})


def tidy(run: RunFolder, history: History, settings: CheckpointSettings, *, thin: bool) -> None:
    """Point `best` at the best checkpoint, and prune checkpoints and the replay buffer."""
    checkpoints = Checkpoints(run)
    with _cleaning_up():
        checkpoints.mark_best(history.scores)
        checkpoints.prune(settings.keep_checkpoints, settings.milestone_steps, thin=thin)
        if folders := checkpoints.folders():
            with suppress(OSError, ValueError, KeyError, TypeError):  # What a damaged checkpoint needs is not known.
                replay_buffer.prune(run.replay, [read_progress(folder).replay for folder in folders])


@contextmanager
def _cleaning_up() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning("cleaning up failed, so it is left until the next checkpoint: %s", error)


class CheckpointWriter:
    """Writes one checkpoint at a time. `on_disk_full` is told when that starts and stops holding it up."""

    def __init__(
        self,
        learner: Learner,
        run: RunFolder,
        history: History,
        claims: Claims,
        settings: CheckpointSettings,
        *,
        sync_stream: Callable[[], None],
        tidy: Callable[[], None],
        stopping: Callable[[], bool],
        on_disk_full: Callable[[bool], None],
    ) -> None:
        self._learner, self._checkpoints, self._history, self._claims = learner, Checkpoints(run), history, claims
        self._settings, self._stopping, self._on_disk_full = settings, stopping, on_disk_full
        self._sync_stream, self._tidy = sync_stream, tidy
        self._snapshot = Snapshot(model_files(learner.model), {})
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._held: tuple[Progress, probe_store.State | None] | None = None  # of a snapshot that is not yet written
        self._closing = False
        self._began_at, self._seconds = -math.inf, 0.0  # of the last write

    def take(self, progress: Progress, probe: probe_store.State | None, *, outdoes_held: bool) -> None:
        """Copy the state, and hold it until `write` or `wait`. One that is held is written first, or outdone."""
        if self._held and outdoes_held and self._held[0].step != (probe or {}).get("healthy_step"):
            self._held = None
        self.wait()
        state = self._learner.state_tensors()
        live = {name.removeprefix(LIVE): state.pop(name) for name in list(state) if name.startswith(LIVE)}
        with self._learner.ema_weights():
            optional = {LIVE_WEIGHTS: live, EXTRAS: self._learner.objective.extras.state_dict()}
            trainer_files = {_OPTIMIZER: state} | {name: tensors for name, tensors in optional.items() if tensors}
            self._snapshot = Snapshot.of(self._learner.model, trainer_files, self._snapshot)
        self._held = progress, probe

    def write(self) -> None:
        """Begin to write any checkpoint that is held."""
        if self._held:
            held, self._held, self._began_at = self._held, None, time.monotonic()
            self._writing = self._thread.submit(self._commit_when_there_is_room, self._snapshot, *held)
            self._writing.add_done_callback(lambda _: self._on_disk_full(False))  # however it ended

    def write_if_affordable(self) -> None:
        if self.has_rested() or time.monotonic() - self._began_at >= self._seconds / _SHARE_OF_TIME:
            self.write()

    def has_rested(self) -> bool:
        return time.monotonic() - self._began_at >= self._settings.checkpoint_min_seconds

    def replace_model(self, step: int) -> None:
        """Give the step's checkpoint the model as it is now, and leave the trainer's state."""
        self.wait()
        with self._learner.ema_weights():
            self._checkpoints.replace_file(
                step, WEIGHTS, Snapshot({}, {WEIGHTS: model_tensors(self._learner.model)}).write
            )

    def is_busy(self) -> bool:
        """Whether a checkpoint is being written. Raises the error of one that has failed."""
        if self._writing and self._writing.done():
            self.wait()
        return self._writing is not None

    def wait(self) -> None:
        self.write()
        if self._writing:
            writing, self._writing = self._writing, None
            writing.result()

    def settle(self) -> None:
        """Wait, and then bring `best` up to date with any evaluation that came after the last checkpoint."""
        self.wait()
        self._tidy()

    def close(self) -> None:
        self._closing = True
        self.write()
        self._thread.shutdown()
        if self._writing and (error := self._writing.exception()):  # Another error is on its way up.
            log.warning("the last checkpoint was not written: %s", error)
        self._snapshot = Snapshot(self._snapshot.plain_files, {})  # Frees the memory for a rollback's new writer.

    def _commit(self, snapshot: Snapshot, progress: Progress, probe: probe_store.State | None) -> None:
        """The order that keeps every record: history and replay, then the checkpoint, and only then its shards go."""
        self._history.sync()
        self._sync_stream()
        self._checkpoints.add(progress, snapshot.write, probe)
        with _cleaning_up():
            try:
                self._claims.discard(progress.has_retired)
            except OSError as error:
                if not files.is_disk_full(error):
                    raise
                spool = self._claims.spool
                log.warning("the disk of %s is full, so trained shards stay until the next checkpoint", spool)
        self._tidy()

    def _commit_when_there_is_room(
        self, snapshot: Snapshot, progress: Progress, probe: probe_store.State | None
    ) -> None:
        step, delay = progress.step, 0.5
        while True:
            last_try = self._closing or self._stopping()
            try:
                self._commit(snapshot, progress, probe)
                break
            except OSError as error:
                if not files.is_disk_full(error):
                    raise
                problem = f"the disk is full ({error.strerror}), so the checkpoint of step {step} is not written"
                may_help = error.errno != errno.EFBIG  # That is a limit on one file's size.
            self._on_disk_full(True)
            if may_help and self._checkpoints.make_room(snapshot.size, self._settings.milestone_steps):
                continue
            remedy = f"Free {snapshot.size / 1e6:,.0f} MB in {self._settings.out}"
            if last_try:
                raise UserError(f"{problem}. No shard was deleted. {remedy}, and run the same command.")
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
            log.warning("%s. No shard is deleted or claimed until it is. %s. Next try in %g s.", problem, remedy, delay)
            deadline = time.monotonic() + delay
            while time.monotonic() < deadline and not (self._closing or self._stopping()):
                time.sleep(0.1)
        self._seconds = time.monotonic() - self._began_at
        log.info("checkpoint of step %d written", step)
