"""Pretrain masked language models on data that arrives while they train.

The names in `__all__` are the public API, and the modules are private. Each name is imported when it is first used, so
that the producer and `--help` do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlm_pretrain.api import train
    from mlm_pretrain.common.errors import UserError
    from mlm_pretrain.config.train import TrainConfig
    from mlm_pretrain.models.loading import load_model

__all__ = ["TrainConfig", "UserError", "load_model", "train"]

_MODULES = {"TrainConfig": "config.train", "UserError": "common.errors", "load_model": "models.loading", "train": "api"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
