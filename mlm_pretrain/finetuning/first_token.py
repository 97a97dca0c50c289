"""Where a classifier's head reads only the first token, run the last feed-forward for that token alone.

The result is the same. In a model of two layers, the other tokens' would be a third of the work.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

# In these families, the last layer's norm after attention is where tokens have ceased to depend on one another.
_NORMS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "electra"), "encoder.layer.{}.attention.output.LayerNorm"),
    "distilbert": "transformer.layer.{}.sa_layer_norm",
}


def only_first_token(network: Any) -> AbstractContextManager[Any]:
    config, is_classifier = network.config, type(network).__name__.endswith("ForSequenceClassification")
    if not is_classifier or config.model_type not in _NORMS or config.chunk_size_feed_forward:
        return nullcontext()
    norm = network.base_model.get_submodule(_NORMS[config.model_type].format(config.num_hidden_layers - 1))
    return norm.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
