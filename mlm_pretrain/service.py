"""The trainer's life: take the run folder, pick up where it was, put the parts together, and tidy up."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from bert4torch.callbacks import Callback

from mlm_pretrain.callbacks import Checkpointing, Evaluating, Reporting, Sampling
from mlm_pretrain.common import counted, files, log
from mlm_pretrain.config import recipes
from mlm_pretrain.config.train import (
    REPLAY,
    CheckpointSettings,
    DeviceSettings,
    EvaluationSettings,
    ModelSettings,
    OptimizingSettings,
    SpoolSettings,
    TrainConfig,
)
from mlm_pretrain.dataset import StepStream
from mlm_pretrain.evaluation.corpus import CorpusReader
from mlm_pretrain.evaluation.held_out import load_sets
from mlm_pretrain.loop import Trainer
from mlm_pretrain.models.loading import load_model, start_model
from mlm_pretrain.models.model import Model
from mlm_pretrain.ranks.launcher import is_worker
from mlm_pretrain.ranks.worker import work
from mlm_pretrain.run import recovery
from mlm_pretrain.run.activity import Activity
from mlm_pretrain.run.checkpoints import Checkpoint, Checkpoints
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.run.sample import Sample
from mlm_pretrain.run.settings import Settings
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.reader import Cancelled
from mlm_pretrain.spool.supply import Claim, Supply
from mlm_pretrain.stream.anchor import load_anchor
from mlm_pretrain.stream.backlog import MIXED_SHARDS, Backlog
from mlm_pretrain.stream.rehearsal import Rehearsal, divide_step
from mlm_pretrain.training.checkpoint_writer import CheckpointWriter, restore_learner, tidy
from mlm_pretrain.training.device import choose_device
from mlm_pretrain.training.first_model import keep_first_model
from mlm_pretrain.training.step import Learner, Prepared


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
    run = RunFolder(given.out)
    with run.locked():
        settings = Settings(run)
        settings.check_spool(given.spool)
        checkpoint = Checkpoints(run).recover()
        if checkpoint and not checkpoint.progress.step and not settings.fits(given):
            log.info("%s has trained nothing yet, so it starts afresh with the new settings", given.out)
            files.remove(run.evaluations)
            Checkpoints(run).clear()
            checkpoint = None
        model, config = _load(given, settings, checkpoint)
        if not checkpoint:
            Checkpoints(run).forget_first()
        if config.continual and settings.stored["pretrained"] and not Checkpoints(run).has_first():
            keep_first_model(Checkpoints(run), config.only(ModelSettings), None if checkpoint else model)
        optimizing, keeping = config.only(OptimizingSettings), config.only(CheckpointSettings)
        learner = make_learner(model, optimizing, config.only(DeviceSettings), max_length=config.max_length)
        if config.continual:
            learner.keep_average()
        if checkpoint:
            restore_learner(learner, checkpoint.folder)

        history, activity = History(run), Activity(run)
        claims = Claims(config.spool.absolute(), settings.run_id, history.record_quarantined, keep=config.keep_shards)
        with recovery.holding(run, claims), activity.running():
            progress = recovery.rewind(checkpoint, history, claims)
            tidy(Checkpoints(run), history, keeping)
            trainer = Trainer(
                learner, optimizing, run, history, progress, lambda: stop.is_set() or run.stop_requested()
            )
            trainer.config = config
            _announce(learner, config, checkpoint, claims)
            if not trainer.is_finished():
                with suppress(Cancelled):  # by a stop, while text was being read
                    _fit(trainer, config, claims, activity, callbacks, checkpoint, _mask_rate_warning(given, config))
                tidy(Checkpoints(run), history, keeping)  # The last evaluation may have come after the last checkpoint.
            _conclude(trainer, claims, activity)


def _load(config: TrainConfig, settings: Settings, checkpoint: Checkpoint | None) -> tuple[Model, TrainConfig]:
    """The model to train, and the settings with nothing left open."""
    if checkpoint:
        config = settings.resume(config)
        model = load_model(str(checkpoint.folder), recipes.dropout_for(config))
        pretrained = settings.stored["pretrained"]
    else:
        model = start_model(config.only(ModelSettings), recipes.dropout_for(config), config.seed)
        pretrained = model.pretrained
    replay = REPLAY * config.continual if config.replay is None else config.replay
    divide_step(config.step_size, replay, anchor=bool(config.anchor))  # A refusal comes before anything is stored.
    config = replace(config, objective=model.objective.name, replay=replay)
    config = recipes.resolve(config, pretrained, model.architecture.hidden_size)
    settings.save(config, pretrained=pretrained, resumed=bool(checkpoint))
    return model, config


def _stream(
    trainer: Trainer, config: TrainConfig, claims: Claims, reader: CorpusReader, on_claim: Callable[[Claim], None]
) -> tuple[Supply, Rehearsal, StepStream[Prepared]]:
    run, model, start, spool = trainer.run, trainer.learner.model, trainer.progress, config.only(SpoolSettings)
    first_claim = recovery.next_claim_number(start, trainer.history)
    supply = Supply(claims, model.expected, spool, first_claim, config.step_size, config.seed)
    backlog = Backlog(supply, start, MIXED_SHARDS if config.continual else 1, config.seed, on_claim)
    labeller = model.objective.labeller(model.tokenizer, config.mask_rate or 0.0)
    replay = Sample(run.replay, start.replay) if config.replay else None
    anchor = load_anchor(config.anchor, run.anchor, reader) if config.anchor else None
    rehearsal = Rehearsal(replay, anchor, config.replay or 0.0, labeller, config.step_size, config.seed)
    stream = StepStream(backlog, rehearsal, labeller, trainer.learner.prepare, spool, start.records, config.seed)
    return supply, rehearsal, stream


def _fit(
    trainer: Trainer,
    config: TrainConfig,
    claims: Claims,
    activity: Activity,
    callbacks: Sequence[Callback],
    checkpoint: Checkpoint | None,
    on_claim: Callable[[Claim], None],
) -> None:
    learner, model, start = trainer.learner, trainer.learner.model, trainer.progress
    keeping = config.only(CheckpointSettings)
    sampling = Sampling(trainer, config.only(EvaluationSettings), config.seed)
    reader = CorpusReader(model, config.max_length, config.spool, trainer.is_stopping)
    held_out = load_sets(config.eval_data, reader)
    supply, rehearsal, stream = _stream(trainer, config, claims, reader, on_claim)
    writer = CheckpointWriter(
        learner,
        Checkpoints(trainer.run),
        trainer.history,
        claims,
        keeping,
        sync_stream=rehearsal.sync,
        stopping=trainer.is_stopping,
        on_disk_full=supply.pause,
    )
    reporting = Reporting(trainer, activity, tensorboard=config.tensorboard)
    evaluating = Evaluating(trainer, held_out, config.eval_every_steps, reporting.on_evaluation)
    saved_step = start.step if checkpoint else None
    checkpointing = Checkpointing(trainer, writer, keeping, saved_step, evaluating.is_at_its_best)

    def stopping() -> bool:
        return trainer.is_stopping() or (config.continual and trainer.is_finished())  # That takes no further step.

    def on_idle() -> None:
        reporting.on_idle()
        checkpointing.on_idle()

    steps = stream.steps(stopping, on_idle)
    with supply.running(), closing(writer), closing(reporting), closing(steps):
        # The user's callbacks see the step's scores, and a checkpoint holds whatever they do to the model.
        trainer.fit(steps, [reporting, evaluating, sampling, *callbacks, checkpointing])


def _announce(learner: Learner, config: TrainConfig, checkpoint: Checkpoint | None, claims: Claims) -> None:
    millions = sum(parameter.numel() for parameter in learner.model.network.parameters()) / 1e6
    log.info("%s (%.1f million parameters) on %s", config.model, millions, learner.describe())
    steps = f"{config.end or 'any number of'} steps"
    log.info(
        "%s %s: %s of %d × %d records, peak rate %g after %d steps of warm-up",
        f"resuming at step {checkpoint.progress.step} of" if checkpoint else "starting",
        *(config.out, steps, config.batch_size, config.grad_accum, config.lr, config.warmup_steps),
    )
    if config.end and (config.warmup_steps or 0) >= config.end:
        log.warning("the run ends within its warm-up, so the rate never peaks or decays. Lower --warmup-steps.")
    for other in claims.others():
        if held := other.numbers():
            advice = "is running" if other.is_live() else f"has stopped. {other.how_to_release()}"
            log.info("another run holds %s of this spool: %s %s", counted(len(held), "shard"), other.owner(), advice)


def _mask_rate_warning(given: TrainConfig, config: TrainConfig) -> Callable[[Claim], None]:
    """Say once that a rate which was asked for, directly or through a recipe, is not being used."""
    unsaid = given.mask_rate is not None or config.mask_rate != recipes.RECIPES["default"].mask_rate

    def on_claim(claim: Claim) -> None:
        nonlocal unsaid
        if unsaid and claim.contents.labelled_records:
            unsaid = False
            log.warning(
                "the mask rate of %g has no effect on %s, which is already masked. Produce shards with --mask none.",
                *(config.mask_rate, claim.name),
            )

    return on_claim


def _conclude(trainer: Trainer, claims: Claims, activity: Activity) -> None:
    saved = trainer.last_finite
    if not trainer.schedule.is_over(saved.step):
        activity.note("stopped")
        log.info("stopped at step %d. The same command resumes from %s", saved.step, trainer.run.latest)
        return
    for number in reversed(claims.numbers()):
        if number >= saved.next_claim:  # A partly trained shard stays, in case the run is extended.
            claims.give_back(number)
    activity.note("finished")
    longer = f"remove {trainer.run.finish}" if trainer.schedule.finish else "raise --max-steps"
    log.info("finished at step %d. The model is %s; to train it further, %s", saved.step, trainer.run.latest, longer)
    if held := claims.numbers():
        shards = counted(len(held), "partly trained shard")
        log.info("it still holds %s, which `mlm-pretrain release %s` gives back", shards, trainer.run.path)
