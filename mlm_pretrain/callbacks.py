"""When to check the model, evaluate, take a checkpoint and report. The work itself is elsewhere."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bert4torch.callbacks import Callback
from tqdm import tqdm

from mlm_pretrain.common import formatting, log
from mlm_pretrain.config.train import CheckpointSettings, EvaluationSettings
from mlm_pretrain.dataset import Batches, Step
from mlm_pretrain.evaluation.held_out import HeldOut
from mlm_pretrain.evaluation.probe import Probe, margin
from mlm_pretrain.evaluation.samples import continuation, encode_prompt
from mlm_pretrain.evaluation.scoring import describe, evaluate
from mlm_pretrain.loop import Trainer
from mlm_pretrain.reports.totals import mean_loss
from mlm_pretrain.run.activity import Activity
from mlm_pretrain.training.checkpoint_writer import CheckpointWriter
from mlm_pretrain.training.tensorboard import Events

Logs = dict[str, Any]

_LINE_SECONDS = 30.0
_CHECK_RECORDS = 4096  # between two looks at a model that gives no cause for one


class Guarding(Callback):
    """Looks at the model now and then, so that a ruin is found soon and few shards fall under suspicion."""

    def __init__(self, trainer: Trainer, probe: Probe) -> None:
        super().__init__()
        self._probe, self._step_size = probe, trainer.optimizing.step_size
        self._checked_step, self._checked_loss, self._retired = trainer.progress.step, None, False

    def watch(self, steps: Iterator[Step[Batches]]) -> Iterator[Step[Batches]]:
        for step in steps:
            self._probe.see(step.new, step.portions)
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
            self._probe.check(step, learning=planned)
            self._checked_step, self._checked_loss = step, loss
        self._retired = False


class Evaluating(Callback):
    """Scores the held-out sets before the first step, every so many steps, and when the data or the schedule ends."""

    def __init__(
        self, trainer: Trainer, sets: Sequence[HeldOut], every_steps: int, on_line: Callable[[Logs], None]
    ) -> None:
        super().__init__()
        self._trainer, self._sets, self._every_steps, self._on_line = trainer, sets, every_steps, on_line
        self._journal = trainer.history.evaluations
        # The last step that each set was scored at. One whose data has changed is a new set.
        self._scored = {(line["name"], line["digest"]): line["step"] for line in self._journal.read()}
        self._best_step = next(iter(trainer.history.steps_by_merit()), None)

    def is_at_its_best(self) -> bool:
        return self._best_step == self._trainer.progress.step

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self._trainer.progress.step % self._every_steps == 0:  # A stop may have cut it short.
            self._catch_up({})
        self._evaluate([one for one in self._sets if (one.name, one.digest) not in self._scored], {})

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        if logs["step"] % self._every_steps == 0 or logs["step"] == self._trainer.schedule.last_step:
            self._catch_up(logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._catch_up(logs or {})

    def _catch_up(self, logs: Logs) -> None:
        step = self._trainer.progress.step
        self._evaluate([one for one in self._sets if self._scored.get((one.name, one.digest)) != step], logs)

    def _evaluate(self, sets: Sequence[HeldOut], logs: Logs) -> None:
        step = self._trainer.progress.step
        # A finished run does not start again, so nothing would make up for its last evaluation.
        stopping = (lambda: False) if self._trainer.schedule.is_over(step) else self._trainer.is_stopping
        for held_out in sets:
            if (scores := evaluate(self._trainer.learner, held_out.records, stopping)) is None:
                return
            line = {"step": step, "name": held_out.name, **scores}
            self._on_line(line)
            self._journal.append(line | {"digest": held_out.digest, "decides": held_out is self._sets[0]})
            self._scored[held_out.name, held_out.digest] = step
            self._best_step = next(iter(self._trainer.history.steps_by_merit()), None)
            logs[f"{held_out.name}_loss"] = scores["loss"]
            log.info("step %d on %s: %s", step, held_out.name, describe(scores))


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
            with trainer.learner.finished():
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
        probe: Probe,
    ) -> None:
        super().__init__()
        self._probe = probe
        self._trainer, self._writer, self._settings, self._is_best = trainer, writer, settings, is_best
        self._saved_step = saved_step
        self._saved_at = -math.inf
        self._retired = self._owed = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self._is_best():
            self._save()

    def on_dataloader_end(self, logs: Logs | None = None) -> None:
        self._retired = True

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        settings = self._settings
        by_steps = logs["step"] % settings.checkpoint_every_steps == 0 or logs["step"] % settings.milestone_steps == 0
        self._owed |= by_steps or self._trainer.took_short_step or self._is_best()
        rested = time.monotonic() - self._saved_at >= settings.checkpoint_min_seconds
        if not self._is_skipping() and (self._owed or (not self._writer.is_busy() and self._retired and rested)):
            self._save()

    def on_idle(self) -> None:
        if not self._writer.is_busy() and not self._is_skipping() and self._trainer.progress.step:
            self._save()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._save()
        self._writer.wait()

    def _is_skipping(self) -> bool:
        return self._trainer.last_finite != self._trainer.progress

    def _save(self) -> None:
        progress = self._trainer.last_finite
        if progress.step != self._saved_step:
            self._writer.save(progress, self._probe.vouch(self._trainer.progress.step, progress.step))
            self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._retired = self._owed = False


class Reporting(Callback):
    """A progress bar on a terminal or a line every half minute in a log; the activity; and TensorBoard's events."""

    def __init__(self, trainer: Trainer, activity: Activity, *, tensorboard: bool) -> None:
        super().__init__()
        done, self._last_step = trainer.progress.step, lambda: trainer.schedule.last_step
        self._activity = activity
        self._events = Events(trainer.run.tensorboard, done) if tensorboard else None
        self._bar = tqdm(initial=done, total=self._last_step(), unit="step", dynamic_ncols=True, disable=None)
        self._unreported: list[Logs] = []
        self._reported_at = -math.inf

    def on_idle(self) -> None:
        self._activity.note("waiting")

    def on_batch_begin(self, global_step: int, local_step: int, logs: Logs | None = None) -> None:
        self._activity.note("training")

    def on_train_step_end(self, logs: Logs) -> None:
        if self._events:
            self._events.add("train", logs)

    def on_evaluation(self, line: Logs) -> None:
        if self._events:
            self._events.add(f"eval/{line['name']}", line)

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
        if self._events:
            self._events.close()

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
