"""Masked language modelling: predict the tokens that were hidden."""

import math
from collections.abc import Sequence

from mlm_pretrain.objectives.token_prediction import TokenPrediction
from mlm_pretrain.text.masking import Masker
from mlm_pretrain.text.model_kinds import MLM
from mlm_pretrain.text.records import MakeExample, Record, StoredRecord, count_labels, fixed_random

HELD_OUT_RATE = 0.15  # whatever the run trains with, so that runs can be compared
_STEADY_LABELS = 1000


class MaskedLanguageModelling(TokenPrediction):
    kinds = (MLM,)

    def example_maker(self) -> MakeExample:
        return Masker(self.model.tokenizer, self.settings.mask_rate or HELD_OUT_RATE).example

    def held_out_examples(self, stored: Sequence[StoredRecord], *, enlarge: bool) -> list[Record]:
        """A little text has too few labels to steer a run by. Masked again, each token becomes a label about once."""
        masker = Masker(self.model.tokenizer, HELD_OUT_RATE)
        examples = [masker.example(record, fixed_random(record)) for record in stored]
        if enlarge and (labels := count_labels(examples)):
            rounds = range(1, min(math.ceil(_STEADY_LABELS / labels), round(1 / HELD_OUT_RATE)))
            examples += [masker.example(one.plain().stored(), fixed_random(one, n)) for n in rounds for one in stored]
        return examples


OBJECTIVE = MaskedLanguageModelling
