"""The training loop."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from bert4torch.callbacks import Callback, CallbackList

from mlm_pretrain.common import UserError, log
from mlm_pretrain.config.train import SET_LENGTH
from mlm_pretrain.dataset import Step
from mlm_pretrain.run import finish
from mlm_pretrain.run.budget import Budget
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.run.progress import Progress
from mlm_pretrain.training.schedules import Schedule
from mlm_pretrain.training.step import Learner, StepResult

MOST_SKIPPED_IN_A_ROW = 10

# Batch hooks fire once a step, and ours are meant to take their time when a checkpoint is due.
warnings.filterwarnings("ignore", r"Method on_batch_\w+\(\) is slow")


class Trainer:
    """Takes steps until the schedule, a budget, the data or the user ends the run. It is callbacks' `self.trainer`."""

    def __init__(
        self,
        learner: Learner,
        run: RunFolder,
        history: History,
        progress: Progress,
        budget: Budget,
        stop_requested: Callable[[], bool],
        config: object,
    ) -> None:
        self.stop_training = False  # A callback sets it to stop after the step, with a checkpoint.
        self.config = config  # All the run's settings, for users' callbacks alone.
        self.progress = progress
        self.last_finite = progress  # the progress before any streak of skipped steps that is going on
        self.schedule = Schedule(learner.optimizing)
        self.learner, self.optimizing, self.run, self.history = learner, learner.optimizing, run, history
        self.budget, self._stop_requested = budget, stop_requested
        self._last_metrics = next(history.metrics.backwards(), None)
        self._skipped, self._busy_seconds = 0, 0.0
        self.took_short_step = self.took_last_repeat = self.is_rising = False

    def is_finished(self) -> bool:
        request = finish.accept(self.run, self.progress.step, ema=self.learner.ema is not None)
        ends = filter(None, (request, self.budget.finish(self.progress.step)))
        self.schedule = Schedule(self.optimizing, min(ends, key=sum, default=None))
        return self.schedule.is_over(self.progress.step)

    def is_stopping(self) -> bool:
        if self._stop_requested():  # Other threads ask too, and must never write a stale False.
            self.stop_training = True
        return self.stop_training

    def is_ending(self) -> bool:
        return self.is_stopping() or self.is_finished()

    def is_at_its_best(self) -> bool:
        return self.history.scores.best_step == self.progress.step

    def fit(self, steps: Iterator[Step], callbacks: Sequence[Callback]) -> None:
        hooks, per_epoch = self._callback_list(callbacks), self.optimizing.steps_per_epoch
        logs: dict[str, Any] = {}
        hooks.on_train_begin()
        clock = time.perf_counter()
        while not self.is_finished() and not self.is_stopping():
            asked, self._busy_seconds = time.perf_counter(), 0.0
            if (step := next(steps, None)) is None:
                break
            waited = time.perf_counter() - asked - self._busy_seconds
            done = self.progress.step
            epoch, in_epoch = divmod(done, per_epoch)
            if in_epoch == 0 or not logs:
                hooks.on_epoch_begin(done, epoch)
            hooks.on_batch_begin(done, in_epoch)

            rate = self._next_rate(done, step.counts)
            result = self.learner.step(step.prepared, rate, self._begins_shard(step))
            seconds = time.perf_counter() - clock
            clock += seconds
            logs = _metrics(done + 1, step, rate, result, seconds, waited)
            self._record(step, result, logs)

            hooks.on_train_step_end(logs)
            for shard_slice in step.shard_slices:
                if shard_slice.retires:
                    hooks.on_dataloader_end(logs)
            hooks.on_batch_end(done, in_epoch, logs)
            if in_epoch + 1 == per_epoch:
                hooks.on_epoch_end(done, epoch, logs)
        hooks.on_train_end(logs)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Around work between two steps, so that it does not count as waiting for data."""
        began = time.perf_counter()
        yield
        self._busy_seconds += time.perf_counter() - began

    def _begins_shard(self, step: Step) -> bool:
        """A shard's second step counts too, since its first may have had only a record or two of it."""
        return any(self.progress.steps_into(shard.claim) <= 1 for shard in step.shard_slices)

    def _next_rate(self, done: int, counts: Mapping[str, int]) -> float:
        schedule, last = self.schedule, self._last_metrics
        before = last["lr"] / schedule.factor(_records(last)) if last else None
        rate, planned = schedule.rate_after(done, before), schedule.rate(done)
        if rate < planned and not self.is_rising:
            log.info("the rate rises from %.2e to %.2e over a short warm-up, rather than at once", before, planned)
        self.is_rising = rate < planned
        return rate * schedule.factor(_records(counts))

    def _callback_list(self, callbacks: Sequence[Callback]) -> CallbackList:
        hooks, per_epoch = CallbackList(callbacks), self.optimizing.steps_per_epoch
        params = {
            "epochs": -(-(self.optimizing.max_steps or SET_LENGTH) // per_epoch),
            "steps": per_epoch,
            "metrics": ["loss"],
        }
        hooks.set_all(trainer=self, model=self.learner.model.network, optimizer=self.learner.optimizer, params=params)
        return hooks

    def _record(self, step: Step, result: StepResult, logs: dict[str, Any]) -> None:
        losses = None if result.skipped else result.record_losses
        self.progress = self.history.record_step(self.progress, step.shard_slices, logs, losses)
        self.progress = replace(self.progress, replay=step.replay or self.progress.replay, delivery=step.delivery)
        self._last_metrics, self.took_short_step, self.took_last_repeat = dict(logs), step.is_short, step.is_last_repeat
        self.budget.count(logs)
        shards = ", ".join(logs.get("skipped", ())) or "none"
        if result.spike:
            log.warning("skipped step %d, whose gradient is a spike. Its shards: %s", logs["step"], shards)
        if result.finite:
            if step.counts["labels"] or not self._skipped:  # A step without labels says nothing of the weights.
                self.last_finite, self._skipped = self.progress, 0
            return
        self._skipped += 1
        log.warning("skipped step %d, whose loss or gradient is not finite. Its shards: %s", logs["step"], shards)
        if self._skipped >= MOST_SKIPPED_IN_A_ROW:
            raise UserError(
                f"{MOST_SKIPPED_IN_A_ROW} steps in a row, up to step {logs['step']}, had a loss or gradient that is "
                "not finite. None reached the weights, and their shards are kept. Resume with a lower --lr or with "
                f"--precision fp32, or go back further with `mlm-pretrain rewind {self.run.path} --to STEP`."
            )


def _records(counts: Mapping[str, int]) -> int:
    return counts["samples"] + counts.get("replayed", 0)


def _metrics(number: int, step: Step, rate: float, result: StepResult, seconds: float, waited: float) -> dict[str, Any]:
    return {
        "step": number,
        "loss": None if result.skipped else result.loss,
        "lr": rate,
        "grad_norm": result.grad_norm if result.finite else None,
        **step.counts,
        **({} if result.skipped else result.terms),
        "tokens_per_second": round(step.counts["tokens"] / seconds, 1),
        "seconds": round(seconds, 6),
        "wait_seconds": round(waited, 6),
        "time": round(time.time(), 3),
        **({"skipped": [shard_slice.name for shard_slice in step.shard_slices]} if result.skipped else {}),
    }
