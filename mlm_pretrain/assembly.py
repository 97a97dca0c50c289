"""Put a run's parts together: the stream of steps, the checkpoint writer, the guards, evaluation and the callbacks."""

import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from bert4torch.callbacks import Callback

from mlm_pretrain.callbacks import BetweenSteps, Checkpointing, DivergenceCheck, Evaluating, HookCheck, Sampling
from mlm_pretrain.config import recipes
from mlm_pretrain.config.features import Features
from mlm_pretrain.config.train import (
    BudgetSettings,
    CheckpointSettings,
    EvaluationSettings,
    InputSettings,
    SpoolSettings,
    TrainConfig,
)
from mlm_pretrain.dataset import StepStream
from mlm_pretrain.evaluation.divergence_scorer import DivergenceScorer
from mlm_pretrain.evaluation.evaluator import Evaluator, UsersTask
from mlm_pretrain.evaluation.held_out import HeldOut, load_sets
from mlm_pretrain.evaluation.published import PublishedSets
from mlm_pretrain.evaluation.retrieval import RetrievalTask
from mlm_pretrain.evaluation.task import TaskProbe
from mlm_pretrain.guards.divergence import DivergenceMonitor
from mlm_pretrain.guards.junk_screen import JunkScreen
from mlm_pretrain.guards.junk_sets import JunkFinder
from mlm_pretrain.hardware.device import PRECISIONS
from mlm_pretrain.inputs.corpus import CorpusReader
from mlm_pretrain.inputs.own_producer import OwnProducer
from mlm_pretrain.loop import Trainer
from mlm_pretrain.monitoring.activity import Activity
from mlm_pretrain.monitoring.heartbeat import Heartbeat
from mlm_pretrain.monitoring.notify import Notifier
from mlm_pretrain.objectives import build_objective, load_objective
from mlm_pretrain.objectives.base import Objective
from mlm_pretrain.operations import resume
from mlm_pretrain.progress_log import Reporting, claim_warnings
from mlm_pretrain.run.budget import Budget
from mlm_pretrain.run.checkpoints import Checkpoint
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.run.journal import Line
from mlm_pretrain.run.progress import Progress
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.spool.supply import Hooks, Supply
from mlm_pretrain.startup import first_model
from mlm_pretrain.stream.anchor import load_anchor
from mlm_pretrain.stream.backlog import Backlog
from mlm_pretrain.stream.repeats import Repeats
from mlm_pretrain.stream.replay import ReplayMixer
from mlm_pretrain.stream.replay_buffer import ReplayBuffer
from mlm_pretrain.tasks.retrieval import Retrieval
from mlm_pretrain.tasks.task import Task
from mlm_pretrain.text.records import Record
from mlm_pretrain.training.checkpoint_writer import CheckpointWriter, tidy
from mlm_pretrain.training.step import Learner, PreparedStep


class Session:
    """The parts that last as long as the process. Those of `fit` are made anew after each rollback."""

    def __init__(
        self,
        config: TrainConfig,
        run: RunFolder,
        run_id: str,
        learner: Learner,
        notifier: Notifier,
        heartbeat: Heartbeat,
        stop: threading.Event,
        task: Task | Retrieval | None,
    ) -> None:
        self.config, self.features, self.run, self.learner = config, Features.of(vars(config)), run, learner
        self.notifier, self._heartbeat, self._stop = notifier, heartbeat, stop
        self.history, self.activity = History(run, self._on_quarantine), Activity(run)
        self.claims = Claims(config.spool.absolute(), run_id, self.history.record_quarantined, keep=config.keep_shards)
        self.producer = OwnProducer(config.only(InputSettings), run, config.spool, self.history, config.objective)
        self._task: UsersTask | None = None
        if task:
            self._task = (
                TaskProbe(task, learner.model) if isinstance(task, Task) else RetrievalTask(task, learner.model, run)
            )
        step_tokens = config.step_size_at(0) * min(config.max_length, learner.model.max_length)
        self._steps_apart = self._task.steps_apart(step_tokens) if self._task else 1  # for two scores
        self._screen = JunkScreen(learner.model.tokenizer)
        self._on_claim = claim_warnings(recipes.chosen_mask_rate(learner.optimizing), learner.model.tokenizer.lowercase)

    def trainer(self, progress: Progress, started: float) -> Trainer:
        config, run, history, ema = self.config, self.run, self.history, self.features.ema
        budget = Budget(config.only(BudgetSettings), run, history, progress.step, started, ema, config.eval_every_steps)
        return Trainer(self.learner, run, history, progress, budget, self._stop_requested, config)

    def tidy(self) -> None:
        tidy(self.run, self.history, self.config.only(CheckpointSettings), thin=self.features.thin_checkpoints)

    def saved_objective(self, step: int | None = None) -> Objective:
        """The objective in the step's checkpoint, or else in the newest, or else as the run began."""
        for folder in (self.run.checkpoints / f"step-{step}", self.run.latest):
            if folder.exists():
                return load_objective(folder, self.learner.objective.settings)
        return build_objective(first_model(self.config), self.learner.objective.settings)

    def fit(self, trainer: Trainer, checkpoint: Checkpoint | None, users: Sequence[Callback]) -> None:
        config, learner, model, start = self.config, self.learner, self.learner.model, trainer.progress
        self.producer.start(model.tokenizer, model.kind.name, min(config.max_length, model.max_length))
        sampling = Sampling(trainer, config.only(EvaluationSettings), config.seed)
        reader = CorpusReader(model.tokenizer, model.expected, config.max_length, config.spool, trainer.is_stopping)
        supply, mixer = self._supply(start), self._mixer(start, reader)
        learner.objective.begin(mixer.buffer, PRECISIONS[learner.precision])
        given_sets = load_sets(
            config.eval_data,
            learner.objective,
            replace(reader, pair_fields=self.producer.pair_fields),
            self.history.scores,
        )

        backlog = Backlog(supply, start, self.features.mixed_shards, config.seed, self._on_claim)
        make_example, spool = learner.objective.example_maker(), config.only(SpoolSettings)
        stream = StepStream(backlog, mixer, make_example, self._prepare, spool, start.records, config.seed)

        writer = self._writer(trainer, supply, mixer)
        monitor = self._monitor(checkpoint, writer)
        divergence_check = DivergenceCheck(trainer, monitor)
        reporting = Reporting(trainer, self.activity, tensorboard=config.tensorboard)
        evaluating = self._evaluating(trainer, given_sets, writer, reporting)
        saved_step = start.step if checkpoint else None
        checkpointing = Checkpointing(trainer, writer, config.only(CheckpointSettings), saved_step, monitor)
        between = BetweenSteps(trainer, writer, evaluating, checkpointing, reporting, vars(config))

        repeats = None
        if self.features.repeats and mixer.buffer is not None:
            round_steps = self._steps_apart, config.eval_every_steps
            repeats = Repeats(start, mixer.buffer, round_steps, self.history, between.score)
        steps = stream.steps(trainer.is_ending, between.on_idle, between.on_stall, repeats)
        # The users' callbacks see the step's scores, and a checkpoint holds whatever they do to the model.
        checked = [*users, HookCheck(trainer)] if users else []
        callbacks = [reporting, divergence_check, evaluating, sampling, *checked, checkpointing]
        with supply.running(), closing(writer), closing(reporting), closing(steps):
            trainer.fit(divergence_check.watch(between.watch(steps)), callbacks)
            if not trainer.is_stopping() or trainer.is_finished():
                evaluating.mend(writer)
        self.tidy()  # The last evaluation may have come after the last checkpoint.

    def _prepare(self, examples: list[Record], position: int) -> PreparedStep:
        return self.learner.prepare(self.learner.objective.with_targets(examples), position)

    def _supply(self, start: Progress) -> Supply:
        config, history, expected = self.config, self.history, self.learner.model.expected
        hooks = Hooks(
            screen=self._screen if self.features.screen else None,
            trained_before=history.trained_before,
            has_trained=history.has_trained if self.features.skip_copies else None,
            on_disk_full=partial(self._heartbeat.note_room, self.claims.folder),
            is_producing=self.producer.is_producing if self.producer.has_an_end else None,
            producer_lacks_room=self.producer.lacks_room,
        )
        spool, first_claim = config.only(SpoolSettings), resume.next_claim_number(start, history)
        return Supply(self.claims, expected, spool, first_claim, config.step_size, config.seed, hooks)

    def _mixer(self, start: Progress, reader: CorpusReader) -> ReplayMixer:
        config, share = self.config, self.features.replay
        buffer = ReplayBuffer(self.run.replay, start.replay) if share or self.learner.objective.needs_sample else None
        anchor = load_anchor(config.anchor, self.run.anchor, reader) if config.anchor else None
        return ReplayMixer(buffer, anchor, share, config.step_size_at, config.seed)

    def _writer(self, trainer: Trainer, supply: Supply, mixer: ReplayMixer) -> CheckpointWriter:
        def on_disk_full(full: bool) -> None:
            supply.pause(full)
            self._heartbeat.note_room(self.run.path, full)

        return CheckpointWriter(
            self.learner,
            self.run,
            self.history,
            self.claims,
            self.config.only(CheckpointSettings),
            sync_stream=mixer.sync,
            tidy=self.tidy,
            stopping=trainer.is_stopping,
            on_disk_full=on_disk_full,
        )

    def _monitor(self, checkpoint: Checkpoint | None, writer: CheckpointWriter) -> DivergenceMonitor:
        def saved(step: int | None) -> Objective:
            writer.wait()
            return self.saved_objective(step)

        def shard_of(claim: int) -> Shard:
            return Shard(self.claims.stem(claim), self.learner.model.expected)

        scorer, folder = DivergenceScorer(self.learner, saved), checkpoint.folder if checkpoint else None
        return DivergenceMonitor(scorer, self._screen, shard_of, self.learner.optimizing, self.features, folder)

    def _evaluating(
        self, trainer: Trainer, given_sets: list[HeldOut], writer: CheckpointWriter, reporting: Reporting
    ) -> Evaluating:
        def forget_set(digest: str) -> None:
            writer.wait()
            self.history.forget_set(digest)
            writer.settle()

        junk = JunkFinder(self.config.spool, self.history.ledger, self._screen if self.features.screen else None)
        published = PublishedSets(self.config.spool, self.run.held_out, self.learner.objective, junk, forget_set)
        return Evaluating(
            trainer,
            Evaluator(self.learner, self.run, self.history, given_sets, published, self._task, writer.settle),
            reporting.on_evaluation,
            every_steps=self.config.eval_every_steps,
            at_rest=self.features.score_at_rest,
            in_order=self.producer.has_an_end,
            for_patience=bool(self.config.patience),
            least_steps_apart=self._steps_apart,
        )

    def _stop_requested(self) -> bool:
        self._heartbeat.working()  # All long work asks often whether to stop, so asking is a sign of life.
        return self._stop.is_set() or self.run.stop_requested() or self.producer.failure() is not None

    def _on_quarantine(self, note: Line) -> None:
        self.notifier.send("quarantined", f"Quarantined {note['name']}: {note['reason']}", shard=note["name"])
