"""GPT-2's and Llama's settings: from transformers' names to ours, which are BERT's, and on to both libraries."""

from pathlib import Path
from typing import Any

from mlm_pretrain.common.errors import UserError

Values = dict[str, Any]

_SAME = ("model_type", "vocab_size", "initializer_range", "tie_word_embeddings")
_LLAMA_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
# transformers' name -> ours
_NAMES = {
    "gpt2": {
        **{name: name for name in _SAME},
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
        "n_positions": "max_position_embeddings",
        "activation_function": "hidden_act",
        "layer_norm_epsilon": "layer_norm_eps",
        "resid_pdrop": "hidden_dropout_prob",
        "embd_pdrop": "embedding_dropout_prob",
        "attn_pdrop": "attention_probs_dropout_prob",
    },
    "llama": {
        **{name: name for name in (*_SAME, *_LLAMA_SHAPE)},
        **{name: name for name in ("intermediate_size", "max_position_embeddings", "hidden_act", "rope_theta")},
        "rms_norm_eps": "layer_norm_eps",
        "attention_dropout": "attention_probs_dropout_prob",
    },
}
# transformers' defaults, where they are not BERT's
_DEFAULTS: dict[str, Values] = {
    "gpt2": {"max_position_embeddings": 1024, "hidden_act": "gelu_new", "layer_norm_eps": 1e-5},
    "llama": {
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "layer_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        **dict.fromkeys(("hidden_dropout_prob", "embedding_dropout_prob", "attention_probs_dropout_prob"), 0.0),
    },
}
# Any other value of these keys describes a network that bert4torch does not compute as transformers does.
_PLAIN: dict[str, Values] = {
    "gpt2": {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    "llama": {"attention_bias": False, "mlp_bias": False, "rope_type": "default"},
}

# bert4torch hides a token that equals the pad id wherever it stands, so the pad id is one that no token has.
_DECODER = {"segment_vocab_size": 0, "pre_layernorm": True, "final_layernorm": True, "pad_token_id": -100}
_BERT4TORCH: dict[str, Values] = {
    "gpt2": {"layer_norm_mode": "torch_buildin", "norm_mode": "torch_buildin"},
    "llama": {
        "layer_norm_mode": "rmsnorm",
        "norm_mode": "rmsnorm",
        "pos_emb_type": "rotary",
        "rope_rank": "updown",
        "mlp_type": "LlamaFeedForward",
        "use_bias": False,
    },
}


def from_transformers(stated: Values, source: Path | str) -> Values:
    """Our names, with the defaults filled in. A bert4torch config has our names already."""
    kind = stated["model_type"]
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := stated.get(key), dict):
            stated = stated | {"rope_type": rope.get("type", stated.get("rope_type", "default"))} | rope
    for key, plain in _PLAIN[kind].items():
        if stated.get(key, plain) != plain:
            raise UserError(
                f"{source}: a {kind} model with {key} = {stated[key]!r} is not supported. Choose one with {plain!r}."
            )
    values = _DEFAULTS[kind] | {_NAMES[kind].get(key, key): value for key, value in stated.items()}
    values["pad_token_id"] = 0  # It plays no part in a decoder.
    if values["hidden_act"] == "gelu_pytorch_tanh":
        values["hidden_act"] = "gelu_new"
    width, heads = values.get("hidden_size"), values.get("num_attention_heads")
    if type(width) is not int or type(heads) is not int or min(width, heads) < 1:
        return {"intermediate_size": 1, "num_key_value_heads": 1, "head_dim": 1} | values  # The caller refuses it.
    derived = {"num_key_value_heads": heads, "head_dim": width // heads}
    return derived | values if kind == "llama" else {"intermediate_size": 4 * width} | values | derived


def to_transformers(values: Values) -> Values:
    return {theirs: values[ours] for theirs, ours in _NAMES[values["model_type"]].items()}


def to_bert4torch(values: Values) -> Values:
    kind = values["model_type"]
    own = {ours: values[ours] for ours in _NAMES[kind].values()}
    return {"model": kind, **own, "attention_head_size": values["head_dim"], **_DECODER, **_BERT4TORCH[kind]}
