"""A model: the bert4torch network, with its architecture and tokenizer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from bert4torch.models import build_transformer_model

from mlm_pretrain.models.architecture import Architecture, DecoderArchitecture
from mlm_pretrain.models.families import Network
from mlm_pretrain.text.objectives import Objective
from mlm_pretrain.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Model:
    network: Network
    architecture: Architecture  # with the model's own dropout rates, whatever this run trains with
    tokenizer: Tokenizer
    pretrained: bool
    kept_files: dict[str, bytes] = field(default_factory=dict)  # that came with the weights, and are saved with them

    @property
    def objective(self) -> Objective:
        return self.architecture.objective

    @property
    def vocab_size(self) -> int:
        return self.architecture.vocab_size

    @property
    def max_length(self) -> int:
        """The longest record that the model has positions for."""
        return self.architecture.max_position_embeddings - self.architecture.first_position


def build_network(architecture: Architecture, dropout: float | None = None, seed: int = 0) -> Network:
    """A network with new weights, set up to compute what transformers computes."""
    settings = architecture.for_bert4torch()
    if dropout is not None:
        settings |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if isinstance(architecture, DecoderArchitecture):
            return _decoder(architecture, settings, dropout)
        return _encoder(architecture, settings)


def _decoder(architecture: DecoderArchitecture, settings: dict[str, object], dropout: float | None) -> Network:
    network = build_transformer_model(**settings, verbose=0)
    # bert4torch has no rate for the embeddings alone, and gives id 0 no gradient from the lookup.
    network.embeddings.dropout = torch.nn.Dropout(architecture.embedding_dropout_prob if dropout is None else dropout)
    network.embeddings.word_embeddings.padding_idx = None
    if architecture.model_type == "gpt2":  # Its residual stream starts with a variance that does not grow with depth.
        for layer in network.decoderLayer:
            for linear in (layer.multiHeadAttention.o, layer.feedForward.outputDense):
                linear.weight.detach().div_((2 * architecture.num_hidden_layers) ** 0.5)
    return network


def _encoder(architecture: Architecture, settings: dict[str, object]) -> Network:
    # The pooler is never trained here, but fine-tuning expects to find one in the checkpoint.
    network = build_transformer_model(
        **settings, with_mlm=True, with_pool=True, layer_norm_mode="torch_buildin", verbose=0
    )
    network.pooler.requires_grad_(False)

    # bert4torch ignores the settings in these places.
    network.mlmLayerNorm.eps = architecture.layer_norm_eps
    network.mlmLayerNorm.norm_mode = "torch_buildin"
    network.embeddings.word_embeddings.padding_idx = architecture.pad_token_id
    if architecture.family.positions_follow_pad:
        network.embeddings.position_embeddings.padding_idx = architecture.pad_token_id
    return network


def evaluating(network: Network) -> AbstractContextManager[None]:
    """Switch dropout off for a while."""
    return in_mode(network, training=False)


@contextmanager
def in_mode(network: Network, *, training: bool) -> Iterator[None]:
    before = network.training
    network.train(training)
    try:
        yield
    finally:
        network.train(before)
