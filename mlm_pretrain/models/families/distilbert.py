"""DistilBERT: BERT under other names, without token types, a pooler, or dropout on attention's output."""

from typing import ClassVar

from torch import Tensor

from mlm_pretrain.models.architecture import Values
from mlm_pretrain.models.families.bert import Bert, TunedBert
from mlm_pretrain.models.forward import Network

_KEYS = {  # the field for each key of transformers' config.json
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
_SAME_KEYS = ("model_type", "vocab_size", "max_position_embeddings", "pad_token_id", "initializer_range")
_NAMES = {  # for each part of a weight's name in BERT
    "encoder.layer": "transformer.layer",
    "attention.self.query": "attention.q_lin",
    "attention.self.key": "attention.k_lin",
    "attention.self.value": "attention.v_lin",
    "attention.output.dense": "attention.out_lin",
    "attention.output.LayerNorm": "sa_layer_norm",
    "intermediate.dense": "ffn.lin1",
    "output.dense": "ffn.lin2",
    "output.LayerNorm": "output_layer_norm",
}


class TunedDistilbert(TunedBert):
    def _attention_output(self, layer: Network, context: Tensor) -> Tensor:
        return self._linear(layer.multiHeadAttention.o, context)


class Distilbert(Bert):
    transformers_class, tuned = "DistilBertForMaskedLM", TunedDistilbert
    build_options: ClassVar = Bert.build_options | {"with_pool": False}
    prefix, parts = "distilbert", ("embeddings.word_embeddings", "transformer", "embeddings")
    head: ClassVar = {
        "mlmDense": "vocab_transform",
        "mlmLayerNorm": "vocab_layer_norm",
        "mlmDecoder": "vocab_projector",
        "mlmBias": "vocab_projector.bias",
    }

    @classmethod
    def translate(cls, stated: Values) -> Values:
        """transformers learns sinusoidal positions like any others, and always has the one epsilon."""
        return stated | {_KEYS[key]: stated[key] for key in _KEYS if key in stated} | {"layer_norm_eps": 1e-12}

    def for_transformers(self) -> Values:
        keys = _KEYS | {key: key for key in (*_SAME_KEYS, "tie_word_embeddings")}
        values = {key: getattr(self, field) for key, field in keys.items()}
        return {"architectures": [self.transformers_class], **values, "dtype": "float32"}

    def for_bert4torch(self) -> Values:
        values = super().for_bert4torch() | {"model": "bert", "segment_vocab_size": 0}
        del values["type_vocab_size"]
        return values

    @property
    def takes_token_types(self) -> bool:
        return False

    def body_names(self, network: Network) -> dict[str, str]:
        names = super().body_names(network)
        for bert, own in _NAMES.items():
            names = {ours: theirs.replace(bert, own) for ours, theirs in names.items()}
        return names
