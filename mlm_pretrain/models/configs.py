"""From a size or a config file to an Architecture."""

import json
from collections.abc import Sequence
from dataclasses import MISSING, fields
from pathlib import Path

from mlm_pretrain.common import UserError, hub
from mlm_pretrain.config.families import FAMILIES, SIZES
from mlm_pretrain.models.adapter import Adapted
from mlm_pretrain.models.architecture import Architecture, Values
from mlm_pretrain.models.families import family

CONFIG_FILES = ("config.json", "bert_config.json", "bert4torch_config.json")

_HEAD_WIDTH = 64
# The activations that both libraries know by the same name.
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "quick_gelu", "relu", "silu", "swish", "mish")
_BERT4TORCH_KEYS = {
    "max_position": "max_position_embeddings",
    "dropout_rate": "hidden_dropout_prob",
    "tie_emb_prj_weight": "tie_word_embeddings",
}
_SUPPORTED = f"The supported architectures are {', '.join(FAMILIES)}, and transformers' other masked encoders."


def of_size(size: str, vocab_size: int, model_type: str = "bert") -> Architecture:
    layers, width = SIZES[size]
    stated = {
        "model_type": model_type,
        "vocab_size": vocab_size,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // _HEAD_WIDTH,
        "intermediate_size": family(model_type).feed_forward_width(width),
        "max_position_embeddings": Architecture.max_position_embeddings,
        "tie_word_embeddings": True,
    }
    kind = family(model_type)
    return kind.of(stated | kind.of_any_size, size) if issubclass(kind, Adapted) else _from_values(stated, size)


def find_config(folder: Path) -> Path:
    for name in CONFIG_FILES:
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"{folder} is not a model folder: it has none of {', '.join(CONFIG_FILES)}. Check the path.")


def read_config(path: Path, vocab_size: int | None = None) -> Architecture:
    """Read a config file of transformers, Google or bert4torch. `vocab_size` serves if the file has none."""
    hub.refuse_pointer(path)
    try:
        stated = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not a model's JSON config ({error}). Give a config file or a folder.") from None
    if not isinstance(stated, dict):
        raise UserError(f"{path} is not a model's config, which is a JSON object. Give a config file or a folder.")
    if isinstance(kind := stated.get("model_type"), str) and issubclass(adapted := family(kind), Adapted):
        try:
            return adapted.of(({"vocab_size": vocab_size} if vocab_size else {}) | stated, path)
        except LookupError:
            raise UserError(f"{path}: the architecture {kind!r} is not supported. {_SUPPORTED}") from None
    stated = {_BERT4TORCH_KEYS.get(key, key): value for key, value in stated.items() if value is not None}
    if issubclass(family(kind := _model_type(stated)), Adapted):  # Only transformers' own config describes one.
        raise UserError(f"{path}: the architecture {kind!r} is not supported. {_SUPPORTED}")
    stated = family(kind).translate({"vocab_size": vocab_size, **stated, "model_type": kind})
    for key, value in family(kind).assumed(stated).items():
        if stated.get(key, value) != value:
            unsupported = f"a {kind} model with {key} = {stated[key]!r} is not supported"
            raise UserError(f"{path}: {unsupported}. Choose one with {value!r}. {_SUPPORTED}")
    return _from_values(stated, path)


def _model_type(stated: Values) -> str:
    named = str(stated.get("model_type", stated.get("model", "bert")))
    if "model_type" not in stated and named in ("bert", "roberta"):
        # To bert4torch the two names mean one class, and only the numbering of positions tells them apart.
        return "roberta" if stated.get("custom_position_ids") == "start_at_padding" else "bert"
    return named


def _from_values(stated: Values, source: Path | str) -> Architecture:
    kind = family(stated["model_type"])
    values: Values = {}
    for field in fields(kind):
        key, default = field.name, field.metadata["default"](values) if field.metadata else field.default
        value = values[key] = stated.get(key, default)
        if value is None or value is MISSING:
            raise UserError(f"{source} does not give {key}. Add it.")
        if type(value) not in ((int, float) if field.type is float else (field.type,)):
            raise UserError(f"{source}: {key} is {value!r}, which is of the wrong type. Correct it.")
        if key.endswith("_prob") and not 0 <= value < 1:
            raise UserError(f"{source}: {key} is {value}, but must be at least 0 and below 1. Correct it.")
        if type(value) in (int, float) and not key.endswith(("_prob", "_id")) and not value > 0:
            raise UserError(f"{source}: {key} is {value}, but must be above 0. Correct it.")
    architecture = kind(**values)
    if problem := architecture.problem():
        raise UserError(f"{source}: {problem}")
    if (activation := architecture.hidden_act) not in _ACTIVATIONS:
        raise UserError(f"{source}: hidden_act {activation!r} is not supported. Use {', '.join(_ACTIVATIONS)}.")
    return architecture


def fine_tuned_head(architectures: Sequence[str] | None) -> str | None:
    """As the names of transformers' classes end, if the model is a classifier or a tagger."""
    heads = ("SequenceClassification", "TokenClassification")
    return next((head for head in heads for name in architectures or () if name.endswith(f"For{head}")), None)


def is_fine_tuned(name: str) -> bool:
    try:
        return bool(
            fine_tuned_head(json.loads((hub.locate(name, CONFIG_FILES) / "config.json").read_bytes())["architectures"])
        )
    except (OSError, ValueError, LookupError, TypeError):  # Loading it will say what is wrong.
        return False
