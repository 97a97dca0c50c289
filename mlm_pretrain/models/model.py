"""A model: the network, with its architecture and tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from bert4torch.models import build_transformer_model

from mlm_pretrain.common import log
from mlm_pretrain.models.adapter import Adapted
from mlm_pretrain.models.architecture import Architecture
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Network
from mlm_pretrain.models.weights import some
from mlm_pretrain.text.model_kinds import ModelKind
from mlm_pretrain.text.records import Expected, Record
from mlm_pretrain.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Model:
    network: Network
    architecture: Architecture  # with the model's own dropout rates, whatever this run trains with
    tokenizer: Tokenizer
    pretrained: bool
    kept_files: dict[str, bytes] = field(default_factory=dict)  # that came with the weights, and are saved with them
    lacking: set[str] = field(default_factory=set)  # An embedding model's head, which stays random and is not saved.

    @property
    def kind(self) -> ModelKind:
        return self.architecture.kind

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def vocab_size(self) -> int:
        return self.architecture.vocab_size

    @property
    def max_length(self) -> int:
        """The longest record that the model has positions for."""
        return self.architecture.max_position_embeddings - self.architecture.first_position

    @property
    def layers(self) -> list[torch.nn.Module]:
        """The transformer layers, from the lowest up. There are none if they share their weights, as ALBERT's do."""
        lists = (module for module in self.network.modules() if isinstance(module, torch.nn.ModuleList))
        return next((list(found) for found in lists if len(found) == self.architecture.num_hidden_layers), [])

    @property
    def expected(self) -> Expected:
        pad_id, fingerprint = self.tokenizer.ids_by_role.get("pad_token"), self.tokenizer.fingerprint
        return Expected(self.vocab_size, self.max_length, pad_id, fingerprint, self.kind.name)

    @contextmanager
    def in_mode(self, *, training: bool) -> Iterator[None]:
        """Switch dropout on or off for a while."""
        before = self.network.training
        self.network.train(training)
        try:
            yield
        finally:
            self.network.train(before)

    def take_new_head(self, name: str = "the model") -> None:
        if self.lacking:
            log.warning(
                "%s lacks %s of the MLM head, which start anew. Expect a high loss.", name, some(sorted(self.lacking))
            )
            self.lacking.clear()

    def move_to(self, device: torch.device) -> None:
        """A move to some devices makes new parameters. What was tied is tied again, and nothing else is."""
        first = {parameter: name for name, parameter in self.network.named_parameters()}
        sources = {name: first[parameter] for name, parameter in self.network.named_parameters(remove_duplicate=False)}
        self.network.to(device)
        for name, source in sources.items():
            module, _, attribute = name.rpartition(".")
            setattr(self.network.get_submodule(module), attribute, self.network.get_parameter(source))

    def batch(self, records: Sequence[Record]) -> Batch:
        return Batch.of(records, self.architecture.positions)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build_network(architecture: Architecture, dropout: float | None = None, seed: int = 0) -> Network:
    """A network with new weights, set up to compute what transformers computes."""
    with seeded(seed):
        if isinstance(architecture, Adapted):
            return architecture.build(dropout)
        settings = architecture.for_bert4torch()
        if dropout is not None:
            settings |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        network = build_transformer_model(**settings, **architecture.build_options, verbose=0)
    architecture.adjust(network, dropout)
    return network
