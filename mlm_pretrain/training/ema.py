"""An exponential moving average (EMA) of the weights, which stands in for a decay of the learning rate."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import Parameter

from mlm_pretrain.objectives.base import Tether

LIVE = "live/"  # before a weight's name in the state
_STEPS = "average_steps"

# Weights count for less with their age, on a scale of this share of the run, so that no length need be known.
_HORIZON_SHARE, _LONGEST_HORIZON = 0.1, 2000
_UPDATES_A_HORIZON, _LONGEST_STRIDE = 8, 16


class EMA:
    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self._parameters, self.steps = parameters, 0
        self._means = [parameter.detach().clone() for parameter in parameters.values()]

    @torch.no_grad()
    def update(self, tether: Tether | None = None) -> None:
        """Call it after each step."""
        self.steps += 1
        horizon = min(max(1.0, _HORIZON_SHARE * self.steps), _LONGEST_HORIZON)
        stride = min(max(1, int(horizon / _UPDATES_A_HORIZON)), _LONGEST_STRIDE)
        if self.steps % stride == 0:
            back = stride / horizon * tether.share if tether else 0.0
            torch._foreach_lerp_(self._means, list(self._parameters.values()), (stride / horizon - back) / (1 - back))
            if tether:
                torch._foreach_lerp_(self._means, [tether.weights[name] for name in self._parameters], back)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Have the network compute with the average for a while. Nothing is copied."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_tensors(self) -> dict[str, Tensor]:
        """The EMA itself is a checkpoint's model, so its state is the live weights, which training goes on from."""
        live = {LIVE + name: parameter.detach() for name, parameter in self._parameters.items()}
        return live | {_STEPS: torch.tensor(self.steps)}

    def _swap(self) -> None:
        for place, parameter in enumerate(self._parameters.values()):
            parameter.data, self._means[place] = self._means[place], parameter.data


def restore_live_weights(parameters: dict[str, Parameter], tensors: dict[str, Tensor]) -> int:
    """Take an average's state out of `tensors`, if they have one, and return its steps."""
    for name in [name for name in tensors if name.startswith(LIVE)]:
        live = tensors.pop(name)
        if name.removeprefix(LIVE) in parameters:  # One that --freeze now holds stays at its average.
            parameters[name.removeprefix(LIVE)].detach().copy_(live)
    return int(tensors.pop(_STEPS, 0))
