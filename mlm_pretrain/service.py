"""The story of a run: take its folder, pick up where it was, train, roll back if it diverges, and conclude."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Literal

from bert4torch.callbacks import Callback

from mlm_pretrain.assembly import Session
from mlm_pretrain.common import counted, log
from mlm_pretrain.common.formatting import lines
from mlm_pretrain.common.program import show
from mlm_pretrain.common.worker_process import Cancelled
from mlm_pretrain.config.train import DeviceSettings, SteeringSettings, TrainConfig
from mlm_pretrain.distributed.launcher import is_worker
from mlm_pretrain.distributed.worker import work
from mlm_pretrain.evaluation.task import read_task
from mlm_pretrain.guards.divergence import Divergence
from mlm_pretrain.guards.rollback import roll_back
from mlm_pretrain.hardware.device import choose_device
from mlm_pretrain.loop import Trainer
from mlm_pretrain.monitoring.heartbeat import Heartbeat
from mlm_pretrain.monitoring.notify import Notifier
from mlm_pretrain.operations import resume
from mlm_pretrain.progress_log import log_start
from mlm_pretrain.reports.verdict import closing_words
from mlm_pretrain.run.checkpoints import Checkpoint
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.settings import Settings
from mlm_pretrain.startup import MakeLearner, pick_up
from mlm_pretrain.training.checkpoint_writer import restore_learner
from mlm_pretrain.training.step import Learner


def run_trainer(config: TrainConfig, callbacks: Sequence[Callback], stop: threading.Event) -> int:
    """Train until the run is finished or `stop` is set, alone or as one of torchrun's workers. Return the status."""
    if is_worker():
        return work(config.only(DeviceSettings), partial(_run, config, callbacks, stop), stop)
    _run(config, callbacks, stop, partial(Learner, device=choose_device(config.device)))
    return 0


def _run(given: TrainConfig, callbacks: Sequence[Callback], stop: threading.Event, make_learner: MakeLearner) -> None:
    run, started = RunFolder(given.out), time.monotonic()
    notifier = Notifier(given.notify, run)
    heartbeat = Heartbeat(run, notifier)
    with closing(notifier), run.locked(), notifier.telling_of_errors(), heartbeat.beating():
        settings = Settings(run)
        with heartbeat.starting():
            task = read_task(given.only(SteeringSettings), given.encoding, given.inputs)
            learner, config, checkpoint = pick_up(given, run, settings, make_learner)
            session = Session(config, run, settings.run_id, learner, notifier, heartbeat, stop, task)
        with resume.holding(run, session.claims), session.activity.running(), closing(session.producer):
            log_start(config.model, config.out, learner, checkpoint, session.claims)
            trainer = _train(session, checkpoint, callbacks, started)
            if failure := session.producer.failure():
                settings.take_back_inputs()
                raise failure
            _conclude(trainer, session)


def _train(session: Session, checkpoint: Checkpoint | None, callbacks: Sequence[Callback], started: float) -> Trainer:
    """Go on from the checkpoint, and from the newest one again whenever the model diverges."""
    run, history, claims, learner = session.run, session.history, session.claims, session.learner
    progress = resume.return_to(run, checkpoint, history, claims)
    while True:
        session.tidy()
        trainer = session.trainer(progress, started)
        try:
            # A kill may have come before a finished run's last score.
            if not trainer.is_finished() or session.features.may_blend_back:
                with suppress(Cancelled):  # by a stop, while text was being read
                    session.fit(trainer, checkpoint, callbacks)
            return trainer
        except Divergence as divergence:
            checkpoint, progress = roll_back(divergence, run, history, claims, session.notifier)
            learner.start_over(session.saved_objective())
            if checkpoint:
                restore_learner(learner, checkpoint.folder)
        finally:
            trainer.budget.note()
            started = time.monotonic()


def _conclude(trainer: Trainer, session: Session) -> None:
    """Say how the run ended, what the verdict is, and how to go on."""
    config, run, step = session.config, session.run, trainer.last_finite.step
    state: Literal["finished", "stopped"] = "finished" if trainer.schedule.is_over(step) else "stopped"
    same = "The same command" + ", without --again," * config.again
    if state == "finished":
        _give_back_unbegun_shards(session, trainer.last_finite.next_claim)
        limits = filter(None, ("--max-steps" * (step >= (config.max_steps or math.inf)), trainer.budget.cause))
        longer = f"remove {run.finish}" if run.finish.exists() else f"raise {' and '.join(limits)}"
        advice = f"The model is {run.latest}; to train it further, {longer}"
    elif session.producer.has_an_end and not trainer.is_stopping():
        session.producer.require_trained_text(step)
        advice = f"It is at rest. {same} takes only new text"
    else:
        advice = f"{same} resumes from {run.latest}"
    session.activity.note(state)
    ending, verdict = f"{state} at step {step}. {advice}.", closing_words(session.history, vars(config))
    log.info("%s", ending if config.inputs else f"{ending} {verdict}")
    if config.inputs and step:
        show(lines([verdict, f"The model is in {config.out / run.latest.name}"]))
    session.notifier.send(state, f"The run {ending} {verdict}", step=step)


def _give_back_unbegun_shards(session: Session, first_unbegun: int) -> None:
    """A partly trained shard stays, in case the run is extended."""
    for number in reversed(session.claims.numbers()):
        if number >= first_unbegun:
            session.claims.give_back(number)
    if held := session.claims.numbers():
        shards = counted(len(held), "partly trained shard")
        log.info("the run still holds %s, which `mlm-pretrain release %s` gives back", shards, session.run.path)
