"""BERT, with absolute positions."""

from dataclasses import asdict
from typing import ClassVar

import torch
from torch import Tensor

from mlm_pretrain.models.architecture import Architecture, Values
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward, Network
from mlm_pretrain.models.tuned import cpu
from mlm_pretrain.models.tuned.attention import Attention, flash_attention, flash_fits, padded_attention
from mlm_pretrain.models.tuned.embedding import look_up
from mlm_pretrain.models.tuned.forward import TunedForward


class ReferenceBert(Forward):
    """bert4torch's forward pass: every layer and the head, on every position of the padded batch."""

    output = "mlmDecoder"

    def __call__(self, batch: Batch) -> Tensor:
        return batch.padded_by_length(lambda part: part.at_labels(self._outputs(part)[-1]))

    def encode(self, batch: Batch) -> Tensor:
        return batch.padded_by_length(lambda part: part.at_labels(self._outputs(part)[0]))

    def logits(self, states: Tensor) -> Tensor:
        network = self.network
        with self._autocast(states):
            return self.head(network.mlmLayerNorm(network.transform_act_fn(network.mlmDense(states))))

    def _outputs(self, batch: Batch) -> list[Tensor]:
        layout = batch.token_layout
        ids = layout.pad(batch.ids).masked_fill(~layout.real, self.network.pad_token_id)
        with self._autocast(ids):
            inputs = [ids, torch.zeros_like(ids)] if self.network.segment_vocab_size else [ids]
            return self.network(inputs, attention_mask=layout.real.long())


class TunedBert(TunedForward):
    """Only labelled positions reach the head, so the last layer has queries and a feed-forward for them alone."""

    output, compilable = "mlmDecoder", ("_embed", "_mix", "_transform")

    @staticmethod
    def attentions(network: Network, device: torch.device, dtype: torch.dtype) -> dict[str, Attention]:
        if device.type == "cpu":
            return {"blockwise": cpu.block_attention}
        if not flash_fits(device, dtype, network.attention_head_size):
            return {"padded": padded_attention}
        return {"variable-length": flash_attention, "padded": padded_attention}

    def encode(self, batch: Batch) -> Tensor:
        hidden = self._embed(look_up(self.network.embeddings.word_embeddings, batch.ids), batch.positions)
        return self._through(self.network.encoderLayer, self._layer, hidden, batch)

    def _embed(self, words: Tensor, positions: Tensor) -> Tensor:
        tables = self.network.embeddings
        if self.network.segment_vocab_size:
            words = words + tables.segment_embeddings.weight[0]
        return self._drop(tables.layerNorm(words + tables.position_embeddings(positions)))

    def _layer(self, layer: Network, hidden: Tensor, batch: Batch) -> Tensor:
        attention, queries = layer.multiHeadAttention, batch.token_layout
        if layer is self.network.encoderLayer[-1]:
            key, value = self._linears((attention.k, attention.v), hidden)
            hidden, queries = hidden.index_select(0, batch.labelled), batch.label_layout
            query = self._linear(attention.q, hidden)
        else:
            key, value, query = self._linears((attention.k, attention.v, attention.q), hidden)
        query, key, value = (rows.unflatten(1, (attention.num_attention_heads, -1)) for rows in (query, key, value))
        context = self.attention(query, key, value, queries, batch.token_layout, self._attention_rate(layer))
        return self._mix(layer, hidden, context.flatten(1))

    def _mix(self, layer: Network, hidden: Tensor, context: Tensor) -> Tensor:
        """All of a layer that comes after attention."""
        hidden = layer.attnLayerNorm(hidden + self._attention_output(layer, context))
        feed = layer.feedForward
        inner = feed.intermediate_act_fn(self._linear(feed.intermediateDense, hidden))
        return layer.ffnLayerNorm(hidden + self._drop(self._linear(feed.outputDense, inner)))

    def _attention_output(self, layer: Network, context: Tensor) -> Tensor:
        return self._drop(self._linear(layer.multiHeadAttention.o, context))

    def _transform(self, states: Tensor) -> Tensor:
        network = self.network
        return network.mlmLayerNorm(network.transform_act_fn(self._linear(network.mlmDense, states)).float())


class Bert(Architecture):
    transformers_class = "BertForMaskedLM"
    reference, tuned = ReferenceBert, TunedBert
    # The pooler is never trained here, but fine-tuning expects to find one in the checkpoint.
    build_options: ClassVar = {"with_mlm": True, "with_pool": True, "layer_norm_mode": "torch_buildin"}
    prefix = "bert"
    parts: ClassVar[tuple[str, ...]] = ("embeddings.word_embeddings", "encoder", "embeddings", "pooler")
    head: ClassVar = {
        "mlmDense": "cls.predictions.transform.dense",
        "mlmLayerNorm": "cls.predictions.transform.LayerNorm",
        "mlmDecoder": "cls.predictions.decoder",
        "mlmBias": "cls.predictions.bias",
    }

    @classmethod
    def assumed(cls, stated: Values) -> Values:
        absolute = dict.fromkeys(("position_embedding_type", "pos_emb_type"), "absolute")
        absent = dict.fromkeys(("is_decoder", "add_cross_attention", "pre_layernorm"), False)
        return absolute | absent | {"embedding_size": stated.get("hidden_size")}

    def for_transformers(self) -> Values:
        return {"architectures": [self.transformers_class], **asdict(self), "dtype": "float32"}

    def for_bert4torch(self) -> Values:
        return {"model": self.prefix, **asdict(self)}

    def adjust(self, network: Network, dropout: float | None) -> None:
        if network.pooler:
            network.pooler.requires_grad_(False)
        # bert4torch ignores the settings in these places.
        network.mlmLayerNorm.eps = self.layer_norm_eps
        network.mlmLayerNorm.norm_mode = "torch_buildin"
        network.embeddings.word_embeddings.padding_idx = self.pad_token_id

    def body_names(self, network: Network) -> dict[str, str]:
        return dict(network.variable_mapping(prefix=self.prefix))
