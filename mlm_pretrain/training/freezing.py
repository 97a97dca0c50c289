"""--freeze."""

from typing import Literal

from torch.nn import Parameter

from mlm_pretrain.common import UserError, counted
from mlm_pretrain.models.model import Model


def freeze(model: Model, lowest: int | Literal["embeddings"] | None) -> dict[str, Parameter]:
    """The embeddings, and so many layers above them. The backward pass then ends there. Returns what is held."""
    if lowest is None:
        return {}
    network, layers, count = model.network, model.layers, 0 if lowest == "embeddings" else lowest
    if count > len(layers):
        has = f"has {counted(len(layers), 'layer')}" if layers else "has no layers with weights of their own"
        raise UserError(f"--freeze {count}: this model {has}. Give fewer, or --freeze embeddings.")
    tables = getattr(getattr(network, "base_model", network), "embeddings", None) or network.get_input_embeddings()
    held = {parameter.requires_grad_(False) for part in (tables, *layers[:count]) for parameter in part.parameters()}
    return {name: parameter for name, parameter in network.named_parameters() if parameter in held}
