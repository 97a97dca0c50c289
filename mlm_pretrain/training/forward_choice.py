"""Choose the fastest forward pass that computes, on this very device, what bert4torch computes."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from mlm_pretrain.common import cause_of, log
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.tuned import cpu
from mlm_pretrain.training.check import BatchSize, Check
from mlm_pretrain.training.memory import is_out_of_memory

REFERENCE = "bert4torch's forward pass"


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
    """The first tuned pass whose logits, losses and gradient agree with bert4torch's, or else bert4torch's own.

    With `compile_for`, the size of a full micro-batch, the compiled ones come first.
    """
    reference = REFERENCE, model.architecture.reference(model.network, dtype)
    candidates = _tuned(model, device, dtype, compile=bool(compile_for))
    if device.type == "meta" or not model.architecture.tuned:  # There is nothing to compare.
        return next(candidates, reference)

    check = Check(model, device, dtype, compile_for)
    for name, forward in candidates:
        try:
            if (distance := check.disagreement(forward)) is None:
                return name, forward
            log.warning("The %s differs from bert4torch by %.2g on %s and is not used.", name, distance, device)
        except Exception as error:  # A kernel or compiler that this machine lacks can raise anything.
            if is_out_of_memory(error):
                raise
            log.warning("The %s fails on %s and is not used: %s", name, device, cause_of(error))
    log.warning("Training uses the reference, %s, which is slower.", REFERENCE)
    return reference


def scoring_forward(model: Model, chosen: str, device: torch.device) -> Forward:
    """The counterpart of a chosen pass in fp32 and uncompiled."""
    if chosen == REFERENCE:
        return model.architecture.reference(model.network)
    return next(_tuned(model, device, torch.float32, compile=False))[1]
