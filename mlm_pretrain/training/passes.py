"""The computing side of each objective: its forward passes, and the way from one of them to the loss."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.decoder_forward import DecoderForward, ReferenceDecoder, TunedDecoder
from mlm_pretrain.models.families import Network
from mlm_pretrain.models.forward import Forward, ReferenceForward, TunedForward
from mlm_pretrain.models.tuned import cpu
from mlm_pretrain.models.tuned.attention import (
    Attention,
    causal_attention,
    padded_attention,
    varlen_attention,
    varlen_fits,
)
from mlm_pretrain.models.tuned.embedding import is_hooked
from mlm_pretrain.models.tuned.loss import head_cross_entropy_, in_pieces

AnyForward = Forward | DecoderForward


class Passes(Protocol):
    """`forward` is what `reference` or `tuned` made."""

    reference: Callable[..., AnyForward]
    tuned: Callable[..., AnyForward]

    def attentions(self, network: Network, device: torch.device, dtype: torch.dtype) -> dict[str, Attention]:
        """Those that may work here, by name, fastest first."""

    def plain_losses(self, forward: Any, batch: Batch) -> Tensor:
        """Each label's loss, by torch's own cross-entropy, for autograd to differentiate."""

    def predict(self, forward: Any, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """The logits in fp32 and their labels, in one piece or several."""

    def backpropagate(self, forward: AnyForward, batch: Batch, weight: float) -> Tensor:
        """Add the gradient of `weight` times the summed loss to the parameters', and return each label's loss."""
        if isinstance(forward, TunedForward | TunedDecoder) and not is_hooked(forward.head):
            hidden = forward.hidden(batch)
            losses, gradient = head_cross_entropy_(hidden, forward.head, batch.labels, weight, forward.dtype)
            if hidden.requires_grad:  # A callback may have frozen all but the head.
                hidden.backward(gradient)
        else:
            losses = self.plain_losses(forward, batch)
            (weight * losses.sum()).backward()
        return losses.detach()


class _Masked(Passes):
    reference, tuned = ReferenceForward, TunedForward

    def attentions(self, network: Network, device: torch.device, dtype: torch.dtype) -> dict[str, Attention]:
        if device.type == "cpu":
            return {"blockwise": cpu.block_attention}
        if varlen_fits(device, dtype, network.attention_head_size, network.attention_probs_dropout_prob):
            return {"variable-length": varlen_attention, "padded": padded_attention}
        return {"padded": padded_attention}

    def plain_losses(self, forward: Forward, batch: Batch) -> Tensor:
        return F.cross_entropy(forward(batch).float(), batch.labels, reduction="none")

    def predict(self, forward: Forward, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        yield forward(batch), batch.labels


class _Causal(Passes):
    """Every token has a label, so all the logits of a batch would take more memory than all the rest."""

    reference, tuned = ReferenceDecoder, TunedDecoder

    def attentions(self, network: Network, device: torch.device, dtype: torch.dtype) -> dict[str, Attention]:
        return {"causal": cpu.causal_attention if device.type == "cpu" else causal_attention}

    def plain_losses(self, forward: DecoderForward, batch: Batch) -> Tensor:
        def losses(rows: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(forward.logits(rows).float(), labels, reduction="none")

        pieces = in_pieces(forward.hidden(batch), batch.labels, forward.network.vocab_size)
        return torch.cat([checkpoint(losses, *piece, use_reentrant=False) for piece in pieces])

    def predict(self, forward: DecoderForward, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        for rows, labels in in_pieces(forward.hidden(batch), batch.labels, forward.network.vocab_size):
            yield forward.head(rows), labels


PASSES: dict[str, Passes] = {"mlm": _Masked(), "causal": _Causal()}
