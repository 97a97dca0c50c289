"""Gradient caching (arXiv 2101.06983), for a loss that compares the vectors of a whole step, such as a contrastive one.

The gradient is that of one large batch, however the step is split into micro-batches and among ranks.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mlm_pretrain.models.batch import Batch
from mlm_pretrain.objectives.step_pass import StepPass


def backward_with_cache(
    step: StepPass, embed: Callable[[Batch], Tensor], losses_of: Callable[[Tensor, Tensor], dict[str, Tensor]]
) -> None:
    """For an objective that `spans_step`. `embed` gives a vector for each label of a batch.

    `losses_of` takes all the step's vectors and their slots, and gives each one's `loss` and any further terms.
    """
    own = []
    for number, micro in enumerate(step):
        with torch.set_grad_enabled(not number):  # One graph fits in memory, and spares its second forward pass.
            own.append((embed(micro.batch).float(), micro.slots))

    vectors_by_rank = step.gather([vectors.detach() for vectors, _ in own])
    slots = torch.cat([piece for pieces in step.gather([slots for _, slots in own]) for piece in pieces])
    all_vectors = torch.cat([piece for pieces in vectors_by_rank for piece in pieces]).requires_grad_()
    terms = losses_of(all_vectors, slots)
    # Every rank computes the whole loss, so only rank 0 adds the gradient of its own parameters, such as a temperature.
    (step.weight * terms["loss"].sum()).backward(inputs=[all_vectors] if step.rank else None)
    assert all_vectors.grad is not None

    start = sum(len(piece) for pieces in vectors_by_rank[: step.rank] for piece in pieces)
    for number, (micro, (vectors, _)) in enumerate(zip(step, own, strict=True)):
        rows = slice(start, start := start + len(vectors))
        step.record(micro.slots, **{name: values[rows] for name, values in terms.items()})
        if (vectors := embed(micro.batch).float() if number else vectors).requires_grad:  # All may be frozen.
            vectors.backward(all_vectors.grad[rows])
