"""GPT-2.

Its files have the layers' matrices transposed, and queries, keys and values in one: `c_attn.weight:q` here.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from mlm_pretrain.models.architecture import Tensors, Values, derived
from mlm_pretrain.models.decoder import Decoder, TunedDecoder
from mlm_pretrain.models.forward import Network


class TunedGpt2(TunedDecoder):
    def _place(self, words: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        return words + self.network.embeddings.position_embeddings(positions), None


@dataclass(frozen=True, kw_only=True)
class Gpt2(Decoder):
    intermediate_size: int = derived(lambda values: 4 * values["hidden_size"])
    max_position_embeddings: int = 1024
    hidden_act: str = "gelu_new"
    layer_norm_eps: float = 1e-5

    transformers_class, tuned = "GPT2LMHeadModel", TunedGpt2
    prefix, parts = "transformer", ("wte", "h", "wpe", "ln_f")
    keys: ClassVar = {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
        "n_positions": "max_position_embeddings",
        "activation_function": "hidden_act",
        "layer_norm_epsilon": "layer_norm_eps",
        "resid_pdrop": "hidden_dropout_prob",
        "embd_pdrop": "embedding_dropout_prob",
        "attn_pdrop": "attention_probs_dropout_prob",
    }

    @classmethod
    def assumed(cls, stated: Values) -> Values:
        return {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}

    def for_bert4torch(self) -> Values:
        return super().for_bert4torch() | {"layer_norm_mode": "torch_buildin", "norm_mode": "torch_buildin"}

    def adjust(self, network: Network, dropout: float | None) -> None:
        super().adjust(network, dropout)
        for layer in network.decoderLayer:  # The residual stream starts with a variance that does not grow with depth.
            for linear in (layer.multiHeadAttention.o, layer.feedForward.outputDense):
                linear.weight.detach().div_((2 * self.num_hidden_layers) ** 0.5)

    def body_names(self, network: Network) -> dict[str, str]:
        names = super().body_names(network)  # It leaves out what has to be transposed or cut.
        for number in range(self.num_hidden_layers):
            ours, fused = f"decoderLayer.{number}.", f"{self.layers}{number}.attn.c_attn"
            for kind in ("weight", "bias"):
                names |= {f"{ours}multiHeadAttention.{key}.{kind}": f"{fused}.{kind}:{key}" for key in "qkv"}
            for part in ("multiHeadAttention.o", "feedForward.intermediateDense", "feedForward.outputDense"):
                names[f"{ours}{part}.weight"] = names[f"{ours}{part}.bias"].removesuffix("bias") + "weight"
        return names

    def unpack(self, tensors: Tensors) -> Tensors:
        unpacked: Tensors = {}
        for name, tensor in tensors.items():
            if name.endswith((".attn.bias", ".attn.masked_bias")):  # Old files have the causal mask.
                continue
            tensor = self._turned(name, tensor)
            if ".c_attn." in name and tensor.ndim:
                unpacked |= {f"{name}:{key}": part for key, part in zip("qkv", tensor.tensor_split(3), strict=True)}
            else:
                unpacked[name] = tensor
        return unpacked

    def pack(self, tensors: Tensors) -> Tensors:
        packed = {name: tensor for name, tensor in tensors.items() if ":" not in name}
        for name in (name.removesuffix(":q") for name in tensors if name.endswith(":q")):
            packed[name] = torch.cat([tensors[f"{name}:{key}"] for key in "qkv"])
        return {name: self._turned(name, tensor) for name, tensor in packed.items()}

    def _turned(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.T if name.startswith(self.layers) and tensor.ndim == 2 else tensor
