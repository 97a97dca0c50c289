"""Choose the fastest forward pass that computes, on this very device, what bert4torch computes."""

import logging
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from mlm_pretrain.config.train import TrainConfig
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.tuned import cpu
from mlm_pretrain.training.check import Check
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


def choose_path(model: Model, device: torch.device, dtype: torch.dtype, config: TrainConfig) -> tuple[str, AnyForward]:
    """The first tuned path whose logits, losses and gradient agree with bert4torch's, or else bert4torch's own."""
    paths = tuned_paths(model, device, dtype, config.compile)
    if device.type == "meta":  # It has no values to compare.
        return next(paths)

    check = Check(model, device, dtype, config)
    for name, forward in paths:
        try:
            if (distance := check.disagreement(forward)) is None:
                return name, forward
            log.warning("The %s differs from bert4torch by %.2g on %s and is not used.", name, distance, device)
        except Exception as error:  # A kernel or compiler that this machine lacks can raise anything.
            if is_out_of_memory(error):
                raise
            log.warning("The %s fails on %s and is not used: %s", name, device, str(error).strip().partition("\n")[0])
    log.warning("Training uses the reference, %s, which is slower.", REFERENCE)
    return REFERENCE, PASSES[model.objective.name].reference(model.network, dtype)


def plain_path(model: Model, chosen: str, device: torch.device) -> AnyForward:
    """The counterpart of a chosen path in fp32 and uncompiled, for evaluation."""
    if chosen == REFERENCE:
        return PASSES[model.objective.name].reference(model.network)
    return next(tuned_paths(model, device, torch.float32, compile=False))[1]
