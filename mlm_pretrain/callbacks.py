"""When to check for divergence, evaluate, sample and take a checkpoint. The work itself is elsewhere."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from bert4torch.callbacks import Callback

from mlm_pretrain.common import log
from mlm_pretrain.config.train import CheckpointSettings, EvaluationSettings
from mlm_pretrain.dataset import Step
from mlm_pretrain.evaluation.evaluator import Evaluator
from mlm_pretrain.evaluation.samples import continuation, encode_prompt
from mlm_pretrain.guards.divergence import DivergenceMonitor
from mlm_pretrain.loop import Trainer
from mlm_pretrain.progress_log import Logs, Reporting
from mlm_pretrain.reports.verdict import closing_words
from mlm_pretrain.run.metric import loss_margin
from mlm_pretrain.run.progress import ShardSlice
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.training.checkpoint_writer import CheckpointWriter

_CHECK_RECORDS = 4096  # between two checks for divergence, if nothing gives cause for one


class HookCheck(Callback):
    """Comes after users' callbacks, which may have hooked or changed the network at any of these moments."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._learner = trainer.learner

    def _check(self, *_: object) -> None:
        self._learner.check_hooks()

    on_train_begin = on_batch_begin = on_batch_end = on_epoch_end = on_train_end = _check


class DivergenceCheck(Callback):
    """Checks the model now and then, so that a divergence is found soon and few shards fall under suspicion."""

    def __init__(self, trainer: Trainer, monitor: DivergenceMonitor) -> None:
        super().__init__()
        self._monitor, self._step_size = monitor, trainer.optimizing.step_size
        self._checked_step, self._checked_loss, self._retired = trainer.progress.step, None, False

    def watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        for step in steps:
            self._monitor.before_step(step.new, step.shard_slices)
            yield step

    def on_dataloader_end(self, logs: Logs | None = None) -> None:
        self._retired = True

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        step, loss = logs["step"], logs["loss"]
        planned = (step >= 16 and step.bit_count() == 1) or step % math.ceil(_CHECK_RECORDS / self._step_size) == 0
        between_shards = self._retired and (step - self._checked_step) * self._step_size >= _CHECK_RECORDS / 8
        self._checked_loss = self._checked_loss or loss
        jumped = loss is not None and abs(loss - self._checked_loss) > loss_margin(logs["labels"])
        if planned or between_shards or jumped:
            self._monitor.check(step, planned=planned)
            self._checked_step, self._checked_loss = step, loss
        self._retired = False


class Evaluating(Callback):
    """Scores the held-out sets when one is new, every so many steps, and when the trainer comes to rest."""

    def __init__(
        self,
        trainer: Trainer,
        evaluator: Evaluator,
        on_line: Callable[[Logs], None],
        *,
        every_steps: int,
        at_rest: bool,
        in_order: bool,
        for_patience: bool,
        least_steps_apart: int,
    ) -> None:
        """With `in_order`, a published set is taken when its text is reached, however far ahead the producer is."""
        super().__init__()
        self._trainer, self._evaluator, self._on_line = trainer, evaluator, on_line
        self._every_steps, self._at_rest, self._in_order, self._must_warn = every_steps, at_rest, in_order, for_patience
        self._first_early = max(16, 2 * least_steps_apart)

    def before_step(self, shard_slices: Sequence[ShardSlice]) -> bool:
        """Score any new set, and return whether there was one."""
        begun = [shard.name for shard in shard_slices if not self._trainer.progress.steps_into(shard.claim)]
        is_new = self._evaluator.has_new_set(begun if self._in_order else None)
        if not self._trainer.progress.step:
            self._evaluator.published.drop_those_of_earlier_runs()
        return is_new and self._evaluate({})

    def on_train_begin(self, logs: Logs | None = None) -> None:
        is_new = self._evaluator.has_new_set([] if self._in_order else None)
        if is_new or self._is_due():  # A stop may have cut this step's evaluation short.
            self._evaluate({})

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        if self._must_warn and not self._trainer.history.scores.sets:
            log.warning("--patience has nothing to go by yet. Give the producer --held-out 0.05, or --eval-data.")
            self._must_warn = False
        if self._trainer.took_last_repeat:
            self._evaluate(logs, near_best=True)
        elif self._is_due() or logs["step"] == self._trainer.schedule.last_step:
            self._evaluate(logs)

    def on_idle(self) -> None:
        if self._evaluator.has_new_set() or self._evaluator.published.current or self._at_rest:
            self._evaluate({})

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._evaluate(logs or {})

    def mend(self, writer: CheckpointWriter) -> None:
        """For a run that rests or ends, however it came to that. Its step has been scored, and has its checkpoint."""
        if (step := self._trainer.progress.step) == self._trainer.last_finite.step:
            self._evaluator.mend(step, partial(writer.replace_model, step))

    def _is_due(self) -> bool:
        """Published text may last for only a few steps, so it is also scored after 16, 24, 32, 48, 64 ... of them."""
        step = self._trainer.progress.step
        age = step - self._trainer.history.scores.newest_since
        is_early = self._first_early <= age < self._every_steps and (age // 3 if age % 3 == 0 else age).bit_count() == 1
        delivery = self._trainer.progress.delivery
        is_repeating = delivery is not None and len(delivery.round_ends) > 1  # Each round ends with a score.
        has_sets = bool(self._evaluator.published.current or self._evaluator.task)
        return step % self._every_steps == 0 or (is_early and not is_repeating and has_sets)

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
    """Takes checkpoints of `trainer.last_finite`, or the shards of a streak of skipped steps would be deleted.

    New bests may come faster than a disk takes them, so one that follows a checkpoint closely waits in memory.
    """

    def __init__(
        self,
        trainer: Trainer,
        writer: CheckpointWriter,
        settings: CheckpointSettings,
        saved_step: int | None,
        monitor: DivergenceMonitor,
    ) -> None:
        super().__init__()
        self._monitor = monitor
        self._trainer, self._writer, self._settings, self._is_best = trainer, writer, settings, trainer.is_at_its_best
        self._taken_step = saved_step
        self._retired = self._is_due = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.save_if_best()

    def save_if_best(self) -> None:
        if self._would_take_best():
            self._take()
        self._writer.write_if_affordable()

    def on_dataloader_end(self, logs: Logs | None = None) -> None:
        self._retired = True

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        settings = self._settings
        is_milestone = logs["step"] % settings.milestone_steps == 0
        by_steps = is_milestone or logs["step"] % settings.checkpoint_every_steps == 0
        self._is_due |= by_steps or self._trainer.took_short_step or self._trainer.took_last_repeat
        may_save = not self._is_skipping() and (not self._is_on_trial() or self._is_best() or is_milestone)
        self.save_if_best()
        if may_save and (self._is_due or (not self._writer.is_busy() and self._retired and self._writer.has_rested())):
            self._save()

    def on_idle(self) -> None:
        if not self._writer.is_busy() and not self._is_skipping() and self._trainer.progress.step:
            self._save()
        self.save_if_best()
        self._writer.write()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._save()
        self._writer.wait()

    def _is_on_trial(self) -> bool:
        """Whether the rate is rising to a raised --lr. Its harm shows late, and must not displace good checkpoints."""
        return self._trainer.is_rising and self._monitor.has_higher_lr()

    def _is_skipping(self) -> bool:
        return self._trainer.last_finite != self._trainer.progress

    def _would_take_best(self) -> bool:
        return self._is_best() and not self._is_skipping()

    def _save(self) -> None:
        self._take()
        self._writer.write()
        self._is_due = False

    def _take(self) -> None:
        progress = self._trainer.last_finite
        if progress.step != self._taken_step:
            state = self._monitor.check_for_checkpoint(
                self._trainer.progress.step, progress.step, on_trial=self._is_on_trial()
            )
            self._writer.take(progress, state, outdoes_held=self._would_take_best())
            self._taken_step = progress.step
        self._retired = False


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

    def watch(self, steps: Iterator[Step]) -> Iterator[Step]:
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
        """While data that is due does not come. Scoring now would make the run depend on how long it waits."""
        self.reporting.on_idle()
        self.checkpointing.on_idle()

    def on_idle(self) -> None:
        history, step = self.trainer.history, self.trainer.progress.step
        self.evaluating.on_idle()
        self.on_stall()
        self.trainer.budget.on_idle(step)
        if self._judged != (news := (bool(step), history.scores)) and not self.writer.is_busy():
            self.checkpointing.on_idle()  # The writer may have been busy until now.
            if self.trainer.learner.ema:  # Without one, later text would go on from the blend.
                self.evaluating.mend(self.writer)
            self._judged = news[0], history.scores
            self.writer.settle()
            ends_now = self.settings["inputs"] and not self.settings["watch"]  # and then says the same
            if step and not ends_now:
                log.info("at rest at step %d. %s", step, closing_words(history, self.settings))
