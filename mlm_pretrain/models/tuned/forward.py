"""What every tuned pass is built on."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward, Network, Term
from mlm_pretrain.models.grading import graded
from mlm_pretrain.models.tuned.attention import Attention
from mlm_pretrain.models.tuned.embedding import gradient_of, is_hooked
from mlm_pretrain.models.tuned.loss import by_vocabulary, head_cross_entropy_, sampled_cross_entropy_
from mlm_pretrain.models.tuned.round_sizes import filled_up, is_small
from mlm_pretrain.models.tuned.weights import WorkingWeights

Dropout = Callable[[Tensor, float], Tensor]


class TunedForward(Forward):
    """The reference's function of the same parameters, without work that the loss never sees or a wait for the device.

    Tokens are rows of one matrix, with no padding. The residual stream and the norms stay in fp32.
    Layers that have the same input are one product.
    """

    # The methods that see only matrices and no lengths, so that one compilation serves every batch and layer.
    compilable: ClassVar[tuple[str, ...]]
    # How the names end of the modules that it calls. Of the others it takes only the parameters.
    called: ClassVar[tuple[str, ...]] = ("word_embeddings", "position_embeddings", "ayerNorm", "LayerNormFinal")

    def __init__(
        self, network: Network, dtype: torch.dtype, attention: Attention, dropout: Dropout = F.dropout
    ) -> None:
        super().__init__(network, dtype)
        self.attention, self.dropout = attention, dropout
        self._weights = WorkingWeights(dtype)
        self._on_layer_done: Callable[[], None] | None = None
        self._rounds_sizes = False

    @staticmethod
    def attentions(network: Network, device: torch.device, dtype: torch.dtype) -> dict[str, Attention]:
        """The attention functions that may work here, by name, fastest first."""
        raise NotImplementedError

    @staticmethod
    def probe_length(network: Network) -> int:
        """The length of a record that is long enough to show any fault to the parity check."""
        return 24

    @staticmethod
    def telling_gradients(network: Network) -> tuple[Tensor, Tensor, list[Tensor]]:
        """For the parity check: the gradients of the word embeddings, a parameter near them, and queries and keys."""

        def of(*parts: str) -> list[Tensor]:
            return [gradient_of(p) for name, p in network.named_parameters() if any(part in name for part in parts)]

        scoring = of(".q.weight", ".k.weight")
        return of("word_embeddings")[0], of("position_emb", "attnLayerNorm")[0], scoring[:2] + scoring[-2:]

    def in_precision(self, dtype: torch.dtype) -> Self:
        return type(self)(self.network, dtype, self.attention, self.dropout)

    def calls(self, module: str) -> bool:
        return module.endswith(self.called)

    def compiled(self) -> Self:
        for name in self.compilable:
            setattr(self, name, torch.compile(getattr(self, name), dynamic=True))
        return self

    def use_round_sizes(self, wanted: bool) -> None:
        self._rounds_sizes = wanted and self.head.weight.is_cpu and self.dtype == torch.bfloat16

    def logits(self, states: Tensor) -> Tensor:
        return self._linear(self.head, self._transform(states))

    def grade(self, batch: Batch) -> Tensor:
        return graded(by_vocabulary(self._transform(self.encode(batch)), self.head), batch.labels)

    def in_one_step(self) -> AbstractContextManager[None]:
        return self._weights.held()

    def after_backward(self) -> None:
        self._weights.pass_on_biases()

    def backpropagate(
        self,
        batch: Batch,
        weight: float,
        on_layer_done: Callable[[], None] | None = None,
        term: Term | None = None,
        *,
        sampled: bool = False,
    ) -> Tensor:
        self._on_layer_done = on_layer_done
        try:
            run = super().backpropagate if is_hooked(self.head) else self._backpropagate
            losses = run(batch, weight, term=term, sampled=sampled)
        finally:
            self._on_layer_done = None
        self.after_backward()
        return losses

    def _backpropagate(self, batch: Batch, weight: float, *, term: Term | None, sampled: bool) -> Tensor:
        count, tokens = len(batch.labels), len(batch.ids)
        weights = batch.labels.new_full((count, 1), weight, dtype=torch.float32)
        if self._rounds_sizes and is_small(tokens, self.head.in_features):
            batch, weights = filled_up(batch, weights)
        if term:  # It sees no fillers.
            states, more = self._encode_with(batch, lambda every: term(every[:tokens]))
        else:
            states, more = self.encode(batch), None
        hidden = self._transform(states)
        cross_entropy_ = sampled_cross_entropy_ if sampled else head_cross_entropy_
        losses, gradient = cross_entropy_(hidden, self.head, self._weights.aligned(self.head), batch.labels, weights)
        if more is not None:
            ((hidden * gradient).sum() + weight * more).backward()
        elif hidden.requires_grad:  # A callback may have frozen all but the head.
            hidden.backward(gradient)
        return losses[:count]

    def _transform(self, states: Tensor) -> Tensor:
        """All of the head that comes before the product with the vocabulary."""
        return states

    def _through(self, layers: Network, layer_pass: Callable[..., Tensor], hidden: Tensor, *rest: Any) -> Tensor:
        done = self._on_layer_done
        for layer in layers:
            if done and hidden.requires_grad:
                # Autograd takes its nodes latest first, so it has finished the layer when it comes to the input's.
                hidden.register_hook(lambda _: done())
            if getattr(self.network, "gradient_checkpoint", False) and self.network.training:
                hidden = checkpoint(layer_pass, layer, hidden, *rest, use_reentrant=False)
            else:
                hidden = layer_pass(layer, hidden, *rest)
        return hidden

    def _attention_rate(self, layer: Network) -> float:
        return layer.multiHeadAttention.attention_probs_dropout_prob if self.network.training else 0.0

    def _linear(self, linear: Network, hidden: Tensor) -> Tensor:
        return F.linear(hidden.to(self.dtype), *self._weights.stacked(linear))

    def _linears(self, linears: Sequence[Network], hidden: Tensor) -> Sequence[Tensor]:
        hidden = hidden.to(self.dtype)
        return F.linear(hidden, *self._weights.stacked(*linears)).split([len(one.weight) for one in linears], dim=1)

    def _drop(self, hidden: Tensor, rate: float | None = None) -> Tensor:
        rate = self.network.dropout_rate if rate is None else rate
        return self.dropout(hidden, rate) if rate and self.network.training else hidden
