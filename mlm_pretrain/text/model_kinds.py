"""Masked and causal: the two kinds of language model, and of shard. A run's loss is chosen in objectives/."""

from collections.abc import Callable
from typing import NamedTuple

from mlm_pretrain.common import UserError
from mlm_pretrain.config.families import FAMILIES, ObjectiveName
from mlm_pretrain.text.tokenizer import Tokenizer


class ModelKind(NamedTuple):
    name: ObjectiveName  # of its plain objective, which is also what a manifest says
    bare_records: bool  # A stored record is its ids alone, with no padding and no labels.
    check: Callable[[Tokenizer], None]  # Refuses a tokenizer that lacks the special tokens.


MLM = ModelKind("mlm", bare_records=False, check=Tokenizer.require_masking)
CAUSAL = ModelKind("causal", bare_records=True, check=lambda tokenizer: None)
KINDS: dict[str, ModelKind] = {kind.name: kind for kind in (MLM, CAUSAL)}
BY_MODEL_TYPE = {model_type: KINDS[family.objective] for model_type, family in FAMILIES.items()}


def require(asked: str | None, kind: ModelKind, model: str) -> None:
    """Refuse the plain objective of the other kind."""
    if asked in KINDS and asked != kind.name:
        raise UserError(
            f"{model} is a model for the objective {kind.name}, but --objective is {asked}. "
            "Leave --objective out, or choose another model."
        )
