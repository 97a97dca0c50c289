"""The supported families, and what transformers calls their weights."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Architectures are read without torch.
    from torch import Tensor

# A bert4torch module. The library is untyped, and nn.Module's stubs would hide the attributes that it adds.
Network = Any
Tensors = dict[str, "Tensor"]

_BERT_HEAD = {
    "mlmDense": "cls.predictions.transform.dense",
    "mlmLayerNorm": "cls.predictions.transform.LayerNorm",
    "mlmDecoder": "cls.predictions.decoder",
    "mlmBias": "cls.predictions.bias",
}
_ROBERTA_HEAD = {
    "mlmDense": "lm_head.dense",
    "mlmLayerNorm": "lm_head.layer_norm",
    "mlmDecoder": "lm_head.decoder",
    "mlmBias": "lm_head.bias",
}


@dataclass(frozen=True)
class Family:
    architecture: str  # transformers' class
    prefix: str  # of the weights below the head; for an encoder, also bert4torch's name for the family
    head: dict[str, str]  # bert4torch's attribute -> transformers' name
    pad_id: int = 0  # where a config does not say
    positions_follow_pad: bool = False  # RoBERTa numbers its first token pad id + 1
    # What is below the prefix: the word embeddings, the layers, and then the rest.
    parts: tuple[str, ...] = ("embeddings.word_embeddings", "encoder", "embeddings", "pooler")
    output: str = "mlmDecoder"  # the attribute that gives the logits

    @property
    def embeddings(self) -> str:
        return f"{self.prefix}.{self.parts[0]}.weight"

    @property
    def layers(self) -> str:
        return f"{self.prefix}.{self.parts[1]}."

    def weight_names(self, network: Network) -> dict[str, str]:
        """transformers' name for each entry of the network's state_dict, tied duplicates included."""
        body, names = self._body_names(network), {}
        for name in network.state_dict():
            attribute, dot, rest = name.partition(".")
            names[name] = self.head[attribute] + dot + rest if attribute in self.head else body[name]
        return names

    def unpack(self, tensors: Tensors) -> Tensors:
        """From a file's tensors to one for each of `weight_names`, in the shape that bert4torch has."""
        return tensors

    def pack(self, tensors: Tensors) -> Tensors:
        return tensors

    def _body_names(self, network: Network) -> dict[str, str]:
        return dict(network.variable_mapping(prefix=self.prefix))


class _Llama(Family):
    def _body_names(self, network: Network) -> dict[str, str]:
        return dict(network.variable_mapping())


class _Gpt2(Family):
    """Its files have the layers' matrices transposed, and queries, keys and values in one: `c_attn.weight:q` here."""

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
        import torch

        packed = {name: tensor for name, tensor in tensors.items() if ":" not in name}
        for name in (name.removesuffix(":q") for name in tensors if name.endswith(":q")):
            packed[name] = torch.cat([tensors[f"{name}:{key}"] for key in "qkv"])
        return {name: self._turned(name, tensor) for name, tensor in packed.items()}

    def _turned(self, name: str, tensor: "Tensor") -> "Tensor":
        return tensor.T if name.startswith(self.layers) and tensor.ndim == 2 else tensor

    def _body_names(self, network: Network) -> dict[str, str]:
        names = dict(network.variable_mapping())  # It leaves out what has to be transposed or cut.
        for number in range(network.num_hidden_layers):
            ours, theirs = f"decoderLayer.{number}.", f"{self.layers}{number}."
            for kind in ("weight", "bias"):
                names |= {
                    f"{ours}multiHeadAttention.{key}.{kind}": f"{theirs}attn.c_attn.{kind}:{key}" for key in "qkv"
                }
            for part in ("multiHeadAttention.o", "feedForward.intermediateDense", "feedForward.outputDense"):
                names[f"{ours}{part}.weight"] = names[f"{ours}{part}.bias"].removesuffix("bias") + "weight"
        return names


_LM_HEAD = {"lm_head": "lm_head"}

# By transformers' `model_type`.
FAMILIES = {
    "bert": Family("BertForMaskedLM", "bert", _BERT_HEAD),
    "roberta": Family("RobertaForMaskedLM", "roberta", _ROBERTA_HEAD, pad_id=1, positions_follow_pad=True),
    "xlm-roberta": Family("XLMRobertaForMaskedLM", "roberta", _ROBERTA_HEAD, pad_id=1, positions_follow_pad=True),
    "gpt2": _Gpt2("GPT2LMHeadModel", "transformer", _LM_HEAD, parts=("wte", "h", "wpe", "ln_f"), output="lm_head"),
    "llama": _Llama("LlamaForCausalLM", "model", _LM_HEAD, parts=("embed_tokens", "layers", "norm"), output="lm_head"),
}
