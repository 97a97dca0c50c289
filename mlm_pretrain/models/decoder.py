"""What the causal families share: their forward passes, and how both libraries are told of them."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mlm_pretrain.models.architecture import Architecture, Values
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward, Network
from mlm_pretrain.models.grading import graded
from mlm_pretrain.models.tuned import cpu
from mlm_pretrain.models.tuned.attention import Attention, causal_attention, flash_attention, flash_fits
from mlm_pretrain.models.tuned.embedding import look_up
from mlm_pretrain.models.tuned.forward import TunedForward
from mlm_pretrain.models.tuned.loss import in_pieces

Cache = list[tuple[Tensor, Tensor]]  # each layer's keys and values

_SHARED_KEYS = {key: key for key in ("model_type", "vocab_size", "initializer_range", "tie_word_embeddings")}


class DecoderForward(Forward):
    """Makes logits in pieces: every token has a label, so all of them would take more memory than all the rest."""

    output = "lm_head"

    def grade(self, batch: Batch) -> Tensor:
        pieces = in_pieces(self.network.vocab_size, self.encode(batch), batch.labels)
        return torch.stack([graded([self.head(rows).clone()], labels) for rows, labels in pieces]).sum(0)

    def losses(self, batch: Batch) -> Tensor:
        def of_piece(rows: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(self.logits(rows).float(), labels, reduction="none")

        pieces = in_pieces(self.network.vocab_size, self.encode(batch), batch.labels)
        return torch.cat([checkpoint(of_piece, *piece, use_reentrant=False) for piece in pieces])


class ReferenceDecoder(DecoderForward):
    """bert4torch's forward pass, on the padded batch. Padding needs no mask, since it comes last."""

    def calls(self, module: str) -> bool:
        return bool(module)

    def __call__(self, batch: Batch) -> Tensor:
        with self._autocast(batch.ids):
            return batch.at_labels(self.network([batch.token_layout.pad(batch.ids)]))

    def encode(self, batch: Batch) -> Tensor:
        with self._autocast(batch.ids):
            return batch.at_labels(_below_head(self.network, batch.token_layout.pad(batch.ids))[0])


class TunedDecoder(TunedForward, DecoderForward):
    """The tuned pass of a decoder whose layers normalise first."""

    compilable = ("_project", "_mix")

    @staticmethod
    def attentions(network: Network, device: torch.device, dtype: torch.dtype) -> dict[str, Attention]:
        if flash_fits(device, dtype, network.attention_head_size):
            return {"variable-length": partial(flash_attention, causal=True), "causal": causal_attention}
        return {"causal": cpu.causal_attention if device.type == "cpu" else causal_attention}

    def encode(self, batch: Batch) -> Tensor:
        network, tables = self.network, self.network.embeddings
        hidden, places = self._place(look_up(tables.word_embeddings, batch.ids), batch.positions)
        hidden = self._through(network.decoderLayer, self._layer, self._drop(hidden, tables.dropout.p), places, batch)
        return self._norm(network.LayerNormFinal, hidden.index_select(0, batch.labelled))

    def _place(self, words: Tensor, positions: Tensor) -> tuple[Tensor, Any]:
        """The first layer's input, and whatever `_project` needs to know of the positions."""
        raise NotImplementedError

    def _layer(self, layer: Network, hidden: Tensor, places: Any, batch: Batch) -> Tensor:
        query, key, value = self._project(layer, hidden, places)
        context = self.attention(query, key, value, batch.token_layout, batch.token_layout, self._attention_rate(layer))
        return self._mix(layer, hidden, context.flatten(1))

    def _project(self, layer: Network, hidden: Tensor, places: Any) -> list[Tensor]:
        """All of a layer that comes before attention."""
        attention = layer.multiHeadAttention
        projected = self._linears((attention.q, attention.k, attention.v), self._norm(layer.attnLayerNorm, hidden))
        return [rows.unflatten(1, (-1, attention.attention_head_size)) for rows in projected]

    def _mix(self, layer: Network, hidden: Tensor, context: Tensor) -> Tensor:
        """All of a layer that comes after attention."""
        hidden = hidden + self._drop(self._linear(layer.multiHeadAttention.o, context))
        inner = self._widen(layer.feedForward, self._norm(layer.ffnLayerNorm, hidden).to(self.dtype))
        return hidden + self._drop(self._linear(layer.feedForward.outputDense, inner))

    def _widen(self, feed: Network, inputs: Tensor) -> Tensor:
        inner = self._linear(feed.intermediateDense, inputs)
        fused = self.network.hidden_act == "gelu_new"  # bert4torch spells it out, in eight operations.
        return F.gelu(inner, approximate="tanh") if fused else feed.intermediate_act_fn(inner)

    def _norm(self, norm: Network, hidden: Tensor) -> Tensor:
        return norm(hidden)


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
        values = {key: getattr(self, field) for key, field in (_SHARED_KEYS | self.keys).items()}
        return {"architectures": [self.transformers_class], **values, "dtype": "float32"}

    def for_bert4torch(self) -> Values:
        return {
            "model": self.model_type,
            **{field: getattr(self, field) for field in (_SHARED_KEYS | self.keys).values()},
            "attention_head_size": self.hidden_size // self.num_attention_heads,
            "segment_vocab_size": 0,
            "pre_layernorm": True,
            "final_layernorm": True,
            "pad_token_id": -100,  # No token has it: bert4torch hides one that equals the pad id wherever it stands.
        }

    def adjust(self, network: Network, dropout: float | None) -> None:
        # bert4torch has no rate for the embeddings alone, and gives id 0 no gradient from the lookup.
        network.embeddings.dropout = torch.nn.Dropout(self.embedding_dropout_prob if dropout is None else dropout)
        network.embeddings.word_embeddings.padding_idx = None
