"""When to check the model, evaluate, take a checkpoint and report. The work itself is elsewhere."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bert4torch.callbacks import Callback
from tqdm import tqdm

from mlm_pretrain.common import formatting, log
from mlm_pretrain.config.train import CheckpointSettings, EvaluationSettings
from mlm_pretrain.dataset import Batches, Step
from mlm_pretrain.evaluation.evaluator import Evaluator
from mlm_pretrain.evaluation.samples import continuation, encode_prompt
from mlm_pretrain.guards.divergence import DivergenceMonitor, margin
from mlm_pretrain.loop import Trainer
from mlm_pretrain.monitoring.activity import Activity
from mlm_pretrain.progress_log import TensorBoardWriter
from mlm_pretrain.reports.totals import mean_loss
from mlm_pretrain.reports.verdict import closing_words
from mlm_pretrain.run.progress import ShardSlice
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.training.checkpoint_writer import CheckpointWriter

Logs = dict[str, Any]

_LINE_SECONDS = 30.0
_CHECK_RECORDS = 4096  # between two looks at a model that gives no cause for one


class HookCheck(Callback):
    """Comes after users' callbacks, which may have hooked or changed the network at any of these moments."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._learner = trainer.learner

    def _check(self, *_: object) -> None:
        self._learner.check_hooks()

    on_train_begin = on_batch_begin = on_batch_end = on_epoch_end = on_train_end = _check


class DivergenceCheck(Callback):
    """Looks at the model now and then, so that a ruin is found soon and few shards fall under suspicion."""

    def __init__(self, trainer: Trainer, monitor: DivergenceMonitor) -> None:
        super().__init__()
        self._monitor, self._step_size = monitor, trainer.optimizing.step_size
        self._checked_step, self._checked_loss, self._retired = trainer.progress.step, None, False

    def watch(self, steps: Iterator[Step[Batches]]) -> Iterator[Step[Batches]]:
        for step in steps:
            self._monitor.see(step.new, step.shard_slices)
            yield step

    def on_dataloader_end(self, logs: Logs | None = None) -> None:
        self._retired = True

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        step, loss = logs["step"], logs["loss"]
        planned = (step >= 16 and step.bit_count() == 1) or step % math.ceil(_CHECK_RECORDS / self._step_size) == 0
        between_shards = self._retired and (step - self._checked_step) * self._step_size >= _CHECK_RECORDS / 8
        self._checked_loss = self._checked_loss or loss
        jumped = loss is not None and abs(loss - self._checked_loss) > margin(logs["labels"])
        if planned or between_shards or jumped:
            self._monitor.check(step, learning=planned)
            self._checked_step, self._checked_loss = step, loss
        self._retired = False


class Evaluating(Callback):
    """Scores the held-out sets when one is new, every so many steps, and when the trainer comes to rest."""

    def __init__(
        self, trainer: Trainer, evaluator: Evaluator, every_steps: int, on_line: Callable[[Logs], None], in_order: bool
    ) -> None:
        """With `in_order`, a set is taken when its text is reached, however far ahead the producer is."""
        super().__init__()
        self._in_order = in_order
        self._trainer, self._evaluator, self._every_steps, self._on_line = trainer, evaluator, every_steps, on_line

    def is_at_its_best(self) -> bool:
        return self._trainer.history.scores.best_step == self._trainer.progress.step

    def before_step(self, shard_slices: Sequence[ShardSlice]) -> bool:
        """Whether a new set was scored."""
        begun = [
            shard_slice.name for shard_slice in shard_slices if shard_slice.claim not in self._trainer.progress.open
        ]
        is_new = self._evaluator.has_new_set(begun if self._in_order else None)
        if not self._trainer.progress.step:
            self._evaluator.published.drop_those_of_earlier_runs()
        return is_new and self._evaluate({})

    def on_train_begin(self, logs: Logs | None = None) -> None:
        is_new = self._evaluator.has_new_set([] if self._in_order else None)
        if is_new or self._is_due():  # A stop may have cut it short.
            self._evaluate({})

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        if self._trainer.took_last_repeat:
            self._evaluate(logs, near_best=True)
        elif self._is_due() or logs["step"] == self._trainer.schedule.last_step:
            self._evaluate(logs)

    def on_idle(self) -> None:
        if self._evaluator.has_new_set() or self._evaluator.published.current or self._trainer.optimizing.continual:
            self._evaluate({})

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._evaluate(logs or {})

    def _is_due(self) -> bool:
        """Published text may last for only a few steps, so it is also scored after 16, 24, 32, 48, 64 ... of them."""
        step = self._trainer.progress.step
        age = step - self._trainer.history.scores.newest_since
        is_early = 16 <= age < self._every_steps and (age // 3 if age % 3 == 0 else age).bit_count() == 1
        delivery = self._trainer.progress.delivery
        is_repeating = delivery is not None and len(delivery.round_ends) > 1  # Each round ends with a score.
        return step % self._every_steps == 0 or (
            is_early and not is_repeating and bool(self._evaluator.published.current)
        )

    def _evaluate(self, logs: Logs, *, near_best: bool = False) -> bool:
        step = self._trainer.progress.step
        # Nothing would make up for the last evaluation of a run that is finished, or comes to rest.
        stopping = (lambda: False) if near_best or self._trainer.schedule.is_over(step) else self._trainer.is_stopping
        for line in (lines := self._evaluator.score(step, stopping, near_best=near_best)):
            self._on_line(line)
            logs[f"{line['name']}_loss"] = line["loss"]
        return bool(lines)


class Sampling(Callback):
    """Continues the user's prompts in the log, every so many steps."""

    def __init__(self, trainer: Trainer, settings: EvaluationSettings, seed: int) -> None:
        super().__init__()
        self._trainer, self._every_steps, self._seed = trainer, settings.sample_every_steps, seed
        self._prompts = {text: encode_prompt(trainer.learner.model, text) for text in settings.sample_prompt}

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        trainer = self._trainer
        if logs["step"] % self._every_steps:
            return
        for text, ids in self._prompts.items():
            with trainer.learner.ema_weights():
                added = continuation(trainer.learner.model, ids, self._seed, trainer.is_stopping)
            if not trainer.is_stopping():
                log.info("step %d continues %r with %r", logs["step"], text, added)


class Checkpointing(Callback):
    """It saves `trainer.last_finite`: a checkpoint within a streak of skipped steps would have their shards deleted."""

    def __init__(
        self,
        trainer: Trainer,
        writer: CheckpointWriter,
        settings: CheckpointSettings,
        saved_step: int | None,
        is_best: Callable[[], bool],
        monitor: DivergenceMonitor,
    ) -> None:
        super().__init__()
        self._monitor = monitor
        self._trainer, self._writer, self._settings, self._is_best = trainer, writer, settings, is_best
        self._saved_step = saved_step
        self._saved_at = -math.inf
        self._retired = self._owed = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.save_if_best()

    def save_if_best(self) -> None:
        if self._is_best() and not self._is_skipping():
            self._save()

    def on_dataloader_end(self, logs: Logs | None = None) -> None:
        self._retired = True

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        settings = self._settings
        is_milestone = logs["step"] % settings.milestone_steps == 0
        by_steps = is_milestone or logs["step"] % settings.checkpoint_every_steps == 0
        self._owed |= by_steps or self._trainer.took_short_step or self._trainer.took_last_repeat or self._is_best()
        rested = time.monotonic() - self._saved_at >= settings.checkpoint_min_seconds
        if self._is_skipping() or (self._is_on_trial() and not self._is_best() and not is_milestone):
            return
        if self._owed or (not self._writer.is_busy() and self._retired and rested):
            self._save()

    def on_idle(self) -> None:
        if not self._writer.is_busy() and not self._is_skipping() and self._trainer.progress.step:
            self._save()
        self.save_if_best()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._save()
        self._writer.wait()

    def _is_on_trial(self) -> bool:
        """A raised --lr does its harm by and by as the rate rises to it, which must not displace good checkpoints."""
        return self._trainer.is_rising and self._monitor.has_higher_lr()

    def _is_skipping(self) -> bool:
        return self._trainer.last_finite != self._trainer.progress

    def _save(self) -> None:
        progress = self._trainer.last_finite
        if progress.step != self._saved_step:
            monitor = self._monitor.vouch(self._trainer.progress.step, progress.step, on_trial=self._is_on_trial())
            self._writer.save(progress, monitor)
            self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._retired = self._owed = False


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


@dataclass
class BetweenSteps:
    """What happens between steps, where callbacks have no hook: a set arrives, a round ends, or the data runs out."""

    trainer: Trainer
    writer: CheckpointWriter
    evaluating: Evaluating
    checkpointing: Checkpointing
    reporting: Reporting
    settings: dict[str, Any]
    _judged: tuple[bool, Scores] | None = None

    def watch(self, steps: Iterator[Step[Batches]]) -> Iterator[Step[Batches]]:
        for step in steps:  # A set may come just before its text, and is scored before the model has seen that.
            with self.trainer.busy():
                if self.evaluating.before_step(step.shard_slices):
                    self.checkpointing.save_if_best()
                    self.writer.settle()
            yield step

    def score(self) -> None:
        with self.trainer.busy():
            self.evaluating.on_idle()
            self.checkpointing.save_if_best()

    def on_stall(self) -> None:
        """Without a score, which would make the run depend on how long it waits."""
        self.reporting.on_idle()
        self.checkpointing.on_idle()

    def on_idle(self) -> None:
        history, step = self.trainer.history, self.trainer.progress.step
        self.evaluating.on_idle()
        self.on_stall()
        self.trainer.budget.on_idle(step)
        if self._judged != (news := (bool(step), history.scores)) and not self.writer.is_busy():
            self._judged = news
            self.writer.settle()
            if step and (self.settings["watch"] or not self.settings["inputs"]):  # or the last words follow at once
                log.info("at rest at step %d. %s", step, closing_words(history, self.settings))


def _summary(steps: list[Logs]) -> str:
    speed = sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)
    return f"loss {formatting.loss(mean_loss(steps))}, lr {steps[-1]['lr']:.2e}, {speed:,.0f} tokens/s"
