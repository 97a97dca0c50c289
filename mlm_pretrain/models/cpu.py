"""Everything that exists only to make training on a CPU faster."""

import ctypes
import platform
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlm_pretrain.models.batch import Layout

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def has_bf16() -> bool:
    """Whether the CPU multiplies bf16 natively. Emulated, it is slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor's pages to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def multiply_with_onednn() -> None:
    """Send fp32 products to oneDNN instead of MKL, which runs at half the speed on recent AMD processors.

    torch's only switch for that is the permission to round the inputs to bf16. oneDNN uses the permission only with
    Intel's AMX, and otherwise computes in full fp32. A probe makes sure.
    """
    if not has_bf16():
        return
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    beyond_bf16 = torch.full((256, 256), 1 + 2**-20)
    if torch.cpu._is_amx_tile_supported() or not torch.equal(beyond_bf16 @ torch.eye(256), beyond_bf16):
        matmul.fp32_precision = before


def _keep_mask(shape: torch.Size, rate: float) -> Tensor:
    """uint8, 0 with probability `rate`. It costs one random byte an element; torch's dropout is ten times slower."""
    bits = np.random.SFC64(torch.randint(2**62, ()).numpy()[()])  # Seeded by torch, which checkpointing rewinds.
    # A byte gives rates in steps of 1/256. Rounding up or down at random makes the rate exact on average.
    threshold = int(256 * rate + bits.random_raw() / 2**64)
    draws = bits.random_raw(-(-shape.numel() // 8)).view(np.uint8)[: shape.numel()]
    return torch.from_numpy((draws >= threshold).view(np.uint8)).view(shape)


def dropout(hidden: Tensor, rate: float) -> Tensor:
    return hidden * _keep_mask(hidden.shape, rate).to(hidden.dtype).mul_(1 / (1 - rate)) if rate else hidden


def record_attention(query: Tensor, key: Tensor, value: Tensor, queries: Layout, keys: Layout, rate: float) -> Tensor:
    """Attention one record at a time: no padding, and the scores stay in the cache."""
    context: Tensor = _RecordAttention.apply(query, key, value, queries.lengths, keys.lengths, rate)
    return context


def _by_record(rows: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
    """Views of [heads, length, head width]."""
    return rows.transpose(0, 1).split(lengths, dim=1)


class _RecordAttention(torch.autograd.Function):
    """Keeps the probabilities, and the mask as bytes. Autograd would keep three float tensors of that size."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, q_lengths: list[int], k_lengths: list[int], rate: float
    ) -> Tensor:
        # Both scales go on the small operands, not on the scores.
        query, value = query * query.shape[-1] ** -0.5, value / (1 - rate)
        context = torch.empty_like(query)
        probabilities, masks = [], []
        for q, out, k, v in zip(
            *(_by_record(rows, q_lengths) for rows in (query, context)),
            *(_by_record(rows, k_lengths) for rows in (key, value)),
            strict=True,
        ):
            weights = torch.bmm(q, k.mT).softmax(-1)
            mask = _keep_mask(weights.shape, rate) if rate else None
            out.copy_(torch.bmm(weights if mask is None else mask.to(weights.dtype).mul_(weights), v))
            probabilities.append(weights)
            masks.append(mask)
        ctx.save_for_backward(query, key, value, *probabilities, *masks)
        ctx.q_lengths, ctx.k_lengths, ctx.rate = q_lengths, k_lengths, rate
        return context

    @staticmethod
    def backward(ctx: Any, d_context: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *saved = ctx.saved_tensors
        d_query, d_key, d_value = (rows.new_empty(rows.shape) for rows in (query, key, value))
        for weights, mask, q, d_q, d_out, k, d_k, v, d_v in zip(
            saved[: len(saved) // 2],
            saved[len(saved) // 2 :],
            *(_by_record(rows, ctx.q_lengths) for rows in (query, d_query, d_context)),
            *(_by_record(rows, ctx.k_lengths) for rows in (key, d_key, value, d_value)),
            strict=True,
        ):
            d_weights, kept = torch.bmm(d_out, v.mT), weights
            if mask is not None:
                kept = mask.to(weights.dtype)
                d_weights.mul_(kept)
                kept.mul_(weights)
            d_v.copy_(torch.bmm(kept.mT, d_out))
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            d_q.copy_(torch.bmm(d_scores, k))
            d_k.copy_(torch.bmm(d_scores.mT, q))
        return d_query.mul_(query.shape[-1] ** -0.5), d_key, d_value.div_(1 - ctx.rate), None, None, None
