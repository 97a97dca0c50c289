"""Llama: rotary positions, RMS norms, a gated feed-forward, and heads that share keys and values."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.models.architecture import Values, derived
from mlm_pretrain.models.decoder import Decoder, TunedDecoder
from mlm_pretrain.models.forward import Network
from mlm_pretrain.models.tuned.attention import rotate

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")


class TunedLlama(TunedDecoder):
    called = ("word_embeddings",)

    def _place(self, words: Tensor, positions: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        frequencies = self.network.decoderLayer[0].multiHeadAttention.relative_positions_encoding.inv_freq
        angles = positions[:, None, None] * frequencies
        return words, (angles.cos(), angles.sin())

    def _project(self, layer: Network, hidden: Tensor, places: tuple[Tensor, Tensor]) -> list[Tensor]:
        query, key, value = super()._project(layer, hidden, places)
        query, key = rotate(query, *places), rotate(key, *places)
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        return [query, key, value]

    def _widen(self, feed: Network, inputs: Tensor) -> Tensor:
        return super()._widen(feed, inputs) * self._linear(feed.intermediateDense2, inputs)

    def _norm(self, norm: Network, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden, norm.normalized_shape, norm.weight, norm.eps)


@dataclass(frozen=True, kw_only=True)
class Llama(Decoder):
    num_key_value_heads: int = derived(lambda values: values["num_attention_heads"])
    head_dim: int = derived(lambda values: values["hidden_size"] // values["num_attention_heads"])
    rope_theta: float = 10_000.0
    max_position_embeddings: int = 2048
    hidden_act: str = "silu"
    layer_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    hidden_dropout_prob: float = 0.0
    embedding_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0

    transformers_class, tuned = "LlamaForCausalLM", TunedLlama
    prefix, parts = "model", ("embed_tokens", "layers", "norm")
    keys: ClassVar = {
        **{key: key for key in (*_SIZES, "intermediate_size", "max_position_embeddings", "hidden_act", "rope_theta")},
        "rms_norm_eps": "layer_norm_eps",
        "attention_dropout": "attention_probs_dropout_prob",
    }

    @classmethod
    def translate(cls, stated: Values) -> Values:
        for key in ("rope_scaling", "rope_parameters"):
            if isinstance(rope := stated.get(key), dict):
                stated = stated | {"rope_type": rope.get("type", stated.get("rope_type", "default"))} | rope
        return super().translate(stated)

    @classmethod
    def assumed(cls, stated: Values) -> Values:
        return {"attention_bias": False, "mlp_bias": False, "rope_type": "default"}

    @classmethod
    def feed_forward_width(cls, width: int) -> int:
        return 64 * round(width / 24)  # Three matrices of this width have about as many parameters as the usual two.

    def problem(self) -> str | None:
        if problem := super().problem():
            return problem
        if self.num_attention_heads % self.num_key_value_heads:
            return "num_attention_heads is not a multiple of num_key_value_heads. Change one of the two."
        if self.head_dim % 2:
            return f"rotary positions need heads of an even width, not {self.head_dim}. Change head_dim."
        return None

    def for_bert4torch(self) -> Values:
        return super().for_bert4torch() | {
            "attention_head_size": self.head_dim,
            "layer_norm_mode": "rmsnorm",
            "norm_mode": "rmsnorm",
            "pos_emb_type": "rotary",
            "rope_rank": "updown",
            "mlp_type": "LlamaFeedForward",
            "use_bias": False,
        }
