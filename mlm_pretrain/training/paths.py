"""Choose the fastest forward pass that computes, on this very device, what bert4torch computes."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.models import cpu
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.embedding import gradient_of
from mlm_pretrain.models.model import Model, evaluating, in_mode
from mlm_pretrain.records import Record
from mlm_pretrain.training.memory import is_out_of_memory
from mlm_pretrain.training.passes import PASSES, AnyForward

log = logging.getLogger(__name__)

REFERENCE = "bert4torch's forward pass"


def tuned_paths(
    model: Model, device: torch.device, dtype: torch.dtype, compile: bool
) -> Iterator[tuple[str, AnyForward]]:
    """The tuned paths that may work here, with their names, fastest first."""
    network, passes = model.network, PASSES[model.objective.name]
    for kind, attention in passes.attentions(network, device, dtype).items():
        name = f"tuned path with {kind} attention"
        if compile:
            compiler = partial(torch.compile, dynamic=True)
            yield f"compiled {name}", passes.tuned(network, dtype, attention, compiler=compiler)
        yield name, passes.tuned(network, dtype, attention, cpu.dropout if device.type == "cpu" else F.dropout)


def choose_path(model: Model, device: torch.device, dtype: torch.dtype, compile: bool) -> tuple[str, AnyForward]:
    """The first tuned path whose logits, losses and gradient agree with bert4torch's, or else bert4torch's own."""
    network, passes = model.network, PASSES[model.objective.name]
    paths = tuned_paths(model, device, dtype, compile)
    if device.type == "meta":  # It has no values to compare.
        return next(paths)

    batch = _probe(model).to(device)
    reference = passes.reference(network, dtype)
    exact = _measure(passes.reference(network), model, batch)
    # Allow a few times the error that this precision causes in bert4torch itself. A GPU's fp32 products are TF32.
    rounding = 0.0 if dtype == torch.float32 else _distance(_measure(reference, model, batch), exact)
    tolerance = 4 * rounding + (1e-2 if device.type == "cuda" else 1e-3)

    for name, forward in paths:
        try:
            if (distance := _distance(_measure(forward, model, batch), exact)) <= tolerance:
                _rehearse(forward, model, batch)
                return name, forward
            log.warning("The %s differs from bert4torch by %.2g on %s and is not used.", name, distance, device)
        except Exception as error:  # A kernel or compiler that this machine lacks can raise anything.
            if is_out_of_memory(error):
                raise
            log.warning("The %s fails on %s and is not used: %s", name, device, str(error).strip().partition("\n")[0])
        finally:
            network.zero_grad()
    log.warning("Training uses the reference, %s, which is slower.", REFERENCE)
    return REFERENCE, reference


def plain_path(model: Model, chosen: str, device: torch.device) -> AnyForward:
    """The counterpart of a chosen path in fp32 and uncompiled, for evaluation."""
    if chosen == REFERENCE:
        return PASSES[model.objective.name].reference(model.network)
    return next(tuned_paths(model, device, torch.float32, compile=False))[1]


def _probe(model: Model) -> Batch:
    """A few short records of unequal length, with a label at every third position."""
    rng = np.random.default_rng(0)
    records = []
    for length in (24, 7, 13):
        ids, labels = rng.integers(1, model.vocab_size, (2, min(length, model.max_length)))
        records.append(Record(ids, labels * (np.arange(len(ids)) % 3 == 0)))
    return Batch.of(records, model.architecture)


def _measure(forward: AnyForward, model: Model, batch: Batch) -> tuple[Tensor, ...]:
    """Without dropout: the logits, the losses, and the gradient at both ends of the network."""
    network = model.network
    network.zero_grad()
    with evaluating(network):
        logits = forward(batch).detach().float()
        losses = PASSES[model.objective.name].backpropagate(forward, batch, 1 / len(batch.labels))
    words = gradient_of(network.embeddings.word_embeddings.weight)[batch.ids]
    head = gradient_of(forward.head.weight)[batch.labels]
    return logits, losses, words, _lowest_gradient(model), head


def _rehearse(forward: AnyForward, model: Model, batch: Batch) -> None:
    """Dropout and activation checkpointing take kernels and compiled graphs of their own. Their result is random."""
    with in_mode(model.network, training=True):
        PASSES[model.objective.name].backpropagate(forward, batch, 1 / len(batch.labels))
    if not _lowest_gradient(model).isfinite().all():
        raise FloatingPointError("in training, its gradient is not finite")


def _lowest_gradient(model: Model) -> Tensor:
    """One that has come back through every layer. Llama has no table of positions."""
    named = model.network.named_parameters()
    return gradient_of(next(p for name, p in named if "position_emb" in name or "attnLayerNorm" in name))


def _distance(found: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> float:
    return (
        torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in zip(found, exact, strict=True)])
        .max()
        .item()
    )
