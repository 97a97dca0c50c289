"""Causal language modelling: predict each next token."""

from mlm_pretrain.objectives.token_prediction import TokenPrediction
from mlm_pretrain.text.model_kinds import CAUSAL
from mlm_pretrain.text.records import MakeExample, next_token_example


class CausalLanguageModelling(TokenPrediction):
    kinds = (CAUSAL,)

    def example_maker(self) -> MakeExample:
        return next_token_example


OBJECTIVE = CausalLanguageModelling
