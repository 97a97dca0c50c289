"""A model's shape: from a size or a config file, and as each library wants to be told it."""

import json
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.config.families import SIZES
from mlm_pretrain.models import decoder_configs
from mlm_pretrain.models.families import FAMILIES, Family
from mlm_pretrain.text.objectives import BY_MODEL_TYPE, CAUSAL, Objective

HEAD_WIDTH = 64
CONFIG_FILES = ("config.json", "bert_config.json", "bert4torch_config.json")

# The activations that both libraries know by the same name.
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "quick_gelu", "relu", "silu", "swish", "mish")
_BERT4TORCH_KEYS = {
    "max_position": "max_position_embeddings",
    "dropout_rate": "hidden_dropout_prob",
    "tie_emb_prj_weight": "tie_word_embeddings",
}
# Any other value of these keys describes a network that the families here do not compute.
_PLAIN_ENCODER = {
    "position_embedding_type": "absolute",
    "pos_emb_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "pre_layernorm": False,
}
_SUPPORTED = f"The supported architectures are {', '.join(FAMILIES)}."


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The keys of transformers' config.json that decide the network, with transformers' defaults."""

    model_type: str = "bert"
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    pad_token_id: int = 0
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def objective(self) -> Objective:
        return BY_MODEL_TYPE[self.model_type]

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1 if self.family.positions_follow_pad else 0

    def for_transformers(self) -> dict[str, Any]:
        return {"architectures": [self.family.architecture], **asdict(self), "dtype": "float32"}

    def for_bert4torch(self) -> dict[str, Any]:
        positions = {"custom_position_ids": "start_at_padding"} if self.family.positions_follow_pad else {}
        return {"model": self.family.prefix, **asdict(self), **positions}


@dataclass(frozen=True, kw_only=True)
class DecoderArchitecture(Architecture):
    """GPT-2 or Llama, under BERT's names. Token types and the pad id play no part."""

    num_key_value_heads: int
    head_dim: int
    embedding_dropout_prob: float = 0.1
    rope_theta: float = 10_000.0

    def for_transformers(self) -> dict[str, Any]:
        values = decoder_configs.to_transformers(asdict(self))
        return {"architectures": [self.family.architecture], **values, "dtype": "float32"}

    def for_bert4torch(self) -> dict[str, Any]:
        return decoder_configs.to_bert4torch(asdict(self))


def of_size(size: str, vocab_size: int, model_type: str = "bert") -> Architecture:
    layers, width = SIZES[size]
    stated = {
        "model_type": model_type,
        "vocab_size": vocab_size,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // HEAD_WIDTH,
        # Llama has three matrices where the others have two, so this gives about as many parameters.
        "intermediate_size": 64 * round(width / 24) if model_type == "llama" else 4 * width,
        "max_position_embeddings": Architecture.max_position_embeddings,
        "tie_word_embeddings": True,
    }
    return _from_values(stated, size)


def find_config(folder: Path) -> Path:
    for name in CONFIG_FILES:
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"{folder} is not a model folder: it has none of {', '.join(CONFIG_FILES)}. Check the path.")


def read_config(path: Path, vocab_size: int | None = None) -> Architecture:
    """Read a config file of transformers, Google or bert4torch. `vocab_size` serves if the file has none."""
    try:
        stated = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not a model's JSON config ({error}). Give a config file or a folder.") from None
    if not isinstance(stated, dict):
        raise UserError(f"{path} is not a model's config, which is a JSON object. Give a config file or a folder.")
    stated = {_BERT4TORCH_KEYS.get(key, key): value for key, value in stated.items() if value is not None}
    model_type = _model_type(stated, path)
    stated = {"vocab_size": vocab_size, "pad_token_id": FAMILIES[model_type].pad_id, **stated, "model_type": model_type}
    return _from_values(stated, path)


def _from_values(stated: dict[str, Any], path: Path | str) -> Architecture:
    kind: type[Architecture] = Architecture
    if BY_MODEL_TYPE[stated["model_type"]] is CAUSAL:
        kind, stated = DecoderArchitecture, decoder_configs.from_transformers(stated, path)
    values = {}
    for field in fields(kind):
        value = values[field.name] = stated.get(field.name, field.default)
        if value is None or value is MISSING:
            raise UserError(f"{path} does not give {field.name}. Add it.")
        if type(value) not in ((int, float) if field.type is float else (field.type,)):
            raise UserError(f"{path}: {field.name} is {value!r}, which is of the wrong type. Correct it.")
    architecture = kind(**values)
    _check(architecture, path)
    return architecture


def _model_type(stated: dict[str, Any], path: Path) -> str:
    model_type = str(stated.get("model_type", stated.get("model", "bert")))
    if "model_type" not in stated and model_type in ("bert", "roberta"):
        # To bert4torch the two names mean one class, and only the numbering of positions tells them apart.
        model_type = "roberta" if stated.get("custom_position_ids") == "start_at_padding" else "bert"
    if model_type not in FAMILIES:
        raise UserError(f"{path}: the architecture {model_type!r} is not supported. {_SUPPORTED}")
    if BY_MODEL_TYPE[model_type] is CAUSAL:
        return model_type
    for key, plain in {**_PLAIN_ENCODER, "embedding_size": stated.get("hidden_size")}.items():
        if stated.get(key, plain) != plain:
            raise UserError(f"{path}: a model with {key} = {stated[key]!r} is not supported. {_SUPPORTED}")
    return model_type


def _check(shape: Architecture, path: Path | str) -> None:
    for key, value in asdict(shape).items():
        if key.endswith("_prob") and not 0 <= value < 1:
            raise UserError(f"{path}: {key} is {value}, but must be at least 0 and below 1. Correct it.")
        if type(value) in (int, float) and not key.endswith(("_prob", "_id")) and not value > 0:
            raise UserError(f"{path}: {key} is {value}, but must be above 0. Correct it.")
    if not 0 <= shape.pad_token_id < shape.vocab_size:
        raise UserError(f"{path}: pad_token_id {shape.pad_token_id} is outside the vocabulary. Correct it.")
    if shape.hidden_size % shape.num_attention_heads:
        raise UserError(
            f"{path}: hidden_size {shape.hidden_size} does not divide among {shape.num_attention_heads} attention "
            "heads. Change one of the two."
        )
    if isinstance(shape, DecoderArchitecture) and shape.num_attention_heads % shape.num_key_value_heads:
        raise UserError(f"{path}: num_attention_heads is not a multiple of num_key_value_heads. Change one of the two.")
    if shape.model_type == "llama" and isinstance(shape, DecoderArchitecture) and shape.head_dim % 2:
        raise UserError(f"{path}: rotary positions need heads of an even width, not {shape.head_dim}. Change head_dim.")
    if shape.hidden_act not in _ACTIVATIONS:
        raise UserError(f"{path}: hidden_act {shape.hidden_act!r} is not supported. Use {', '.join(_ACTIVATIONS)}.")
