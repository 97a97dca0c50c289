"""What a model learns to predict, as far as the data is concerned. models/forward.py has the computing side."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.config.families import FAMILIES, ObjectiveName
from mlm_pretrain.text.masking import Masker
from mlm_pretrain.text.records import CausalRecord, Ids, Record
from mlm_pretrain.text.tokenizer import Tokenizer

# From a stored record's ids and word starts, if it has no labels of its own, to the record that is trained.
Labeller = Callable[[Ids, Ids | None, np.random.Generator], Record]


class Objective(Protocol):
    name: ObjectiveName
    bare_records: bool  # A stored record is its ids alone, with no padding and no labels.

    def check(self, tokenizer: Tokenizer) -> None:
        """Refuse a tokenizer that lacks the special tokens."""

    def labeller(self, tokenizer: Tokenizer, mask_rate: float) -> Labeller: ...

    def implied_labels(self, length: int) -> int:
        """The labels that a record of this length is sure to get, though none is stored."""


class _Masked(Objective):
    name, bare_records = "mlm", False

    def check(self, tokenizer: Tokenizer) -> None:
        tokenizer.require_masking()

    def labeller(self, tokenizer: Tokenizer, mask_rate: float) -> Labeller:
        return Masker(tokenizer, mask_rate)

    def implied_labels(self, length: int) -> int:
        return 0


class _Causal(Objective):
    name, bare_records = "causal", True

    def check(self, tokenizer: Tokenizer) -> None:
        """Every tokenizer that loads can end a document."""

    def labeller(self, tokenizer: Tokenizer, mask_rate: float) -> Labeller:
        return lambda ids, word_starts, rng: CausalRecord.of(ids)

    def implied_labels(self, length: int) -> int:
        return length - 1


MLM: Objective = _Masked()
CAUSAL: Objective = _Causal()
OBJECTIVES: dict[str, Objective] = {objective.name: objective for objective in (MLM, CAUSAL)}
BY_MODEL_TYPE = {kind: OBJECTIVES[family.objective] for kind, family in FAMILIES.items()}


def require(asked: str | None, objective: Objective, model: str) -> None:
    """Refuse an --objective that is not the model's."""
    if asked not in (None, objective.name):
        raise UserError(
            f"{model} is a model for the objective {objective.name}, but --objective is {asked}. "
            "Leave --objective out, or choose another model."
        )
