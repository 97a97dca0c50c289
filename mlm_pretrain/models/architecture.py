"""A model's shape, and all that the rest asks of its family. Each file in families/ has a subclass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from mlm_pretrain.models.forward import Forward, Network
from mlm_pretrain.models.tuned.forward import TunedForward
from mlm_pretrain.text.model_kinds import BY_MODEL_TYPE, MLM, ModelKind
from mlm_pretrain.text.records import Ids

Values = dict[str, Any]
Tensors = dict[str, Tensor]


def derived(default: Callable[[Values], int]) -> Any:
    """A field whose default follows from the fields before it."""
    return field(metadata={"default": default})


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The fields decide the network. They have the names and defaults of BERT's config.json in transformers."""

    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    pad_token_id: int = 0
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True

    @property
    def kind(self) -> ModelKind:
        return BY_MODEL_TYPE[self.model_type]

    # Its config

    transformers_class: ClassVar[str]

    @classmethod
    def translate(cls, stated: Values) -> Values:
        """A config file's values under the fields' names."""
        return stated

    @classmethod
    def assumed(cls, stated: Values) -> Values:
        """Keys that are not fields, because the family computes only this one value of each."""
        return {}

    @classmethod
    def feed_forward_width(cls, width: int) -> int:
        """The feed-forward width of a model that --model names by its size."""
        return 4 * width

    def problem(self) -> str | None:
        """Why the fields do not fit together, and the remedy."""
        if not 0 <= self.pad_token_id < self.vocab_size:
            return f"pad_token_id {self.pad_token_id} is outside the vocabulary. Correct it."
        if self.hidden_size % self.num_attention_heads:
            heads = f"{self.num_attention_heads} attention heads"
            return f"hidden_size {self.hidden_size} does not divide among {heads}. Change one of the two."
        return None

    def for_transformers(self) -> Values:
        raise NotImplementedError

    def for_bert4torch(self) -> Values:
        raise NotImplementedError

    def files(self, network: Network) -> dict[str, Values]:
        """The JSON files of a checkpoint, besides transformers' config and the tokenizer's."""
        # bert4torch knows the decoders' names, and has to transpose GPT-2's itself.
        mapping = {"mapping": self._saved_names(network)} if self.kind is MLM else {}
        return {"bert4torch_config.json": self.for_bert4torch() | mapping}

    # Its network

    build_options: ClassVar[Values] = {}  # for bert4torch to build it here, which a checkpoint's config leaves out
    reference: ClassVar[type[Forward]]
    tuned: ClassVar[type[TunedForward] | None] = None

    def keep_fewer_activations(self, network: Network) -> None:
        network.gradient_checkpoint = True

    def adjust(self, network: Network, dropout: float | None) -> None:
        """Make a network that bert4torch has just built compute what transformers computes."""

    @property
    def takes_token_types(self) -> bool:
        return True

    @property
    def first_position(self) -> int:
        return 0

    def positions(self, ids: Ids) -> Ids:
        return np.arange(len(ids))

    # Its weights, as transformers names them

    prefix: ClassVar[str]  # of all but the head's
    parts: ClassVar[tuple[str, ...]]  # below the prefix: the word embeddings, the layers, and then the rest
    head: ClassVar[dict[str, str]]  # by bert4torch's attribute

    @property
    def embeddings(self) -> str:
        return f"{self.prefix}.{self.parts[0]}.weight"

    @property
    def layers(self) -> str:
        return f"{self.prefix}.{self.parts[1]}."

    def weight_names(self, network: Network) -> dict[str, str]:
        """transformers' name for each entry of the network's state_dict, tied duplicates included."""
        body, names = self.body_names(network), {}
        for name in network.state_dict():
            attribute, dot, rest = name.partition(".")
            names[name] = self.head[attribute] + dot + rest if attribute in self.head else body[name]
        return names

    def saved_tensors(self, network: Network) -> Tensors:
        """The live weights under transformers' names. Copy each before saving: an untied model lists one bias twice."""
        state = network.state_dict()
        return self.pack({saved: state[name] for name, saved in self._saved_names(network).items()})

    def _saved_names(self, network: Network) -> dict[str, str]:
        names = self.weight_names(network)
        if self.tie_word_embeddings:
            names[f"{self.reference.output}.weight"] = self.embeddings
            if "mlmBias" in names:
                names["mlmDecoder.bias"] = names["mlmBias"]
        return names

    def body_names(self, network: Network) -> dict[str, str]:
        return dict(network.variable_mapping())

    def unpack(self, tensors: Tensors) -> Tensors:
        """From a file's tensors to one for each of `weight_names`, in the shape that bert4torch has."""
        return tensors

    def pack(self, tensors: Tensors) -> Tensors:
        return tensors
