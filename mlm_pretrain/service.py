"""The trainer's life: take the run folder, pick up where it was, put the parts together, and tidy up."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Literal

from bert4torch.callbacks import Callback

from mlm_pretrain.callbacks import (
    BetweenSteps,
    Checkpointing,
    DivergenceCheck,
    Evaluating,
    HookCheck,
    Reporting,
    Sampling,
)
from mlm_pretrain.common import counted, files, hub, log
from mlm_pretrain.common.formatting import lines
from mlm_pretrain.common.program import show
from mlm_pretrain.config import recipes
from mlm_pretrain.config.train import (
    REPLAY,
    BudgetSettings,
    CheckpointSettings,
    DeviceSettings,
    EvaluationSettings,
    InputSettings,
    ModelSettings,
    OptimizingSettings,
    SpoolSettings,
    TrainConfig,
)
from mlm_pretrain.dataset import StepStream
from mlm_pretrain.distributed.launcher import is_worker
from mlm_pretrain.distributed.worker import work
from mlm_pretrain.evaluation.evaluator import Evaluator
from mlm_pretrain.evaluation.held_out import load_sets
from mlm_pretrain.evaluation.published import PublishedSets
from mlm_pretrain.evaluation.scoring import evaluate, evaluate_model
from mlm_pretrain.guards.blame import Divergence
from mlm_pretrain.guards.divergence import DivergenceMonitor
from mlm_pretrain.guards.junk_screen import JunkScreen, is_surely_language, judge_shard
from mlm_pretrain.guards.junk_sets import JunkFinder
from mlm_pretrain.guards.rollback import roll_back
from mlm_pretrain.hardware.device import choose_device
from mlm_pretrain.inputs.corpus import CorpusReader
from mlm_pretrain.inputs.own_producer import OwnProducer
from mlm_pretrain.loop import Trainer
from mlm_pretrain.models.loading import load_model, start_model
from mlm_pretrain.models.model import Model
from mlm_pretrain.monitoring.activity import Activity
from mlm_pretrain.monitoring.heartbeat import Heartbeat
from mlm_pretrain.monitoring.notify import Notifier
from mlm_pretrain.recovery import resume
from mlm_pretrain.reports.verdict import closing_words
from mlm_pretrain.run.budget import Budget
from mlm_pretrain.run.checkpoints import Checkpoint, Checkpoints
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.run.journal import Line
from mlm_pretrain.run.progress import Progress
from mlm_pretrain.run.settings import Settings
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.reader import Cancelled, Shard
from mlm_pretrain.spool.supply import Claim, Hooks, Supply
from mlm_pretrain.startup import announce, claim_warnings
from mlm_pretrain.stream.anchor import load_anchor
from mlm_pretrain.stream.backlog import MIXED_SHARDS, Backlog
from mlm_pretrain.stream.repeats import Repeats
from mlm_pretrain.stream.replay import ReplayMixer, divide_step
from mlm_pretrain.stream.replay_buffer import ReplayBuffer
from mlm_pretrain.text.records import Record
from mlm_pretrain.training.checkpoint_writer import CheckpointWriter, restore_learner, tidy
from mlm_pretrain.training.first_model import keep_first_model
from mlm_pretrain.training.step import Learner, PreparedStep


@dataclass(frozen=True)
class _Parts:
    """Those that last for as long as the process."""

    config: TrainConfig
    run: RunFolder
    learner: Learner
    history: History
    claims: Claims
    activity: Activity
    notifier: Notifier
    heartbeat: Heartbeat
    inputs: OwnProducer

    def tidy(self) -> None:
        tidy(self.run, self.history, self.config.only(CheckpointSettings), thin=self.config.continual)

    def screen(self) -> JunkScreen | None:
        is_on = self.config.continual if self.config.screen is None else self.config.screen
        return JunkScreen(self.learner.model.tokenizer) if is_on else None

    def budget(self, step: int, started: float) -> Budget:
        config, limits = self.config, self.config.only(BudgetSettings)
        return Budget(
            limits,
            self.run,
            self.history,
            step,
            started,
            continual=config.continual,
            eval_every_steps=config.eval_every_steps,
        )

    def saved_model(self, step: int | None = None) -> Model:
        """That of the step's checkpoint, or else of the newest, or else the one that the run began with."""
        for folder in (self.run.checkpoints / f"step-{step}", self.run.latest):
            if folder.exists():
                return load_model(str(folder))
        return start_model(self.config.only(ModelSettings), recipes.dropout_for(self.config), self.config.seed)


def run_trainer(config: TrainConfig, callbacks: Sequence[Callback], stop: threading.Event) -> int:
    """Train until the run is finished or `stop` is set, alone or as one of torchrun's workers. Return the status."""
    if is_worker():
        return work(config.only(DeviceSettings), partial(_lead, config, callbacks, stop), stop)
    _lead(config, callbacks, stop, partial(Learner, device=choose_device(config.device)))
    return 0


def _lead(
    given: TrainConfig,
    callbacks: Sequence[Callback],
    stop: threading.Event,
    make_learner: Callable[..., Learner],
) -> None:
    run, started = RunFolder(given.out), time.monotonic()
    notifier = Notifier(given.notify, run)
    heartbeat = Heartbeat(run, notifier)

    def stop_requested() -> bool:
        heartbeat.working()  # All long work asks this often.
        return stop.is_set() or run.stop_requested() or inputs.failure() is not None

    def on_quarantine(note: Line) -> None:
        notifier.send("quarantined", f"Quarantined {note['name']}: {note['reason']}", shard=note["name"])

    with closing(notifier), run.locked(), notifier.telling_of_errors(), heartbeat.beating():
        settings = Settings(run)
        with heartbeat.starting():
            learner, config, checkpoint = _pick_up(given, run, settings, make_learner)
        history, activity = History(run, on_quarantine), Activity(run)
        claims = Claims(config.spool.absolute(), settings.run_id, history.record_quarantined, keep=config.keep_shards)
        inputs, model = OwnProducer(config.only(InputSettings), run, config.spool, history), learner.model
        parts = _Parts(config, run, learner, history, claims, activity, notifier, heartbeat, inputs)
        with resume.holding(run, claims), activity.running(), closing(inputs):
            announce(config.model, config.out, learner, checkpoint, claims)
            on_claim = claim_warnings(config.mask_rate, model.tokenizer.lowercase)
            progress = _return_to(checkpoint, parts)
            while True:
                budget = parts.budget(progress.step, started)
                trainer = Trainer(
                    learner, config.only(OptimizingSettings), run, history, progress, budget, stop_requested
                )
                trainer.config = config
                try:
                    if not trainer.is_finished():
                        inputs.start(model.tokenizer, model.objective.name, min(config.max_length, model.max_length))
                        with suppress(Cancelled):  # by a stop, while text was being read
                            _fit(trainer, parts, callbacks, checkpoint, on_claim)
                    if failure := inputs.failure():
                        settings.take_back_inputs()
                        raise failure
                    return _conclude(trainer, parts)
                except Divergence as divergence:
                    checkpoint, progress = _go_back(divergence, parts)
                finally:
                    budget.note()
                    started = time.monotonic()


def _pick_up(
    given: TrainConfig, run: RunFolder, settings: Settings, make_learner: Callable[..., Learner]
) -> tuple[Learner, TrainConfig, Checkpoint | None]:
    """The learner as the newest checkpoint left it, or a new one."""
    settings.check_spool(given.spool)
    checkpoint = Checkpoints(run).recover()
    if settings.stored and not (checkpoint and checkpoint.progress.step) and not settings.fits(given):
        log.info("%s has trained nothing yet, so it starts afresh with the new settings", given.out)
        own_shards = (run.holding, run.spool) if given.inputs and settings.stored.get("inputs") else ()
        for path in (run.evaluations, run.held_out, run.budget, *own_shards):
            files.remove(path)
        Checkpoints(run).clear()
        checkpoint = None
    with hub.keeping_commits(given.spool, settings.commits() if checkpoint else {}):
        model, config = _load(given, settings, checkpoint)
    if not checkpoint:
        Checkpoints(run).forget_first()
    if config.continual and settings.stored["pretrained"] and not Checkpoints(run).has_first():
        keep_first_model(Checkpoints(run), config.only(ModelSettings), None if checkpoint else model)
    optimizing, hardware = config.only(OptimizingSettings), config.only(DeviceSettings)
    learner = make_learner(model, optimizing, hardware, max_length=config.max_length)
    if config.continual:
        learner.keep_ema()
    if checkpoint:
        restore_learner(learner, checkpoint.folder)
    return learner, config, checkpoint


def _load(config: TrainConfig, settings: Settings, checkpoint: Checkpoint | None) -> tuple[Model, TrainConfig]:
    """The model to train, and the settings with nothing left open."""
    if checkpoint:
        asked, config = config.grad_accum, settings.resume(config)
        if config.grad_accum != asked:
            log.info("the run keeps its step of %s records. --grad-accum auto is for new runs.", config.step_in_words)
        model = load_model(str(checkpoint.folder), recipes.dropout_for(config))
        pretrained = settings.stored["pretrained"]
    else:
        model = start_model(config.only(ModelSettings), recipes.dropout_for(config), config.seed)
        pretrained = model.pretrained
    if config.lowercase == "auto":
        config = replace(config, lowercase=None if model.tokenizer.has_capitals else True)
    elif config.lowercase:
        model.tokenizer.warn_if_cased()
    replay = REPLAY * config.continual if config.replay is None else config.replay
    divide_step(config.step_size_at(0), replay, anchor=bool(config.anchor))  # A refusal, before anything is stored.
    config = replace(config, objective=model.objective.name, replay=replay)
    config = recipes.resolve(config, pretrained, model.architecture.hidden_size)
    settings.save(config, pretrained=pretrained, resumed=bool(checkpoint))
    return model, config


def _return_to(checkpoint: Checkpoint | None, parts: _Parts) -> Progress:
    progress = resume.return_to(parts.run, checkpoint, parts.history, parts.claims)
    parts.tidy()
    return progress


def _go_back(divergence: Divergence, parts: _Parts) -> tuple[Checkpoint | None, Progress]:
    """To the last checkpoint, which is good, since no other is ever written."""
    checkpoint, progress = roll_back(divergence, parts.run, parts.history, parts.claims, parts.notifier)
    parts.tidy()
    parts.learner.start_over(parts.saved_model())
    if checkpoint:
        restore_learner(parts.learner, checkpoint.folder)
    return checkpoint, progress


def _stream(
    parts: _Parts, start: Progress, reader: CorpusReader, on_claim: Callable[[Claim], None]
) -> tuple[Supply, ReplayBuffer | None, ReplayMixer, StepStream[PreparedStep]]:
    config, run, model, spool = parts.config, parts.run, parts.learner.model, parts.config.only(SpoolSettings)
    hooks = Hooks(
        screen=parts.screen(),
        trained_before=parts.history.trained_before,
        has_trained=parts.history.has_trained if config.continual else None,
        on_disk_full=partial(parts.heartbeat.note_room, parts.claims.folder),
        is_producing=parts.inputs.is_producing if parts.inputs.has_an_end else None,
        producer_lacks_room=parts.inputs.lacks_room,
    )
    first_claim = resume.next_claim_number(start, parts.history)
    supply = Supply(parts.claims, model.expected, spool, first_claim, config.step_size, config.seed, hooks)
    backlog = Backlog(supply, start, MIXED_SHARDS if config.continual else 1, config.seed, on_claim)
    labeller = model.objective.labeller(model.tokenizer, config.mask_rate or 0.0)
    replay = ReplayBuffer(run.replay, start.replay) if config.replay else None
    anchor = load_anchor(config.anchor, run.anchor, reader) if config.anchor else None
    mixer = ReplayMixer(replay, anchor, config.replay or 0.0, config.step_size_at, config.seed)
    stream = StepStream(backlog, mixer, labeller, parts.learner.prepare, spool, start.records, config.seed)
    return supply, replay, mixer, stream


def _fit(
    trainer: Trainer,
    parts: _Parts,
    callbacks: Sequence[Callback],
    checkpoint: Checkpoint | None,
    on_claim: Callable[[Claim], None],
) -> None:
    config, learner, model, start = parts.config, parts.learner, parts.learner.model, trainer.progress
    keeping = config.only(CheckpointSettings)
    sampling = Sampling(trainer, config.only(EvaluationSettings), config.seed)
    reader = CorpusReader(model.tokenizer, model.expected, config.max_length, config.spool, trainer.is_stopping)
    given = load_sets(config.eval_data, reader)
    supply, replay, mixer, stream = _stream(parts, start, reader, on_claim)

    def on_disk_full(full: bool) -> None:
        supply.pause(full)
        parts.heartbeat.note_room(parts.run.path, full)

    def saved_model(step: int | None) -> Model:
        writer.wait()
        return parts.saved_model(step)

    def forget_set(digest: str) -> None:
        writer.wait()
        parts.history.forget_set(digest)
        writer.settle()

    def screen(claim: int) -> str | None:
        return None if config.screen is False else judge_shard(shard_of(claim), model.tokenizer)

    def is_language(claim: int) -> bool:
        return is_surely_language(shard_of(claim), model.tokenizer)

    def shard_of(claim: int) -> Shard:
        return Shard(parts.claims.stem(claim), model.expected)

    def stopping() -> bool:
        return trainer.is_stopping() or trainer.is_finished()

    writer = CheckpointWriter(
        learner,
        parts.run,
        parts.history,
        parts.claims,
        keeping,
        sync_stream=mixer.sync,
        stopping=trainer.is_stopping,
        on_disk_full=on_disk_full,
    )

    def loss_now(records: Sequence[Record]) -> float:
        with learner.live_weights():
            scores = [evaluate(learner, records)]
        scores += [evaluate(learner, records)] if config.continual else []
        return max(math.inf if not score or score["loss"] is None else score["loss"] for score in scores)

    def loss_at(step: int | None, records: Sequence[Record]) -> float:
        return evaluate_model(saved_model(step), records, choose_device("cpu"))["loss"] or math.inf

    folder = checkpoint.folder if checkpoint else None
    monitor = DivergenceMonitor(learner.optimizing, folder, loss_now, loss_at, screen, is_language)
    divergence_check = DivergenceCheck(trainer, monitor)
    reporting = Reporting(trainer, parts.activity, tensorboard=config.tensorboard)
    junk = JunkFinder(config.spool, parts.history.ledger, parts.screen())
    published = PublishedSets(config.spool, parts.run.held_out, model, junk, forget_set)
    evaluator = Evaluator(learner, parts.run, parts.history, given, published, writer.settle)
    evaluating = Evaluating(
        trainer, evaluator, config.eval_every_steps, reporting.on_evaluation, parts.inputs.has_an_end
    )
    saved_step = start.step if checkpoint else None
    checkpointing = Checkpointing(trainer, writer, keeping, saved_step, evaluating.is_at_its_best, monitor)
    between_steps = BetweenSteps(trainer, writer, evaluating, checkpointing, reporting, asdict(config))

    repeats = None
    if config.continual and replay is not None:
        repeats = Repeats(start, replay, config.eval_every_steps, parts.history, between_steps.score)
    steps = stream.steps(stopping, between_steps.on_idle, between_steps.on_stall, repeats)
    with supply.running(), closing(writer), closing(reporting), closing(steps):
        # The user's callbacks see the step's scores, and a checkpoint holds whatever they do to the model.
        users = [*callbacks, HookCheck(trainer)] if callbacks else []
        hooks = [reporting, divergence_check, evaluating, sampling, *users, checkpointing]
        trainer.fit(divergence_check.watch(between_steps.watch(steps)), hooks)
    parts.tidy()  # The last evaluation may have come after the last checkpoint.


def _conclude(trainer: Trainer, parts: _Parts) -> None:
    saved, run, claims = trainer.last_finite, parts.run, parts.claims
    state: Literal["finished", "stopped"] = "finished" if trainer.schedule.is_over(saved.step) else "stopped"
    same = "The same command" + ", without --again," * parts.config.again
    advice = f"{same} resumes from {run.latest}"
    if parts.inputs.has_an_end and state == "stopped" and not trainer.is_stopping():
        parts.inputs.require_trained_text(saved.step)
        advice = f"It is at rest. {same} takes only new text"
    if state == "finished":
        for number in reversed(claims.numbers()):
            if number >= saved.next_claim:  # A partly trained shard stays, in case the run is extended.
                claims.give_back(number)
        if held := claims.numbers():
            shards = counted(len(held), "partly trained shard")
            log.info("the run still holds %s, which `mlm-pretrain release %s` gives back", shards, run.path)
        limits = filter(
            None, ("--max-steps" * (saved.step >= (parts.config.max_steps or math.inf)), trainer.budget.cause)
        )
        longer = f"remove {run.finish}" if run.finish.exists() else f"raise {' and '.join(limits)}"
        advice = f"The model is {run.latest}; to train it further, {longer}"
    parts.activity.note(state)
    ending, verdict = f"{state} at step {saved.step}. {advice}.", closing_words(parts.history, asdict(parts.config))
    log.info("%s", ending if parts.config.inputs else f"{ending} {verdict}")
    if parts.config.inputs and saved.step:
        show(lines([verdict, f"The model is in {parts.config.out / run.latest.name}"]))
    parts.notifier.send(state, f"The run {ending} {verdict}", step=saved.step)
