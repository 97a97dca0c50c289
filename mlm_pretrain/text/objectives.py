"""What a model learns to predict, as far as the data is concerned. training/passes.py has the computing side."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.config.train import ObjectiveName
from mlm_pretrain.text.masking import Masker
from mlm_pretrain.text.records import CausalRecord, Ids, Record
from mlm_pretrain.text.tokenizer import Tokenizer

# From a stored record's ids and word starts, if it has no labels of its own, to the record that is trained.
Labeller = Callable[[Ids, Ids | None, np.random.Generator], Record]


class Objective(Protocol):
    name: ObjectiveName
    model_types: tuple[str, ...]  # as in config.json; a plain size is built as the first
    bare_records: bool  # A stored record is its ids alone, with no padding and no labels.

    def check(self, tokenizer: Tokenizer) -> None:
        """Refuse a tokenizer that lacks the special tokens."""

    def labeller(self, tokenizer: Tokenizer, mask_rate: float) -> Labeller: ...

    def implied_labels(self, length: int) -> int:
        """The labels that a record of this length is sure to get, though none is stored."""


class _Masked(Objective):
    name, model_types, bare_records = "mlm", ("bert", "roberta", "xlm-roberta"), False

    def check(self, tokenizer: Tokenizer) -> None:
        tokenizer.require_masking()

    def labeller(self, tokenizer: Tokenizer, mask_rate: float) -> Labeller:
        return Masker(tokenizer, mask_rate)

    def implied_labels(self, length: int) -> int:
        return 0


class _Causal(Objective):
    name, model_types, bare_records = "causal", ("gpt2", "llama"), True

    def check(self, tokenizer: Tokenizer) -> None:
        """Every tokenizer that loads can end a document."""

    def labeller(self, tokenizer: Tokenizer, mask_rate: float) -> Labeller:
        return lambda ids, word_starts, rng: CausalRecord.of(ids)

    def implied_labels(self, length: int) -> int:
        return length - 1


MLM: Objective = _Masked()
CAUSAL: Objective = _Causal()
OBJECTIVES: dict[str, Objective] = {objective.name: objective for objective in (MLM, CAUSAL)}
BY_MODEL_TYPE = {kind: objective for objective in OBJECTIVES.values() for kind in objective.model_types}


def require(asked: str | None, objective: Objective, model: str) -> None:
    """Refuse an --objective that is not the model's."""
    if asked not in (None, objective.name):
        raise UserError(
            f"{model} is a model for the objective {objective.name}, but --objective is {asked}. "
            "Leave --objective out, or choose another model."
        )
