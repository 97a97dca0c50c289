"""What a model learns to predict, as far as the data is concerned. models/forward.py has the computing side."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlm_pretrain.common import UserError
from mlm_pretrain.config.families import FAMILIES, ObjectiveName
from mlm_pretrain.text.masking import Masker
from mlm_pretrain.text.records import CausalRecord, Ids, Record
from mlm_pretrain.text.tokenizer import Tokenizer

# From a stored record's ids and word starts, if it has no labels of its own, to the record that is trained.
Labeller = Callable[[Ids, Ids | None, np.random.Generator], Record]


class Objective(NamedTuple):
    name: ObjectiveName
    bare_records: bool  # A stored record is its ids alone, with no padding and no labels.
    check: Callable[[Tokenizer], None]  # Refuses a tokenizer that lacks the special tokens.
    labeller: Callable[[Tokenizer, float], Labeller]  # for a mask rate
    implied_labels: Callable[[int], int]  # Those that a record of this length is sure to get, though none is stored.


def _next_tokens(ids: Ids, word_starts: Ids | None, rng: np.random.Generator) -> Record:
    return CausalRecord.of(ids)


MLM = Objective("mlm", bare_records=False, check=Tokenizer.require_masking, labeller=Masker, implied_labels=lambda _: 0)
CAUSAL = Objective(
    "causal",
    bare_records=True,
    check=lambda tokenizer: None,  # Every tokenizer that loads can end a document.
    labeller=lambda tokenizer, mask_rate: _next_tokens,
    implied_labels=lambda length: length - 1,
)
OBJECTIVES: dict[str, Objective] = {objective.name: objective for objective in (MLM, CAUSAL)}
BY_MODEL_TYPE = {kind: OBJECTIVES[family.objective] for kind, family in FAMILIES.items()}


def require(asked: str | None, objective: Objective, model: str) -> None:
    """Refuse an --objective that is not the model's."""
    if asked not in (None, objective.name):
        raise UserError(
            f"{model} is a model for the objective {objective.name}, but --objective is {asked}. "
            "Leave --objective out, or choose another model."
        )
