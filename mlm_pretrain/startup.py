"""A trainer's start: load the newest checkpoint or make a new model, and settle the run's settings."""

from collections.abc import Callable
from dataclasses import replace

from mlm_pretrain.common import UserError, files, hub, log
from mlm_pretrain.config import recipes
from mlm_pretrain.config.families import EMBEDDING
from mlm_pretrain.config.features import Features
from mlm_pretrain.config.train import DeviceSettings, ModelSettings, OptimizingSettings, TrainConfig
from mlm_pretrain.models.loading import load_model, start_model
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.snapshot import Snapshot
from mlm_pretrain.objectives import build_objective, load_extras, objective_class
from mlm_pretrain.objectives.base import Objective, ObjectiveSettings
from mlm_pretrain.run.checkpoints import Checkpoint, Checkpoints
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.settings import Settings
from mlm_pretrain.stream.replay import divide_step
from mlm_pretrain.text.model_kinds import MLM
from mlm_pretrain.text.sentence_modules import is_embedding_model
from mlm_pretrain.training.checkpoint_writer import restore_learner
from mlm_pretrain.training.step import Learner, LearnerSettings

MakeLearner = Callable[[Objective, LearnerSettings], Learner]


def pick_up(
    given: TrainConfig, run: RunFolder, settings: Settings, make_learner: MakeLearner
) -> tuple[Learner, TrainConfig, Checkpoint | None]:
    """The learner as the newest checkpoint left it, or a new one; and the settings with nothing left open."""
    if given.objective:
        objective_class(given.objective)  # A misspelt name is refused before anything is cleared or downloaded.
    settings.check_spool(given.spool)
    checkpoints = Checkpoints(run)
    checkpoint = checkpoints.recover()
    if settings.stored and not (checkpoint and checkpoint.progress.step) and not settings.fits(given):
        log.info("%s has trained nothing yet, so it starts afresh with the new settings", given.out)
        own_shards = (run.holding, run.spool) if given.inputs and settings.stored.get("inputs") else ()
        for path in (run.evaluations, run.held_out, run.budget, *own_shards):
            files.remove(path)
        checkpoints.clear()
        checkpoint = None
    with hub.keeping_commits(given.spool, settings.commits() if checkpoint else {}):
        objective, config = _load(given, run, settings, checkpoint)

    features = Features.of(vars(config))
    if not checkpoint:
        checkpoints.forget_first()
    is_wanted = features.keep_first_model and settings.stored["pretrained"] and not checkpoints.has_first()
    if is_wanted and (first := _first_model_again(config) if checkpoint else objective.model):
        checkpoints.keep_first(Snapshot.of(first).write)

    optimizing, hardware = config.only(OptimizingSettings), config.only(DeviceSettings)
    learner = make_learner(objective, LearnerSettings(optimizing, hardware, config.max_length, features.skip_spikes))
    if features.ema:
        learner.keep_ema()
    if checkpoint:
        restore_learner(learner, checkpoint.folder)
    return learner, config, checkpoint


def first_model(config: TrainConfig) -> Model:
    return start_model(config.only(ModelSettings), recipes.dropout_for(config), config.seed)


def _load(
    config: TrainConfig, run: RunFolder, settings: Settings, checkpoint: Checkpoint | None
) -> tuple[Objective, TrainConfig]:
    """The objective to train, and the resolved settings, which are stored once nothing can refuse them."""
    if checkpoint:
        asked, config = config.grad_accum, settings.resume(config)
        if config.grad_accum != asked:
            log.info("the run keeps its step of %s records. --grad-accum auto is for new runs.", config.step_in_words)
    elif _is_for_vectors(config):
        config = replace(config, objective=EMBEDDING, dropout=config.dropout or 0.0)
    model = load_model(checkpoint.folder, recipes.dropout_for(config)) if checkpoint else first_model(config)
    pretrained = settings.stored["pretrained"] if checkpoint else model.pretrained
    if config.lowercase == "auto":
        config = replace(config, lowercase=None if model.tokenizer.has_capitals else True)
    elif config.lowercase:
        model.tokenizer.warn_if_cased()
    replay = Features.of(vars(config)).replay
    divide_step(config.step_size_at(0), replay, anchor=bool(config.anchor))  # It refuses a step without a new record.
    config = replace(config, objective=_objective_for(config, model), replay=replay)
    shape = model.architecture
    layers, for_vectors = shape.num_hidden_layers * (model.kind == MLM), config.objective == EMBEDDING
    config = recipes.resolve(config, pretrained, shape.hidden_size, layers, for_vectors=for_vectors)
    objective = build_objective(model, config.only(ObjectiveSettings))
    if checkpoint:
        load_extras(objective, checkpoint.folder)
    objective.open(run, is_new=not (checkpoint and checkpoint.progress.step))
    settings.save(config, pretrained=pretrained, resumed=bool(checkpoint))
    return objective, config


def _is_for_vectors(config: TrainConfig) -> bool:
    if config.objective or config.from_scratch or config.weights:
        return config.objective == EMBEDDING
    return is_embedding_model(config.model)


def _objective_for(config: TrainConfig, model: Model) -> str:
    if config.objective == EMBEDDING and model.kind != MLM:
        raise UserError(
            f"{config.model} is causal, and only an encoder's vectors can be trained. Choose an encoder, or give "
            "--objective causal, which makes the vectors worse."
        )
    if not config.teacher or config.objective == EMBEDDING:
        return config.objective or ("sampled_mlm" if _gains_by_sampling(config, model) else model.kind.name)
    if model.kind != MLM:
        raise UserError(f"--teacher is for a masked model, and {config.model} is causal. Choose an encoder.")
    if config.objective not in (None, "distillation", "sampled_distillation"):
        raise UserError(f"--objective {config.objective} has no use for a --teacher. Leave one of them out.")
    return config.objective or ("sampled_distillation" if _gains_by_sampling(config, model) else "distillation")


def _gains_by_sampling(config: TrainConfig, model: Model) -> bool:
    """Whether the default recipe continues a masked model whose head takes a quarter of a step or more."""
    shape, is_default = model.architecture, Features.of(vars(config)).repeats and config.recipe == "default"
    is_head_heavy = shape.vocab_size > max(8192, 12 * shape.num_hidden_layers * shape.hidden_size)
    return is_default and model.pretrained and model.kind == MLM and bool(shape.tuned) and is_head_heavy


def _first_model_again(config: TrainConfig) -> Model | None:
    """The first model from its source, for a run that has trained without keeping a copy."""
    try:
        model = first_model(config)
    except UserError as error:
        log.warning("the first model cannot be had any more, so `export --blend` will not work: %s", error)
        return None
    if not hub.commit_of(source := str(config.weights or config.model)):
        log.info("taking %s, as it is now, for the first model of `export --blend`", source)
    return model
