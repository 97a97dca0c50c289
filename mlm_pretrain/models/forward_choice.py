"""Choose the fastest forward pass that computes, on this very device, what the family's reference computes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from mlm_pretrain.common import cause_of, log
from mlm_pretrain.hardware.memory import is_out_of_memory
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.parity_check import BatchSize, ParityCheck, scoring_disagreement
from mlm_pretrain.models.tuned import cpu


def _tuned(model: Model, device: torch.device, dtype: torch.dtype, *, compile: bool) -> Iterator[tuple[str, Forward]]:
    """The family's tuned passes that may work here, with their names, fastest first."""
    network, tuned = model.network, model.architecture.tuned
    if tuned is None:
        return
    for kind, attention in tuned.attentions(network, device, dtype).items():
        name = f"tuned path with {kind} attention"
        if compile:
            yield f"compiled {name}", tuned(network, dtype, attention).compiled()
        yield name, tuned(network, dtype, attention, cpu.dropout if device.type == "cpu" else F.dropout)


def choose_forward(
    model: Model, device: torch.device, dtype: torch.dtype, compile_for: BatchSize | None
) -> tuple[str, Forward]:
    """The first tuned pass whose losses and gradient agree with the reference's, or else the reference.

    With `compile_for`, the size of a full micro-batch, the compiled ones come first.
    """
    reference = model.architecture.reference.name, model.architecture.reference(model.network, dtype)
    candidates = _tuned(model, device, dtype, compile=bool(compile_for))
    if device.type == "meta" or not model.architecture.tuned:  # There is nothing to compare.
        return next(candidates, reference)
    return (
        _first_sound(model, device, candidates, ParityCheck(model, device, dtype, compile_for).disagreement)
        or reference
    )


def choose_scoring_forward(model: Model, device: torch.device) -> Forward:
    """`choose_forward` for a model that is only scored, whose check therefore makes no gradient."""
    candidates, check = (
        _tuned(model, device, torch.float32, compile=False),
        partial(scoring_disagreement, model, device),
    )
    found = _first_sound(model, device, candidates, check) if model.architecture.tuned else None
    return found[1] if found else model.architecture.reference(model.network)


def _first_sound(
    model: Model,
    device: torch.device,
    candidates: Iterator[tuple[str, Forward]],
    disagreement: Callable[[Forward], float | None],
) -> tuple[str, Forward] | None:
    reference = model.architecture.reference
    for name, forward in candidates:
        try:
            if (distance := disagreement(forward)) is None:
                return name, forward
            log.warning(
                "The %s differs from %s by %.2g on %s and is not used.", name, reference.library, distance, device
            )
        except Exception as error:  # A kernel or compiler that this machine lacks can raise anything.
            if is_out_of_memory(error):
                raise
            log.warning("The %s fails on %s and is not used: %s", name, device, cause_of(error))
    log.warning("The model uses the reference, %s, which is slower.", reference.name)
    return None


def scoring_forward(model: Model, chosen: str, device: torch.device) -> Forward:
    """The counterpart of a chosen pass in fp32 and uncompiled."""
    if chosen == model.architecture.reference.name:
        return model.architecture.reference(model.network)
    return next(_tuned(model, device, torch.float32, compile=False))[1]
