"""Everything that exists only to make training on a CPU faster."""

import ctypes
import os
import platform
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlm_pretrain.models.batch import Layout
from mlm_pretrain.models.tuned import attention

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_SCORES_IN_CACHE = 2**19


def has_bf16() -> bool:
    """Whether the CPU multiplies bf16 natively. Emulated, it is slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor's pages to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def limit_kernel_caches() -> None:
    """oneDNN and torch each keep a kernel for the last 1,024 shapes, and most batches bring new ones.

    Kernels are made among a step's activations and outlive them, which fragments the heap. One cache is enough,
    and it need only last from one layer to the next.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")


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


def causal_attention(query: Tensor, key: Tensor, value: Tensor, queries: Layout, keys: Layout, rate: float) -> Tensor:
    """torch's fused kernel keeps no scores and skips the later keys, but on a CPU it has no dropout."""
    if rate:
        return block_attention(query, key, value, queries, keys, rate, causal=True)
    return attention.causal_attention(query, key, value, queries, keys, rate)


def block_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Layout, keys: Layout, rate: float, causal: bool = False
) -> Tensor:
    """Attention for a few records at a time, so that padding is slight and the scores stay in the cache."""
    heads = query.shape[1]
    size = max(1, _SCORES_IN_CACHE // (heads * max(keys.lengths) ** 2))
    q_blocks, k_blocks = (
        [_Block(side.lengths[start : start + size], heads) for start in range(0, len(side.lengths), size)]
        for side in (queries, keys)
    )
    q_rows, k_rows = ([block.rows for block in blocks] for blocks in (q_blocks, k_blocks))
    parts = zip(query.split(q_rows), key.split(k_rows), value.split(k_rows), q_blocks, k_blocks, strict=True)
    return torch.cat([_BlockAttention.apply(*part, rate, causal) for part in parts])


class _Block:
    """Moves some records' rows between [rows, heads, width] and [records * heads, padded length, width]."""

    def __init__(self, lengths: list[int], heads: int) -> None:
        unit = 32 if max(lengths) > 128 else 16  # Few distinct shapes, since oneDNN compiles a kernel for each.
        padding = np.arange(-(-max(lengths) // unit) * unit) >= np.array(lengths)[:, None]
        places = np.arange(padding.size * heads).reshape(len(lengths), heads, -1).transpose(0, 2, 1)[~padding].ravel()
        sources = np.zeros(padding.size * heads, dtype=np.int64)
        sources[places] = np.arange(len(places))
        self.rows, self.shortest = sum(lengths), min(lengths)
        self.padding, self._places, self._sources = map(torch.from_numpy, (padding.repeat(heads, 0), places, sources))

    def pad(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self._sources).unflatten(0, self.padding.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._places).unflatten(0, (self.rows, -1))


class _BlockAttention(torch.autograd.Function):
    """Keeps the probabilities, and the mask as bytes. Autograd would keep three float tensors of that size."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, queries: _Block, keys: _Block, rate: float, causal: bool
    ) -> Tensor:
        # Both scales go on the small operands, not on the scores.
        q, k, v = queries.pad(q).mul_(q.shape[-1] ** -0.5), keys.pad(k), keys.pad(v).div_(1 - rate)
        scores = q @ k.mT
        scores[..., keys.shortest :] += torch.where(keys.padding[:, None, keys.shortest :], -torch.inf, 0).to(q.dtype)
        if causal:
            scores += torch.full(scores.shape[1:], -torch.inf, dtype=q.dtype).triu_(1)
        weights = scores.softmax(-1)
        mask = _keep_mask(weights.shape, rate) if rate else None
        ctx.save_for_backward(q, k, v, weights, mask)
        ctx.queries, ctx.keys, ctx.rate = queries, keys, rate
        return queries.unpad((weights if mask is None else scores.copy_(mask).mul_(weights)) @ v)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, weights, mask = ctx.saved_tensors
        d_out = ctx.queries.pad(d_out).mul_((~ctx.queries.padding[..., None]).to(q.dtype))
        d_weights, kept = d_out @ v.mT, weights
        if mask is not None:
            kept = mask.to(q.dtype)
            d_weights.mul_(kept)
            kept.mul_(weights)
        d_v = ctx.keys.unpad(kept.mT @ d_out).div_(1 - ctx.rate)
        d_scores = torch._softmax_backward_data(d_weights, weights, -1, q.dtype)
        d_q = ctx.queries.unpad(d_scores @ k).mul_(q.shape[-1] ** -0.5)
        return d_q, ctx.keys.unpad(d_scores.mT @ q), d_v, None, None, None, None
