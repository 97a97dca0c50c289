"""The supported families, and what transformers calls their weights."""

from dataclasses import dataclass
from typing import Any

# A bert4torch module. The library is untyped, and nn.Module's stubs would hide the attributes that it adds.
Network = Any

_BERT_HEAD = {
    "mlmDense": "cls.predictions.transform.dense",
    "mlmLayerNorm": "cls.predictions.transform.LayerNorm",
    "mlmDecoder": "cls.predictions.decoder",
    "mlmBias": "cls.predictions.bias",
}
_ROBERTA_HEAD = {
    "mlmDense": "lm_head.dense",
    "mlmLayerNorm": "lm_head.layer_norm",
    "mlmDecoder": "lm_head.decoder",
    "mlmBias": "lm_head.bias",
}


@dataclass(frozen=True)
class Family:
    architecture: str  # transformers' class
    prefix: str  # of the encoder's weights, and also bert4torch's name for the family
    head: dict[str, str]  # bert4torch's attribute -> transformers' name
    pad_id: int  # where a config does not say
    positions_follow_pad: bool  # RoBERTa numbers its first token pad id + 1

    def weight_names(self, network: Network) -> dict[str, str]:
        """transformers' name for each entry of the network's state_dict, tied duplicates included."""
        encoder = network.variable_mapping(prefix=self.prefix)
        names = {}
        for name in network.state_dict():
            attribute, dot, rest = name.partition(".")
            names[name] = self.head[attribute] + dot + rest if attribute in self.head else encoder[name]
        return names


# By transformers' `model_type`.
FAMILIES = {
    "bert": Family("BertForMaskedLM", "bert", _BERT_HEAD, pad_id=0, positions_follow_pad=False),
    "roberta": Family("RobertaForMaskedLM", "roberta", _ROBERTA_HEAD, pad_id=1, positions_follow_pad=True),
    "xlm-roberta": Family("XLMRobertaForMaskedLM", "roberta", _ROBERTA_HEAD, pad_id=1, positions_follow_pad=True),
}
