"""The forward passes that causal families share: layers that normalise first, and a head that is applied in pieces."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward, Network
from mlm_pretrain.models.tuned import cpu
from mlm_pretrain.models.tuned.attention import Attention, causal_attention
from mlm_pretrain.models.tuned.embedding import look_up
from mlm_pretrain.models.tuned.forward import TunedForward
from mlm_pretrain.models.tuned.loss import in_pieces


class DecoderForward(Forward):
    """Every token has a label, so all the logits of a batch would take more memory than all the rest."""

    output = "lm_head"

    def predict(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        for rows, labels in in_pieces(self.hidden(batch), batch.labels, self.network.vocab_size):
            yield self.head(rows), labels

    def losses(self, batch: Batch) -> Tensor:
        def of_piece(rows: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(self.logits(rows).float(), labels, reduction="none")

        pieces = in_pieces(self.hidden(batch), batch.labels, self.network.vocab_size)
        return torch.cat([checkpoint(of_piece, *piece, use_reentrant=False) for piece in pieces])


class TunedDecoder(TunedForward, DecoderForward):
    compilable = ("_project", "_mix")

    @staticmethod
    def attentions(network: Network, device: torch.device, dtype: torch.dtype) -> dict[str, Attention]:
        return {"causal": cpu.causal_attention if device.type == "cpu" else causal_attention}

    def hidden(self, batch: Batch) -> Tensor:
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
        attention, inputs = layer.multiHeadAttention, self._norm(layer.attnLayerNorm, hidden).to(self.dtype)
        heads = (-1, attention.attention_head_size)
        return [self._linear(linear, inputs).unflatten(1, heads) for linear in (attention.q, attention.k, attention.v)]

    def _mix(self, layer: Network, hidden: Tensor, context: Tensor) -> Tensor:
        """All that comes after."""
        hidden = hidden + self._drop(self._linear(layer.multiHeadAttention.o, context))
        inner = self._widen(layer.feedForward, self._norm(layer.ffnLayerNorm, hidden).to(self.dtype))
        return hidden + self._drop(self._linear(layer.feedForward.outputDense, inner))

    def _widen(self, feed: Network, inputs: Tensor) -> Tensor:
        inner = self._linear(feed.intermediateDense, inputs)
        fused = self.network.hidden_act == "gelu_new"  # bert4torch spells it out, in eight operations.
        return F.gelu(inner, approximate="tanh") if fused else feed.intermediate_act_fn(inner)

    def _norm(self, norm: Network, hidden: Tensor) -> Tensor:
        return norm(hidden)
