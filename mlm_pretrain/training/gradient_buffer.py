"""Every gradient of a step and each record's loss, in one buffer, so that one operation covers them all."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Module, Parameter


class GradientBuffer:
    """Matrices come first, so that no vector of an odd length spoils their alignment, and the losses last."""

    def __init__(self, parameters: list[Parameter], records: int, terms: Sequence[str]) -> None:
        order = sorted(parameters, key=lambda parameter: parameter.ndim < 2)
        sizes = [parameter.numel() for parameter in order]
        self.whole = torch.zeros(sum(sizes) + len(terms) + records, device=parameters[0].device)
        self.gradient, self.sums = self.whole.tensor_split([sum(sizes)])
        self.terms, self.losses = dict(zip(terms, self.sums[: len(terms)], strict=True)), self.sums[len(terms) :]
        parts = dict(zip(order, self.gradient.split(sizes), strict=True))
        self.parts = {parameter: parts[parameter].view_as(parameter) for parameter in parameters}

    def reset(self) -> None:
        self.whole.zero_()
        for parameter, gradient in self.parts.items():
            # Set each time, since a callback may have called zero_grad(). A frozen parameter gets no gradient at all,
            # or weight decay and momentum would move it.
            parameter.grad = gradient if parameter.requires_grad else None

    def in_order_of_completion(self, layers: list[Module]) -> list[Tensor]:
        """The whole buffer in pieces: each trained layer's matrices from the top down, and then the rest."""
        matrices = [[self.parts[p] for p in layer.parameters() if p.ndim >= 2 and p in self.parts] for layer in layers]
        if not (matrices := [own for own in matrices if own]):
            return [self.whole]
        edges = [int(own[0].storage_offset()) for own in matrices]
        before, *within, after = self.whole.tensor_split([*edges, edges[-1] + sum(map(Tensor.numel, matrices[-1]))])
        return [piece for piece in (*reversed(within), before, after) if len(piece)]
