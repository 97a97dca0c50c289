"""Attention between packed rows. Queries, keys, values and the result are all [rows, heads, head width]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.models.batch import Layout

# query, key, value, the queries' layout, the keys' layout, dropout rate
Attention = Callable[[Tensor, Tensor, Tensor, Layout, Layout, float], Tensor]


def padded_attention(query: Tensor, key: Tensor, value: Tensor, queries: Layout, keys: Layout, rate: float) -> Tensor:
    """Pads records of like length for this one operation. Works on any device, in any precision, with dropout."""
    if len(groups := keys.by_length()) > 1:
        parts = [(*queries.part(group), *keys.part(group)) for group in groups]
        contexts = [padded_attention(query[q], key[k], value[k], own, seen, rate) for own, q, seen, k in parts]
        return torch.cat(contexts)[torch.cat([part[1] for part in parts]).argsort()]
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


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Layout,
    keys: Layout,
    rate: float,
    causal: bool = False,
    window: int | None = None,
) -> Tensor:
    """No padding at all, for recent GPUs in half precision.

    torch's public `varlen_attn` has no dropout. This is the private kernel under it, so it needs the start-up check.
    """
    lengths = queries.bounds, keys.bounds, max(queries.lengths), max(keys.lengths)
    sides = {"window_size_left": window, "window_size_right": window}
    return torch.ops.aten._flash_attention_forward(query, key, value, *lengths, rate, causal, False, **sides)[0]


def is_flash(attention: Attention) -> bool:
    return getattr(attention, "func", attention) is flash_attention


def local_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Layout, keys: Layout, rate: float, window: int
) -> Tensor:
    """Each token sees those of its record within `window` places, at a cost that grows with the number of tokens.

    The packed rows are cut into blocks of that size, and each is given its own keys and its two neighbours'.
    """
    rows, size = len(query), max(window, 1)
    spare = -rows % size
    places = torch.arange(-size, rows + spare + size, dtype=torch.int32, device=query.device)
    records = torch.searchsorted(keys.bounds, places, right=True).unfold(0, 3 * size, size)
    offsets = torch.arange(3 * size, device=query.device)
    near = (offsets[size:-size, None] - offsets).abs() <= window
    mask = near & (records[:, size:-size, None] == records[:, None])

    query = F.pad(query, (0, 0, 0, 0, 0, spare)).unflatten(0, (-1, size))
    blocks = (F.pad(own, (0, 0, 0, 0, size, spare + size)).unflatten(0, (-1, size)) for own in (key, value))
    key, value = (torch.cat([own[:-2], own[1:-1], own[2:]], dim=1) for own in blocks)
    query, key, value = (own.transpose(1, 2) for own in (query, key, value))
    context = F.scaled_dot_product_attention(query, key, value, attn_mask=mask[:, None], dropout_p=rate)
    return context.transpose(1, 2).flatten(0, 1)[:rows]


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions, which pair the two halves of a head."""
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def flash_fits(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return device.type != "cpu" and dtype != torch.float32 and head_width % 8 == 0 and head_width <= 256
