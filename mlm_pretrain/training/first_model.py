"""The run's own copy of the model that it began with, for `export --blend`. Its source may change or go."""

from mlm_pretrain.common import UserError, hub, log
from mlm_pretrain.config.train import ModelSettings
from mlm_pretrain.models.loading import start_model
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.snapshot import Snapshot
from mlm_pretrain.run.checkpoints import Checkpoints


def keep_first_model(checkpoints: Checkpoints, settings: ModelSettings, model: Model | None) -> None:
    """`model` is None for a run that has trained already, which has only the source to go by."""
    if model is None:
        try:
            model = start_model(settings)
        except UserError as error:
            log.warning("the first model cannot be had any more, so `export --blend` will not work: %s", error)
            return
        if not hub.commit_of(source := str(settings.weights or settings.model)):
            log.info("taking %s, as it is now, for the first model of `export --blend`", source)
    checkpoints.keep_first(Snapshot.of(model).write)
