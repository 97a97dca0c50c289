"""Every gradient of a step and each record's loss, in one buffer, so that one operation covers them all."""

import torch
from torch import Tensor
from torch.nn import Module, Parameter


class GradientBuffer:
    """Matrices come first, so that no vector of an odd length spoils their alignment, and the losses last."""

    def __init__(self, parameters: list[Parameter], records: int) -> None:
        order = sorted(parameters, key=lambda parameter: parameter.ndim < 2)
        sizes = [parameter.numel() for parameter in order]
        self.buffer = torch.zeros(sum(sizes) + records, device=parameters[0].device)
        self.gradient, self.losses = self.buffer.split([sum(sizes), records])
        parts = dict(zip(order, self.gradient.split(sizes), strict=True))
        self.parts = {parameter: parts[parameter].view_as(parameter) for parameter in parameters}

    def reset(self) -> None:
        self.buffer.zero_()
        for parameter, gradient in self.parts.items():
            # Each time, since a callback may have called zero_grad(). Without one, neither decay nor momentum moves it.
            parameter.grad = gradient if parameter.requires_grad else None

    def in_order_of_completion(self, layers: list[Module]) -> list[Tensor]:
        """The whole buffer in pieces: each trained layer's matrices from the top down, and then the rest."""
        matrices = [[self.parts[p] for p in layer.parameters() if p.ndim >= 2 and p in self.parts] for layer in layers]
        if not (matrices := [own for own in matrices if own]):
            return [self.buffer]
        edges = [int(own[0].storage_offset()) for own in matrices]
        before, *within, after = self.buffer.tensor_split([*edges, edges[-1] + sum(map(Tensor.numel, matrices[-1]))])
        return [piece for piece in (*reversed(within), before, after) if len(piece)]
