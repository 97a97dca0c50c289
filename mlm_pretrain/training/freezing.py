"""--freeze: train only the upper layers."""

import re
from typing import Literal

from torch.nn import Parameter

from mlm_pretrain.common import UserError, counted
from mlm_pretrain.models.model import Model

_EMBEDDINGS = re.compile(r"embed|_emb\b")  # with their norm, and their projection to the layers' width


def freeze(model: Model, lowest: int | Literal["embeddings"] | None) -> dict[str, Parameter]:
    """Freeze the embeddings and so many layers above them, and return those parameters."""
    if lowest is None:
        return {}
    network, layers, count = model.network, model.layers, 0 if lowest == "embeddings" else lowest
    if count > len(layers):
        has = f"has {counted(len(layers), 'layer')}" if layers else "has no layers with weights of their own"
        raise UserError(f"--freeze {count}: this model {has}. Give fewer, or --freeze embeddings.")
    above = {parameter for layer in layers[count:] for parameter in layer.parameters()}
    below = {parameter for layer in layers[:count] for parameter in layer.parameters()}
    return {
        name: parameter.requires_grad_(False)
        for name, parameter in network.named_parameters()
        if parameter in below or (_EMBEDDINGS.search(name) and parameter not in above)
    }
