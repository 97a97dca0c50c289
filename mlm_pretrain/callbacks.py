"""When to take a checkpoint, and when to report. The work itself is elsewhere."""

import logging
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from bert4torch.callbacks import Callback
from tqdm import tqdm

from mlm_pretrain.config.train import TrainConfig
from mlm_pretrain.run.progress import Progress
from mlm_pretrain.training.checkpoints import CheckpointWriter

log = logging.getLogger(__name__)

Logs = dict[str, Any]

_LINE_SECONDS = 30.0


class Checkpointing(Callback):
    """`sound` gives the progress that is safe to save: that from before any streak of skipped steps."""

    def __init__(
        self, writer: CheckpointWriter, config: TrainConfig, sound: Callable[[], Progress], saved_step: int | None
    ) -> None:
        super().__init__()
        self._writer, self._config, self._sound = writer, config, sound
        self._saved_step = saved_step
        self._saved_at = -math.inf
        self._retired = self._owed = self._skipping = False

    def on_dataloader_end(self, logs: Logs | None = None) -> None:
        self._retired = True

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        config = self._config
        by_steps = logs["step"] % config.checkpoint_every_steps == 0 or logs["step"] % config.milestone_steps == 0
        self._owed |= by_steps or logs["samples"] < config.step_size
        self._skipping = self._sound().step < logs["step"]
        if self._skipping:  # A checkpoint would have the shards of the skipped steps deleted.
            return
        rested = time.monotonic() - self._saved_at >= config.checkpoint_min_seconds
        if self._owed or (not self._writer.is_busy() and self._retired and rested):
            self._save()

    def on_idle(self) -> None:
        if not self._writer.is_busy() and not self._skipping and self._sound().step:
            self._save()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._save()
        self._writer.wait()

    def _save(self) -> None:
        progress = self._sound()
        if progress.step != self._saved_step:
            self._writer.save(progress)
            self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._retired = self._owed = False


class Reporting(Callback):
    """A progress bar on a terminal, and a plain line every half minute in a log."""

    def __init__(self, first_step: int, last_step: Callable[[], int]) -> None:
        super().__init__()
        self._last_step = last_step
        self._bar = tqdm(initial=first_step, total=last_step(), unit="step", dynamic_ncols=True, disable=None)
        self._unreported: list[Logs] = []
        self._reported_at = -math.inf

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        if sys.stderr.isatty():
            self._bar.total = self._last_step()
            self._bar.set_postfix_str(_summary([logs]), refresh=False)
            self._bar.update()
            return
        self._unreported.append(logs)
        if time.monotonic() - self._reported_at >= _LINE_SECONDS:
            self._report()

    def close(self) -> None:
        self._bar.close()
        self._report()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self.close()

    def _report(self) -> None:
        if steps := self._unreported:
            log.info("step %d of %d: %s", steps[-1]["step"], self._last_step(), _summary(steps))
            self._unreported, self._reported_at = [], time.monotonic()


def _summary(steps: list[Logs]) -> str:
    learned = [step for step in steps if step["loss"] is not None]
    labels = sum(step["labels"] for step in learned)
    loss = f"{sum(step['loss'] * step['labels'] for step in learned) / labels:.4f}" if labels else "none"
    speed = sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)
    return f"loss {loss}, lr {steps[-1]['lr']:.2e}, {speed:,.0f} tokens/s"
