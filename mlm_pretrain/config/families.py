"""Which model families and sizes there are. It is here because the producer, which has no torch, asks too."""

from typing import Literal, NamedTuple

ObjectiveName = Literal["mlm", "causal"]
EMBEDDING = "embedding"  # the objective of a model that has sentence-transformers' files


class Family(NamedTuple):
    objective: ObjectiveName
    size_prefix: str | None = None  # If it has one, --model takes that and a size for a new model of this family.
    # If its classifiers read only the first token: transformers' name for the norm after a numbered layer's attention.
    attention_norm: str | None = None


_BERTS_NORM = "encoder.layer.{}.attention.output.LayerNorm"

# By transformers' `model_type`. Each is the file of that name in models/families/. Any other masked model trains
# through models/adapter.py.
FAMILIES = {
    "bert": Family("mlm", size_prefix="", attention_norm=_BERTS_NORM),
    "roberta": Family("mlm", attention_norm=_BERTS_NORM),
    "xlm-roberta": Family("mlm", attention_norm=_BERTS_NORM),
    "distilbert": Family("mlm", attention_norm="transformer.layer.{}.sa_layer_norm"),
    "modernbert": Family("mlm", size_prefix="modernbert-"),
    "gpt2": Family("causal", size_prefix=""),
    "llama": Family("causal", size_prefix="llama-"),
}
SIZES = {"tiny": (2, 128), "mini": (4, 256), "base": (12, 768), "large": (24, 1024)}  # layers, width


def as_size(model: str, objective: str | None = None) -> tuple[str, str] | None:
    """The size and the model type, if `model` names a size. Of the families with that name, `objective` chooses."""
    sized = {kind: family for kind, family in FAMILIES.items() if family.size_prefix is not None}
    found = [(size, kind) for kind in sized for size in SIZES if model == f"{sized[kind].size_prefix}{size}"]
    return min(found, key=lambda one: sized[one[1]].objective != objective, default=None)
