"""What a run optimizes: a file for each objective, and so for each loss.

To add one, write a subclass of `base.Objective` in a file here, and assign it to `OBJECTIVE`. The file's name is what
--objective takes.
"""

import pkgutil
from importlib import import_module
from pathlib import Path

from safetensors.torch import load_file

from mlm_pretrain.common import UserError
from mlm_pretrain.config.families import EMBEDDING
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.models.model import Model, seeded
from mlm_pretrain.objectives.base import Objective, ObjectiveSettings
from mlm_pretrain.run.checkpoints import EXTRAS


def objective_class(name: str) -> type[Objective]:
    modules = {file.name: import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)}
    classes = {name: module.OBJECTIVE for name, module in modules.items() if hasattr(module, "OBJECTIVE")}
    if name not in classes:
        raise UserError(f"--objective must be {' or '.join(map(repr, classes))}, not {name!r}.")
    return classes[name]


def build_objective(model: Model, settings: ObjectiveSettings | None = None) -> Objective:
    """The objective that the settings name, or else the model's plain one. Its extras follow from the seed."""
    settings = settings or ObjectiveSettings()
    chosen = objective_class(name := settings.objective or (EMBEDDING if model.lacking else model.kind.name))
    if model.kind not in chosen.kinds:
        raise UserError(f"--objective {name} cannot train a model for {model.kind.name}. Choose another of either.")
    with seeded(settings.seed):
        return chosen(model, settings)


def load_objective(folder: Path, settings: ObjectiveSettings, dropout: float | None = None) -> Objective:
    """The objective on a checkpoint's model, with the extras that were trained until then."""
    return load_extras(build_objective(load_model(folder, dropout), settings), folder)


def load_extras(objective: Objective, checkpoint: Path) -> Objective:
    if (checkpoint / EXTRAS).exists():  # A run's first model has none, as they follow from the seed.
        objective.extras.load_state_dict(load_file(checkpoint / EXTRAS))
    return objective
