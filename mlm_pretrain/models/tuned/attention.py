"""Attention between packed rows. Queries, keys, values and the result are all [rows, heads, head width]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.models.batch import Layout

# query, key, value, the queries' layout, the keys' layout, dropout rate
Attention = Callable[[Tensor, Tensor, Tensor, Layout, Layout, float], Tensor]


def padded_attention(query: Tensor, key: Tensor, value: Tensor, queries: Layout, keys: Layout, rate: float) -> Tensor:
    """Pads to the longest record for this one operation. Works on any device, in any precision, with dropout."""
    query, key, value = (padded.transpose(1, 2) for padded in (queries.pad(query), keys.pad(key), keys.pad(value)))
    # The fastest kernels take no mask.
    mask = keys.real[:, None, None, :] if min(keys.lengths) < max(keys.lengths) else None
    context = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=rate)
    return queries.unpad(context.transpose(1, 2))


def causal_attention(query: Tensor, key: Tensor, value: Tensor, queries: Layout, keys: Layout, rate: float) -> Tensor:
    """No token sees the padding, which comes after it. With no mask to pass, the fastest kernels apply."""
    query, key, value = (queries.pad(rows).transpose(1, 2) for rows in (query, key, value))
    context = F.scaled_dot_product_attention(query, key, value, dropout_p=rate, is_causal=True)
    return queries.unpad(context.transpose(1, 2))


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, queries: Layout, keys: Layout, rate: float) -> Tensor:
    """FlashAttention with no padding at all. For recent GPUs, in half precision, without dropout."""
    from torch.nn.attention.varlen import varlen_attn  # Slow to import, and of no use on a CPU.

    assert not rate, "varlen_attn has no dropout"
    context = varlen_attn(query, key, value, queries.bounds, keys.bounds, max(queries.lengths), max(keys.lengths))
    assert isinstance(context, Tensor)
    return context


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Layout, keys: Layout, rate: float, causal: bool = False
) -> Tensor:
    """The kernel under `varlen_attention`, which also has dropout. It is private, so it needs the start-up check."""
    lengths = queries.bounds, keys.bounds, max(queries.lengths), max(keys.lengths)
    context: Tensor = torch.ops.aten._flash_attention_forward(query, key, value, *lengths, rate, causal, False)[0]
    return context


def flash_fits(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return device.type != "cpu" and dtype != torch.float32 and head_width % 8 == 0 and head_width <= 256
