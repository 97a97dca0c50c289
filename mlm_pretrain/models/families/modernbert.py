"""ModernBERT: rotary positions, a gated feed-forward, and layers that see either a window or the whole record.

The network is transformers'. bert4torch 0.6.1 has a class of this name, which silently computes something else.
"""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from mlm_pretrain.models.adapter import Adapted
from mlm_pretrain.models.architecture import Values
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Network
from mlm_pretrain.models.tuned import cpu
from mlm_pretrain.models.tuned.attention import (
    Attention,
    flash_attention,
    flash_fits,
    is_flash,
    local_attention,
    padded_attention,
    rotate,
)
from mlm_pretrain.models.tuned.embedding import gradient_of, look_up
from mlm_pretrain.models.tuned.forward import TunedForward

Angles = tuple[Tensor, Tensor]  # cosines and sines


class TunedModernbert(TunedForward):
    """Only labelled positions reach the head, so all after the last layer's attention is for them alone."""

    output, compilable = "decoder", ("_project", "_mix", "_transform")
    called = ("tok_embeddings", "norm")

    @staticmethod
    def attentions(network: Network, device: torch.device, dtype: torch.dtype) -> dict[str, Attention]:
        if flash_fits(device, dtype, network.model.layers[0].attn.head_dim):
            return {"variable-length": flash_attention, "padded": padded_attention}
        return {"fused": cpu.fused_attention} if device.type == "cpu" else {"padded": padded_attention}

    @staticmethod
    def probe_length(network: Network) -> int:
        return network.config.local_attention + TunedForward.probe_length(network)

    @staticmethod
    def telling_gradients(network: Network) -> tuple[Tensor, Tensor, list[Tensor]]:
        tables, ends = network.model.embeddings, (network.model.layers[0], network.model.layers[-1])
        scoring = [part for layer in ends for part in gradient_of(layer.attn.Wqkv.weight).chunk(3)[:2]]
        return gradient_of(tables.tok_embeddings.weight), gradient_of(tables.norm.weight), scoring

    def encode(self, batch: Batch) -> Tensor:
        model, tables = self.network.model, self.network.model.embeddings
        hidden = self._drop(tables.norm(look_up(tables.tok_embeddings, batch.ids)), tables.drop.p)
        angles = {}
        for kind in model.rotary_emb.layer_types:
            cos, sin = model.rotary_emb(hidden, batch.positions[:, None], kind)
            angles[kind] = cos.chunk(2, dim=-1)[0], sin.chunk(2, dim=-1)[0]
        return model.final_norm(self._through(model.layers, self._layer, hidden, angles, batch))

    def _layer(self, layer: Network, hidden: Tensor, angles: dict[str, Angles], batch: Batch) -> Tensor:
        query, key, value = self._project(layer, hidden, angles[layer.attention_type])
        tokens, rate = batch.token_layout, layer.attn.attention_dropout if self.network.training else 0.0
        is_last = layer is self.network.model.layers[-1]
        labelled = partial(torch.index_select, dim=0, index=batch.labelled) if is_last else lambda rows: rows
        if layer.attn.sliding_window is None:
            context = self.attention(
                labelled(query), key, value, batch.label_layout if is_last else tokens, tokens, rate
            )
        else:
            attend = flash_attention if is_flash(self.attention) else local_attention
            context = labelled(
                attend(query, key, value, tokens, tokens, rate, window=self.network.config.sliding_window)
            )
        return self._mix(layer, labelled(hidden), context.flatten(1))

    def _project(self, layer: Network, hidden: Tensor, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
        """All of a layer that comes before attention."""
        heads = self._linear(layer.attn.Wqkv, layer.attn_norm(hidden)).unflatten(1, (3, -1, layer.attn.head_dim))
        query, key, value = heads.unbind(1)
        return rotate(query, *angles), rotate(key, *angles), value

    def _mix(self, layer: Network, hidden: Tensor, context: Tensor) -> Tensor:
        """All of a layer that comes after attention."""
        hidden = hidden + self._drop(self._linear(layer.attn.Wo, context), layer.attn.attention_dropout)
        inner, gate = self._linear(layer.mlp.Wi, layer.mlp_norm(hidden)).chunk(2, dim=-1)
        return hidden + self._linear(layer.mlp.Wo, self._drop(layer.mlp.act(inner) * gate, layer.mlp.drop.p))

    def _transform(self, states: Tensor) -> Tensor:
        head = self.network.head
        return head.norm(head.act(self._linear(head.dense, states)).float())


class Modernbert(Adapted):
    tuned = TunedModernbert
    # transformers' defaults are ids in the published model's vocabulary.
    of_any_size: ClassVar[Values] = {
        "pad_token_id": 0,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")),
    }

    @classmethod
    def feed_forward_width(cls, width: int) -> int:
        return 3 * width // 2  # as in ModernBERT-base

    def for_transformers(self) -> Values:
        """transformers 4 knows only these names, and without them takes the published model's values in silence."""
        ropes = self._outline.config.rope_parameters
        names = {"global_rope_theta": "full_attention", "local_rope_theta": "sliding_attention"}
        return super().for_transformers() | {name: ropes[kind]["rope_theta"] for name, kind in names.items()}
