"""Linear layers' weights in the form that products need, made once a step and not once a micro-batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn import Linear

from mlm_pretrain.models.tuned.embedding import gradient_of, is_hooked

Affine = tuple[Tensor, Tensor | None]  # a weight and its bias

_ALIGNMENT = 64  # A GPU's fast kernels refuse an odd width, such as 30,522 or 50,257.


class WorkingWeights:
    """While they are `held`, each copy is a leaf for autograd, and its gradient is passed on to its parameters."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._holding = dtype, False
        self._stacked: dict[tuple[Linear, ...], Affine] = {}
        self._aligned: dict[Linear, Affine] = {}
        self._biases: list[tuple[Tensor, list[Tensor]]] = []  # each copy, with its parameters

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep the copies, for a while in which no parameter changes."""
        self._holding = True
        try:
            yield
        finally:
            self._holding, self._stacked, self._aligned, self._biases = False, {}, {}, []

    def stacked(self, *linears: Linear) -> Affine:
        """One linear layer with the outputs of all of these."""
        is_as_needed = len(linears) == 1 and linears[0].weight.dtype == self._dtype
        if is_as_needed or torch.compiler.is_compiling() or not self._holding:
            return self._stack(linears)
        if linears not in self._stacked:
            if any(map(is_hooked, linears)):
                return self._stack(linears)
            with torch.no_grad():
                weight, bias = self._stacked[linears] = self._stack(linears)
            weights: list[Tensor] = [linear.weight for linear in linears]
            if any(parameter.requires_grad for parameter in weights):
                weight.requires_grad_().register_post_accumulate_grad_hook(partial(_pass_on, weights))
            if bias is not None and any(linear.bias.requires_grad for linear in linears):
                self._biases.append((bias.requires_grad_(), [linear.bias for linear in linears]))
        return self._stacked[linears]

    def aligned(self, head: Linear) -> Affine:
        """The head's weights, with rows of zeros up to an aligned number, and outside autograd."""
        if head.weight.is_cpu and head.weight.dtype == self._dtype:
            return head.weight, head.bias
        copies = self._aligned if self._holding else {}
        if head not in copies:
            copies[head] = self._pad(head.weight), None if head.bias is None else self._pad(head.bias)
        return copies[head]

    def pass_on_biases(self) -> None:
        """Give the biases their copies' gradients. They are many and small, so three operations take them all."""
        if all(copy.grad is None for copy, _ in self._biases):
            return
        parameters = [parameter for _, own in self._biases for parameter in own]
        gradients = torch.cat([gradient_of(copy) for copy, _ in self._biases]).float()
        parts = gradients.split([len(parameter) for parameter in parameters])
        trained = {
            parameter: part for parameter, part in zip(parameters, parts, strict=True) if parameter.requires_grad
        }
        torch._foreach_add_(list(map(gradient_of, trained)), list(trained.values()))
        for copy, _ in self._biases:
            copy.grad = None

    def _stack(self, linears: Sequence[Linear]) -> Affine:
        def join(parameters: list[Tensor]) -> Tensor:
            return (torch.cat(parameters) if len(parameters) > 1 else parameters[0]).to(self._dtype)

        bias = None if linears[0].bias is None else join([linear.bias for linear in linears])
        return join([linear.weight for linear in linears]), bias

    @torch.no_grad()
    def _pad(self, parameter: Tensor) -> Tensor:
        rows = len(parameter)
        copy = parameter.new_empty(
            (rows + -rows % (1 if parameter.is_cpu else _ALIGNMENT), *parameter.shape[1:]), dtype=self._dtype
        )
        copy[:rows].copy_(parameter)
        copy[rows:].zero_()
        return copy


def _pass_on(parameters: list[Tensor], copy: Tensor) -> None:
    parts = gradient_of(copy).split([len(parameter) for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        if parameter.requires_grad:
            gradient_of(parameter).add_(part)
    copy.grad = None
