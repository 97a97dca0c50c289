"""Two ways from a batch to the logits at its labelled positions: bert4torch's own, and the tuned path."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.families import Network
from mlm_pretrain.models.tuned.attention import Attention
from mlm_pretrain.models.tuned.embedding import look_up

Dropout = Callable[[Tensor, float], Tensor]


class ReferenceForward:
    """bert4torch's forward pass: every layer and the head, on every position of the padded batch."""

    def __init__(self, network: Network, dtype: torch.dtype = torch.float32) -> None:
        self.network, self.dtype, self.head = network, dtype, network.mlmDecoder

    def __call__(self, batch: Batch) -> Tensor:
        layout = batch.token_layout
        ids = layout.pad(batch.ids).masked_fill(~layout.real, self.network.pad_token_id)
        with nullcontext() if self.dtype == torch.float32 else torch.autocast(ids.device.type, self.dtype):
            logits: Tensor = self.network([ids, torch.zeros_like(ids)], attention_mask=layout.real.long())[-1]
        return logits.flatten(0, 1).index_select(0, layout.places[batch.labelled])


class TunedForward:
    """The same function of the same parameters, without the work that the loss never sees.

    Tokens are rows of one matrix, with no padding. Only labelled positions reach the head, so the last layer computes
    its queries and feed-forward for them alone. Products are in `dtype`; the residual stream and norms stay in fp32.
    """

    def __init__(
        self,
        network: Network,
        dtype: torch.dtype,
        attention: Attention,
        dropout: Dropout = F.dropout,
        compiler: Callable[[Callable[..., Tensor]], Callable[..., Tensor]] = lambda function: function,
    ) -> None:
        self.network, self.dtype, self.attention, self.dropout = network, dtype, attention, dropout
        # These see only [rows, width] matrices and no lengths, so one compilation serves every batch and layer.
        self.embed, self.mix, self.transform = compiler(self._embed), compiler(self._mix), compiler(self._transform)
        self.head: torch.nn.Linear = network.mlmDecoder

    def __call__(self, batch: Batch) -> Tensor:
        return self._linear(self.head, self.hidden(batch))

    def hidden(self, batch: Batch) -> Tensor:
        """What the head is given, at the labelled positions."""
        hidden = self.embed(look_up(self.network.embeddings.word_embeddings, batch.ids), batch.positions)
        for layer in self.network.encoderLayer:
            if self.network.gradient_checkpoint and self.network.training:
                hidden = checkpoint(self._layer, layer, hidden, batch, use_reentrant=False)
            else:
                hidden = self._layer(layer, hidden, batch)
        return self.transform(hidden)

    def _embed(self, words: Tensor, positions: Tensor) -> Tensor:
        tables = self.network.embeddings
        hidden = words + tables.segment_embeddings.weight[0] + tables.position_embeddings(positions)
        return self._drop(tables.layerNorm(hidden))

    def _layer(self, layer: Network, hidden: Tensor, batch: Batch) -> Tensor:
        attention = layer.multiHeadAttention
        heads = (attention.num_attention_heads, -1)
        rate = attention.attention_probs_dropout_prob if self.network.training else 0.0

        inputs, queries = hidden.to(self.dtype), batch.token_layout
        key, value = (self._linear(linear, inputs).unflatten(1, heads) for linear in (attention.k, attention.v))
        if layer is self.network.encoderLayer[-1]:
            inputs = hidden = hidden.index_select(0, batch.labelled)
            queries = batch.label_layout
        query = self._linear(attention.q, inputs).unflatten(1, heads)
        context = self.attention(query, key, value, queries, batch.token_layout, rate)
        return self.mix(layer, hidden, context.flatten(1))

    def _mix(self, layer: Network, hidden: Tensor, context: Tensor) -> Tensor:
        """All of a layer that comes after attention."""
        hidden = layer.attnLayerNorm(hidden + self._drop(self._linear(layer.multiHeadAttention.o, context)))
        feed = layer.feedForward
        inner = feed.intermediate_act_fn(self._linear(feed.intermediateDense, hidden))
        return layer.ffnLayerNorm(hidden + self._drop(self._linear(feed.outputDense, inner)))

    def _transform(self, hidden: Tensor) -> Tensor:
        network = self.network
        hidden = network.transform_act_fn(self._linear(network.mlmDense, hidden))
        return network.mlmLayerNorm(hidden.float())

    def _linear(self, linear: torch.nn.Linear, hidden: Tensor) -> Tensor:
        return F.linear(hidden.to(self.dtype), linear.weight.to(self.dtype), linear.bias.to(self.dtype))

    def _drop(self, hidden: Tensor) -> Tensor:
        rate = self.network.dropout_rate
        return self.dropout(hidden, rate) if rate and self.network.training else hidden


Forward = ReferenceForward | TunedForward
