"""What a trainer tells of its progress: the first lines of the log, the progress bar, and TensorBoard's events."""

import math
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bert4torch.callbacks import Callback
from tqdm import tqdm

from mlm_pretrain.common import UserError, counted, formatting, log
from mlm_pretrain.loop import Trainer
from mlm_pretrain.monitoring.activity import Activity
from mlm_pretrain.reports.totals import mean_loss
from mlm_pretrain.run.checkpoints import Checkpoint
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.supply import Claim
from mlm_pretrain.training.step import Learner

Logs = dict[str, Any]

_LINE_SECONDS = 30.0


def log_start(model: str, out: Path, learner: Learner, checkpoint: Checkpoint | None, claims: Claims) -> None:
    millions = sum(parameter.numel() for parameter in learner.model.network.parameters()) / 1e6
    log.info("%s (%.1f million parameters) on %s", model, millions, learner.describe())
    settings = learner.optimizing
    steps = f"{settings.max_steps or 'any number of'} steps"
    log.info(
        "%s %s: %s of %s records, peak rate %g after %d steps of warm-up",
        f"resuming at step {checkpoint.progress.step} of" if checkpoint else "starting",
        *(out, steps, settings.step_in_words, settings.lr, settings.warmup_steps),
    )
    if settings.max_steps and (settings.warmup_steps or 0) >= settings.max_steps:
        log.warning("the run ends within its warm-up, so the rate never peaks or decays. Lower --warmup-steps.")
    for other in claims.others():
        if held := other.numbers():
            advice = "is running" if other.is_live() else f"has stopped. {other.how_to_release()}"
            log.info("another run holds %s of this spool: %s %s", counted(len(held), "shard"), other.owner(), advice)


def claim_warnings(rate: float | None, lowercase: bool) -> Callable[[Claim], None]:
    """Say once each that shards ignore the mask `rate`, if the user chose one, and that their case is not the run's."""
    rate_unsaid, case_unsaid = rate is not None, True

    def on_claim(claim: Claim) -> None:
        nonlocal rate_unsaid, case_unsaid
        if case_unsaid and claim.shard.manifest.lowercase not in (None, lowercase):
            case_unsaid = False
            log.warning(
                "the producer of %s %s, but this run's tokenizer %s, so its checkpoints will read text otherwise than "
                "they were trained. Give both programs the same --lowercase or --no-lowercase.",
                *(claim.name, *(("kept capitals", "lowercases") if lowercase else ("lowercased", "keeps capitals"))),
            )
        if rate_unsaid and claim.contents.labelled_records:
            rate_unsaid = False
            log.warning(
                "the mask rate of %g has no effect on %s, which is already masked. Produce shards with --mask none.",
                *(rate, claim.name),
            )

    return on_claim


class Reporting(Callback):
    """A progress bar on a terminal or a line every half minute in a log; the activity; and TensorBoard's events."""

    def __init__(self, trainer: Trainer, activity: Activity, *, tensorboard: bool) -> None:
        super().__init__()
        done, self._last_step = trainer.progress.step, lambda: trainer.schedule.last_step
        self._activity = activity
        self._tensorboard = TensorBoardWriter(trainer.run.tensorboard, done) if tensorboard else None
        self._bar = tqdm(initial=done, total=self._last_step(), unit="step", dynamic_ncols=True, disable=None)
        self._unreported: list[Logs] = []
        self._reported_at = -math.inf

    def on_idle(self) -> None:
        self._activity.note("waiting")
        self._report()

    def on_batch_begin(self, global_step: int, local_step: int, logs: Logs | None = None) -> None:
        self._activity.note("training")

    def on_train_step_end(self, logs: Logs) -> None:
        if self._tensorboard:
            self._tensorboard.add("train", logs)

    def on_evaluation(self, line: Logs) -> None:
        if self._tensorboard:
            self._tensorboard.add(f"eval/{line['name']}", line)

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
        if self._tensorboard:
            self._tensorboard.close()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._report()

    def _report(self) -> None:
        if steps := self._unreported:
            of = "" if self._last_step() is None else f" of {self._last_step()}"
            log.info("step %d%s: %s", steps[-1]["step"], of, _summary(steps))
            self._unreported, self._reported_at = [], time.monotonic()


def _summary(steps: list[Logs]) -> str:
    speed = sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)
    return f"loss {formatting.loss(mean_loss(steps))}, lr {steps[-1]['lr']:.2e}, {speed:,.0f} tokens/s"


class TensorBoardWriter:
    def __init__(self, folder: Path, done: int) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UserError(
                "--tensorboard needs an extra. In the clone, run `.venv/bin/pip install '.[tensorboard]'`, or the same "
                "with the pip that installed mlm-pretrain."
            ) from None
        # The steps after a checkpoint happen again, and `purge_step` has TensorBoard drop their first values.
        self._writer = SummaryWriter(str(folder), purge_step=done + 1 if done else 0, flush_secs=30)
        self._broken = False

    def add(self, prefix: str, line: Mapping[str, Any]) -> None:
        """Every number in a line of metrics or of evaluations."""
        try:
            for key, value in line.items():
                is_figure = isinstance(value, int | float) and not isinstance(value, bool)
                if is_figure and key not in ("step", "time") and not self._broken:
                    self._writer.add_scalar(f"{prefix}/{key}", value, line["step"])
        except OSError as error:  # Its thread has died, of a full disk for one. That must not end the run.
            log.warning("no more TensorBoard events until the next start: %s", error)
            self._broken = True

    def close(self) -> None:
        with suppress(OSError):
            if not self._broken:
                self._writer.close()
