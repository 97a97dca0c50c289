"""A file for each family: its config, its weights' names, and its tuned pass if it has one.

To add one, write a subclass of Architecture, and list its model type in config/families.py. The type names the
file and the class: `xlm-roberta` is `XlmRoberta` in xlm_roberta.py.
"""

from importlib import import_module

from mlm_pretrain.config.families import FAMILIES
from mlm_pretrain.models.adapter import Adapted
from mlm_pretrain.models.architecture import Architecture


def family(model_type: str) -> type[Architecture]:
    if model_type not in FAMILIES:
        return Adapted
    name = model_type.replace("-", "_")
    return getattr(import_module(f"{__name__}.{name}"), name.title().replace("_", ""))
