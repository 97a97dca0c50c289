"""A forward pass: from a batch to its hidden states, and through the head to logits and their cross-entropy."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.grading import graded

# A module of bert4torch or transformers. nn.Module's stubs would hide the attributes that they add.
Network = Any
Term = Callable[[Tensor], Tensor]  # a further loss, of the last hidden states of all a batch's tokens


class Forward:
    """One way to compute a network. Matrix products are in `dtype`."""

    output: ClassVar[str]  # the network's attribute that gives the logits
    name, library = "bert4torch's forward pass", "bert4torch"

    def __init__(self, network: Network, dtype: torch.dtype = torch.float32) -> None:
        self.network, self.dtype = network, dtype
        self.head: torch.nn.Linear = getattr(network, self.output)

    def __call__(self, batch: Batch) -> Tensor:
        """The logits at the labelled positions."""
        return self.logits(self.encode(batch))

    def encode(self, batch: Batch) -> Tensor:
        """[labels, width]: the last hidden states at the labelled positions. See also `Batch.at_every_token`."""
        raise NotImplementedError

    def logits(self, states: Tensor) -> Tensor:
        """The language-model head, on states from `encode`."""
        with self._autocast(states):
            return self.head(states)

    def grade(self, batch: Batch) -> Tensor:
        """The labels' summed loss, and how many of them the model finds likelier than any other token."""
        return graded([self(batch).clone()], batch.labels)  # A hook may have kept the logits.

    def losses(self, batch: Batch) -> Tensor:
        """Each label's loss, by torch's own cross-entropy, for autograd to differentiate."""
        return F.cross_entropy(self(batch).float(), batch.labels, reduction="none")

    def in_precision(self, dtype: torch.dtype) -> "Forward":
        return type(self)(self.network, dtype)

    def calls(self, module: str) -> bool:
        """Whether hooks on the module of this name fire."""
        return True

    def use_round_sizes(self, wanted: bool) -> None:
        """Whether small batches may be filled up, which a hook would see."""

    def in_one_step(self) -> AbstractContextManager[None]:
        """Around backward passes between which no weight changes."""
        return nullcontext()

    def after_backward(self) -> None:
        """Pass on any gradient that the last backward pass left with copies of the parameters."""

    def backpropagate(
        self,
        batch: Batch,
        weight: float,
        on_layer_done: Callable[[], None] | None = None,
        term: Term | None = None,
        *,
        sampled: bool = False,
    ) -> Tensor:
        """Add the gradient of `weight` times the summed loss and any `term`, and return each label's loss.

        A pass that can tell calls `on_layer_done` whenever one more layer's matrices have theirs, from the top down.
        With `sampled`, a pass that gains by it estimates each loss from a part of the vocabulary.
        """
        if term is None:
            losses, more = self.losses(batch), torch.zeros(())
        else:
            states, more = self._encode_with(batch, term)
            losses = F.cross_entropy(self.logits(states).float(), batch.labels, reduction="none")
        (weight * (losses.sum() + more)).backward()
        return losses.detach()

    def _encode_with(self, batch: Batch, term: Term) -> tuple[Tensor, Tensor]:
        states = self.encode(batch.at_every_token())
        return states.index_select(0, batch.labelled), term(states.float())

    def _autocast(self, inputs: Tensor) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(inputs.device.type, self.dtype)
