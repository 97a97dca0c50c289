"""What the causal families share: how both libraries are told of them, and bert4torch's own forward pass."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlm_pretrain.models.architecture import Architecture, Values
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Network
from mlm_pretrain.models.tuned.decoder import DecoderForward

Cache = list[tuple[Tensor, Tensor]]  # each layer's keys and values


class ReferenceDecoder(DecoderForward):
    """On the padded batch. Padding needs no mask, since it comes last."""

    def __call__(self, batch: Batch) -> Tensor:
        with self._autocast(batch.ids):
            return batch.at_labels(self.network([batch.token_layout.pad(batch.ids)]))

    def hidden(self, batch: Batch) -> Tensor:
        with self._autocast(batch.ids):
            return batch.at_labels(_below_head(self.network, batch.token_layout.pad(batch.ids))[0])


def next_logits(network: Network, ids: list[int], cache: Cache | None) -> tuple[Tensor, Cache]:
    """bert4torch's logits for the token after `ids`: a whole prompt, or one token that follows those in `cache`."""
    inputs = torch.tensor([ids], device=network.lm_head.weight.device)
    hidden, states = _below_head(network, inputs, use_states=True, past_key_values=cache)
    return network.lm_head(hidden[0, -1]), states["past_key_values"]


def _below_head(network: Network, ids: Tensor, **options: object) -> tuple[Tensor, dict[str, Any]]:
    states = network.apply_main_layers(**network.apply_embeddings(ids, **options))
    return network.LayerNormFinal(states["hidden_states"]), states


@dataclass(frozen=True, kw_only=True)
class Decoder(Architecture):
    """Token types and the pad id play no part."""

    embedding_dropout_prob: float = 0.1

    keys: ClassVar[dict[str, str]]  # the field for each key of its own in transformers' config.json
    head: ClassVar = {"lm_head": "lm_head"}
    reference = ReferenceDecoder

    @classmethod
    def translate(cls, stated: Values) -> Values:
        values = {cls.keys.get(key, key): value for key, value in stated.items()} | {"pad_token_id": 0}
        return values | {"hidden_act": "gelu_new"} if values.get("hidden_act") == "gelu_pytorch_tanh" else values

    def for_transformers(self) -> Values:
        values = {key: getattr(self, field) for key, field in self._saved_keys().items()}
        return {"architectures": [self.transformers_class], **values, "dtype": "float32"}

    def for_bert4torch(self) -> Values:
        return {
            "model": self.model_type,
            **{field: getattr(self, field) for field in self._saved_keys().values()},
            "attention_head_size": self.hidden_size // self.num_attention_heads,
            "segment_vocab_size": 0,
            "pre_layernorm": True,
            "final_layernorm": True,
            "pad_token_id": -100,  # No token has it: bert4torch hides one that equals the pad id wherever it stands.
        }

    def _saved_keys(self) -> dict[str, str]:
        return {
            key: key for key in ("model_type", "vocab_size", "initializer_range", "tie_word_embeddings")
        } | self.keys

    def adjust(self, network: Network, dropout: float | None) -> None:
        # bert4torch has no rate for the embeddings alone, and gives id 0 no gradient from the lookup.
        network.embeddings.dropout = torch.nn.Dropout(self.embedding_dropout_prob if dropout is None else dropout)
        network.embeddings.word_embeddings.padding_idx = None
