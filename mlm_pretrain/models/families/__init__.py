"""A file for each family: its config, its weights' names, and its tuned pass if it has one.

To add one, write a file that names its subclass of Architecture as FAMILY, and list it in config/families.py.
"""

from importlib import import_module

from mlm_pretrain.models.architecture import Architecture


def family(model_type: str) -> type[Architecture]:
    return import_module(f"{__name__}.{model_type.replace('-', '_')}").FAMILY
