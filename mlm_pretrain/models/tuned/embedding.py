"""A lookup whose backward pass touches only the rows that were looked up."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def look_up(table: torch.nn.Embedding, ids: Tensor) -> Tensor:
    """Autograd would clear a new table for each micro-batch's gradient, and then add all of it to `grad`."""
    return table(ids) if is_hooked(table) else _LookUp.apply(table.weight, table, ids)


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether someone, such as a callback, counts on seeing its calls or its gradients. torch has no public test."""
    return has_hooks(module) or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters())


def has_hooks(module: torch.nn.Module) -> bool:
    return any((module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks))


def gradient_of(parameter: Tensor) -> Tensor:
    """A parameter's `grad`, made of zeros if it has none."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, table: torch.nn.Embedding, ids: Tensor) -> Tensor:
        ctx.table, ctx.ids = table, ids
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[None, ...]:
        if ctx.table.padding_idx is not None:
            d_rows = d_rows.masked_fill((ctx.ids == ctx.table.padding_idx)[:, None], 0)
        gradient_of(ctx.table.weight).index_add_(0, ctx.ids, d_rows)
        return None, None, None
