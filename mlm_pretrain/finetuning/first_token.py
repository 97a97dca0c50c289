"""Where a classifier's head reads only the first token, run the last feed-forward for that token alone.

The result is the same. In a model of two layers, the other tokens' would be a third of the work.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mlm_pretrain.config.families import FAMILIES


def only_first_token(network: Any) -> AbstractContextManager[Any]:
    config, is_classifier = network.config, type(network).__name__.endswith("ForSequenceClassification")
    family = FAMILIES.get(config.model_type)
    if not (is_classifier and family and family.attention_norm) or config.chunk_size_feed_forward:
        return nullcontext()
    # From the last layer's on, no token depends on another.
    norm = network.base_model.get_submodule(family.attention_norm.format(config.num_hidden_layers - 1))
    return norm.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
