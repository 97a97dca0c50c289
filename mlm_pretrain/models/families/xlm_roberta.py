"""XLM-R: RoBERTa with another class in transformers."""

from mlm_pretrain.models.families.roberta import Roberta


class XlmRoberta(Roberta):
    transformers_class = "XLMRobertaForMaskedLM"
