"""The recipes' optimizers, fp16's loss scale, and their state as a flat table of tensors."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Adam, AdamW, Optimizer

from mlm_pretrain.config.recipes import RECIPES
from mlm_pretrain.config.train import OptimizingSettings

RATE = "relative_rate"  # of a group of parameters

_WORDS = re.compile(r"(word|tok)_embeddings")
_HIDDEN = re.compile(r"\.\d+\.|^mlmDense")  # in a numbered layer, or between the last and the head


class LossScale(NamedTuple):
    """fp16 gradients underflow unless the loss is scaled up, and overflow if it is scaled too far."""

    value: float
    good_steps: int = 0

    def after_good_step(self) -> "LossScale":
        return LossScale(self.value * 2) if self.good_steps + 1 >= 2000 else LossScale(self.value, self.good_steps + 1)


def build_optimizer(
    parameters: dict[str, Parameter], settings: OptimizingSettings, dtype: torch.dtype, word_rate: float = 1.0
) -> Optimizer:
    """The optimizer of the recipe. Biases and norms get no weight decay, and nor do words that have their own rate."""
    recipe = RECIPES[settings.recipe]
    vectors = [parameter for parameter in parameters.values() if parameter.ndim < 2]
    matrices = {name: parameter for name, parameter in parameters.items() if parameter.ndim >= 2}
    # Muon suits the matrices between hidden states, and not those with a row for each token or position.
    hidden = [name for name, matrix in matrices.items() if matrix.ndim == 2 and _HIDDEN.search(name)]
    for_muon = [matrices.pop(name) for name in hidden if recipe.optimizer == "muon"]
    words = [matrices.pop(name) for name in list(matrices) if word_rate != 1 and _WORDS.search(name)]

    groups: list[dict[str, Any]] = [
        {"params": list(matrices.values()), "weight_decay": settings.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
        *[{"params": words, "weight_decay": 0.0, RATE: word_rate}] * bool(words),
    ]
    kind = Adam if recipe.optimizer == "adam" else AdamW
    adam = kind(groups, lr=settings.lr or 0.0, betas=recipe.betas, eps=recipe.eps, fused=not vectors[0].is_meta)
    if not for_muon:
        return adam
    return Muon(for_muon, adam, settings.weight_decay, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)


class Muon(Optimizer):
    """Muon for `matrices` and `rest` for the other parameters, as one optimizer with one learning rate.

    The update is that of torch.optim.Muon with `match_rms_adamw`. That class takes one matrix at a time and always
    computes in bf16, which most CPUs only emulate; this one batches the matrices of a shape, in any `dtype`.
    """

    def __init__(self, matrices: list[Parameter], rest: Optimizer, weight_decay: float, dtype: torch.dtype) -> None:
        own = {"params": matrices, "weight_decay": weight_decay, "momentum": 0.9}
        super().__init__([*rest.param_groups, own], {"lr": rest.defaults["lr"]})
        self.rest, self.dtype = rest, dtype
        rest.state = self.state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.rest.step()
        group = self.param_groups[-1]
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                by_shape[matrix.shape].append(matrix)
        for shape, matrices in by_shape.items():
            directions = torch.stack([self._nesterov(matrix, group["momentum"]) for matrix in matrices])
            for matrix, update in zip(matrices, _orthogonalize(directions), strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.add_(update, alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)  # as large as AdamW's updates

    def _nesterov(self, matrix: Tensor, momentum: float) -> Tensor:
        assert matrix.grad is not None
        state = self.state[matrix]
        if not state:
            state["momentum"] = torch.zeros_like(matrix)
        return matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - momentum), momentum).to(self.dtype)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, by Keller Jordan's quintic Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def optimizer_tensors(optimizer: Optimizer, parameters: dict[str, Parameter]) -> dict[str, Tensor]:
    """The live state, as "PARAMETER/KEY"."""
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in parameters.items()}
    return {f"{name}/{key}": tensor for name, state in states.items() for key, tensor in state.items()}


def load_optimizer_tensors(optimizer: Optimizer, parameters: dict[str, Parameter], tensors: dict[str, Tensor]) -> None:
    optimizer.state.clear()
    for label, tensor in tensors.items():
        name, _, key = label.partition("/")
        if name in parameters:  # --freeze may have changed.
            optimizer.state[parameters[name]][key] = tensor.to(parameters[name].device, copy=True)
