"""Grow the weights that have a row for each token or each position, whatever the family calls them."""

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import torch

from mlm_pretrain.models.architecture import Tensors
from mlm_pretrain.models.model import Model, build_network
from mlm_pretrain.models.snapshot import model_tensors


def with_tokens(model: Model, tensors: Tensors, pieces: Mapping[int, list[int]]) -> Tensors:
    """Each new id gets the mean of its pieces' rows. A table with spare rows grows only once those are used."""
    grown = dict(tensors)
    for name, axis in _axes(model, tensors, "vocab_size").items():
        old = tensors[name].movedim(axis, 0)
        new = torch.cat([old, old.new_zeros(max(0, max(pieces) + 1 - len(old)), *old.shape[1:])])
        new[list(pieces)] = torch.stack([old[ids].mean(0) for ids in pieces.values()])
        grown[name] = new.movedim(0, axis)
    return grown


def with_positions(model: Model, tensors: Tensors, length: int) -> Tensors:
    """New positions repeat the old ones, as Longformer's began, so that neighbours still know each other."""
    grown, repeated = dict(tensors), torch.arange(model.max_length, length) % model.max_length
    fixed = {name for name, parameter in model.network.named_parameters() if not parameter.requires_grad}
    for name, axis in _axes(model, tensors, "max_position_embeddings").items():
        old = tensors[name].movedim(axis, 0)
        new = old[-model.max_length :][repeated]
        if name in fixed:  # Training would never tell the repeats apart, so they come from the table's formula.
            longer = replace(model.architecture, max_position_embeddings=len(old) + len(new))
            new = build_network(longer).state_dict()[name].movedim(axis, 0)[len(old) :]
        grown[name] = torch.cat([old, new]).movedim(0, axis)
    return grown


def _axes(model: Model, tensors: Tensors, size: str) -> dict[str, int]:
    """The tensors, and the axis of each, that get one more row when the config's `size` is one more."""
    change: dict[str, Any] = {size: getattr(model.architecture, size) + 1}
    architecture = replace(model.architecture, **change)
    with torch.device("meta"), redirect_stdout(io.StringIO()):  # bert4torch objects to that device, and goes on.
        network = build_network(architecture)
    # What a new network ties, and so saves once, a published one may have twice, as ALBERT has its head's bias.
    larger = network.state_dict() | model_tensors(replace(model, architecture=architecture, network=network))
    return {
        name: axis
        for name, tensor in tensors.items()
        for axis, rows in enumerate(tensor.shape)
        if larger.get(name, tensor).shape[axis] == rows + 1
    }
