"""GPT-2's and Llama's forward passes. Each can stop short of the head, so that the loss can apply that in pieces."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.families import Network
from mlm_pretrain.models.forward import Dropout
from mlm_pretrain.models.tuned.attention import Attention
from mlm_pretrain.models.tuned.embedding import look_up

Cache = list[tuple[Tensor, Tensor]]  # each layer's keys and values


class ReferenceDecoder:
    """bert4torch's forward pass, on the padded batch. Padding needs no mask, since it comes last."""

    def __init__(self, network: Network, dtype: torch.dtype = torch.float32) -> None:
        self.network, self.dtype, self.head = network, dtype, network.lm_head

    def __call__(self, batch: Batch) -> Tensor:
        with self._precision(batch.ids):
            return self._labelled(self.network([batch.token_layout.pad(batch.ids)]), batch)

    def hidden(self, batch: Batch) -> Tensor:
        """What the head is given, at the labelled positions."""
        with self._precision(batch.ids):
            return self._labelled(_below_head(self.network, batch.token_layout.pad(batch.ids))[0], batch)

    def logits(self, hidden: Tensor) -> Tensor:
        with self._precision(hidden):
            return self.head(hidden)

    def _precision(self, inputs: Tensor) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(inputs.device.type, self.dtype)

    def _labelled(self, padded: Tensor, batch: Batch) -> Tensor:
        return padded.flatten(0, 1).index_select(0, batch.token_layout.places[batch.labelled])


def next_logits(network: Network, ids: list[int], cache: Cache | None) -> tuple[Tensor, Cache]:
    """bert4torch's logits for the token after `ids`: a whole prompt, or one token that follows those in `cache`."""
    inputs = torch.tensor([ids], device=network.lm_head.weight.device)
    hidden, states = _below_head(network, inputs, use_states=True, past_key_values=cache)
    return network.lm_head(hidden[0, -1]), states["past_key_values"]


def _below_head(network: Network, ids: Tensor, **options: object) -> tuple[Tensor, dict[str, Any]]:
    states = network.apply_main_layers(**network.apply_embeddings(ids, **options))
    return network.LayerNormFinal(states["hidden_states"]), states


class TunedDecoder:
    """The same function of the same parameters, with fused kernels, no padding, and no wait for the device.

    Products are in `dtype`; the residual stream, norms and rotations stay in fp32.
    """

    def __init__(
        self,
        network: Network,
        dtype: torch.dtype,
        attention: Attention,
        dropout: Dropout = F.dropout,
        compiler: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function,
    ) -> None:
        self.network, self.dtype, self.attention, self.dropout = network, dtype, attention, dropout
        # These see only matrices and no lengths, so one compilation serves every batch and layer.
        self.project, self.mix = compiler(self._project), compiler(self._mix)
        self.head: torch.nn.Linear = network.lm_head

    def __call__(self, batch: Batch) -> Tensor:
        return self.logits(self.hidden(batch))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._linear(self.head, hidden)

    def hidden(self, batch: Batch) -> Tensor:
        """What the head is given, at the labelled positions."""
        network, tables = self.network, self.network.embeddings
        hidden, turns = look_up(tables.word_embeddings, batch.ids), None
        if hasattr(tables, "position_embeddings"):
            hidden = hidden + tables.position_embeddings(batch.positions)
        else:
            frequencies = network.decoderLayer[0].multiHeadAttention.relative_positions_encoding.inv_freq
            angles = batch.positions[:, None, None] * frequencies
            turns = angles.cos(), angles.sin()
        hidden = self._drop(hidden, tables.dropout.p)
        for layer in network.decoderLayer:
            if network.gradient_checkpoint and network.training:
                hidden = checkpoint(self._layer, layer, hidden, turns, batch, use_reentrant=False)
            else:
                hidden = self._layer(layer, hidden, turns, batch)
        return _norm(network.LayerNormFinal, hidden.index_select(0, batch.labelled))

    def _layer(self, layer: Network, hidden: Tensor, turns: tuple[Tensor, Tensor] | None, batch: Batch) -> Tensor:
        rate = layer.multiHeadAttention.attention_probs_dropout_prob if self.network.training else 0.0
        query, key, value = self.project(layer, hidden, turns)
        context = self.attention(query, key, value, batch.token_layout, batch.token_layout, rate)
        return self.mix(layer, hidden, context.flatten(1))

    def _project(self, layer: Network, hidden: Tensor, turns: tuple[Tensor, Tensor] | None) -> tuple[Tensor, ...]:
        """All of a layer that comes before attention."""
        attention, inputs = layer.multiHeadAttention, _norm(layer.attnLayerNorm, hidden).to(self.dtype)
        query, key, value = (
            self._linear(linear, inputs).unflatten(1, (-1, attention.attention_head_size))
            for linear in (attention.q, attention.k, attention.v)
        )
        if turns is not None:
            query, key = _rotate(query, *turns), _rotate(key, *turns)
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        return query, key, value

    def _mix(self, layer: Network, hidden: Tensor, context: Tensor) -> Tensor:
        """All that comes after."""
        rate, feed = self.network.dropout_rate, layer.feedForward
        hidden = hidden + self._drop(self._linear(layer.multiHeadAttention.o, context), rate)
        inputs = _norm(layer.ffnLayerNorm, hidden).to(self.dtype)
        inner = self._linear(feed.intermediateDense, inputs)
        # bert4torch spells GPT-2's activation out, in eight operations.
        fused = self.network.hidden_act == "gelu_new"
        inner = F.gelu(inner, approximate="tanh") if fused else feed.intermediate_act_fn(inner)
        if hasattr(feed, "intermediateDense2"):
            inner = inner * self._linear(feed.intermediateDense2, inputs)
        return hidden + self._drop(self._linear(feed.outputDense, inner), rate)

    def _linear(self, linear: Network, hidden: Tensor) -> Tensor:
        bias = None if linear.bias is None else linear.bias.to(self.dtype)
        return F.linear(hidden.to(self.dtype), linear.weight.to(self.dtype), bias)

    def _drop(self, hidden: Tensor, rate: float) -> Tensor:
        return self.dropout(hidden, rate) if rate and self.network.training else hidden


def _norm(norm: Network, hidden: Tensor) -> Tensor:
    return F.rms_norm(hidden, norm.normalized_shape, norm.weight, norm.eps) if norm.bias is None else norm(hidden)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


DecoderForward = ReferenceDecoder | TunedDecoder
