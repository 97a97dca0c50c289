"""RoBERTa: BERT under other names, with positions that count from the pad id."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from mlm_pretrain.models.architecture import Values
from mlm_pretrain.models.families.bert import Bert
from mlm_pretrain.models.forward import Network
from mlm_pretrain.text.records import Ids


@dataclass(frozen=True, kw_only=True)
class Roberta(Bert):
    pad_token_id: int = 1

    transformers_class, prefix = "RobertaForMaskedLM", "roberta"
    head: ClassVar = {
        "mlmDense": "lm_head.dense",
        "mlmLayerNorm": "lm_head.layer_norm",
        "mlmDecoder": "lm_head.decoder",
        "mlmBias": "lm_head.bias",
    }

    def for_bert4torch(self) -> Values:
        return super().for_bert4torch() | {"custom_position_ids": "start_at_padding"}

    def adjust(self, network: Network, dropout: float | None) -> None:
        super().adjust(network, dropout)
        network.embeddings.position_embeddings.padding_idx = self.pad_token_id

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1

    def positions(self, ids: Ids) -> Ids:
        counted = ids != self.pad_token_id  # A pad id is skipped wherever it stands.
        return np.cumsum(counted) * counted + self.pad_token_id
