"""Masked language modelling with a sampled softmax. Its training loss is an estimate, and its scores are exact."""

from mlm_pretrain.objectives.mlm import MaskedLanguageModelling


class SampledMaskedLanguageModelling(MaskedLanguageModelling):
    samples_vocabulary = True


OBJECTIVE = SampledMaskedLanguageModelling
