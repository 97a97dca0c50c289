"""Dropout and attention that are faster on a CPU than torch's own."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.models.batch import Layout
from mlm_pretrain.models.tuned import attention

_SCORES_IN_CACHE = 2**19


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


def fused_attention(query: Tensor, key: Tensor, value: Tensor, queries: Layout, keys: Layout, rate: float) -> Tensor:
    """torch's fused kernel for each record in turn, which then needs no mask."""
    if rate:
        return block_attention(query, key, value, queries, keys, rate)
    records = zip(query.split(queries.lengths), key.split(keys.lengths), value.split(keys.lengths), strict=True)
    contexts = (F.scaled_dot_product_attention(*(rows[None].transpose(1, 2) for rows in own)) for own in records)
    return torch.cat([context.transpose(1, 2).squeeze(0) for context in contexts])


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
        self.rows, self.shortest, self.padding = sum(lengths), min(lengths), torch.from_numpy(padding.repeat(heads, 0))
        self.is_view = padding.shape == (1, self.rows)  # One record that needs no padding needs no copy.
        if not self.is_view:
            places = np.arange(padding.size * heads).reshape(len(lengths), heads, -1).transpose(0, 2, 1)[~padding]
            sources = np.zeros(padding.size * heads, dtype=np.int64)
            sources[places.ravel()] = np.arange(places.size)
            self._places, self._sources = torch.from_numpy(places.ravel()), torch.from_numpy(sources)

    def pad(self, rows: Tensor) -> Tensor:
        if self.is_view:
            return rows.transpose(0, 1)
        return rows.flatten(0, 1).index_select(0, self._sources).unflatten(0, self.padding.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        if self.is_view:
            return padded.transpose(0, 1)
        return padded.flatten(0, 1).index_select(0, self._places).unflatten(0, (self.rows, -1))


def _few_heads(q: Tensor, k: Tensor) -> list[slice]:
    """A long record's scores would not stay in the cache for all its heads at once. Each thread needs one."""
    threads = torch.get_num_threads()
    size = threads * max(1, 4 * _SCORES_IN_CACHE // (q.shape[1] * k.shape[1] * q.element_size() * threads))
    return [slice(start, start + size) for start in range(0, len(q), size)]


class _BlockAttention(torch.autograd.Function):
    """Keeps the probabilities, and the mask as bytes. Autograd would keep three float tensors of that size."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, queries: _Block, keys: _Block, rate: float, causal: bool
    ) -> Tensor:
        # Both scales go on the small operands, not on the scores.
        q, k, v = queries.pad(q) * q.shape[-1] ** -0.5, keys.pad(k), keys.pad(v) / (1 - rate)
        shape = torch.Size((*q.shape[:2], k.shape[1]))
        mask, context, all_weights = _keep_mask(shape, rate) if rate else None, q.new_empty(q.shape), []
        hidden_keys = torch.where(keys.padding[:, None, keys.shortest :], -torch.inf, 0).to(q.dtype)
        later_keys = torch.full(shape[1:], -torch.inf, dtype=q.dtype).triu_(1) if causal else None
        ctx.queries, ctx.keys, ctx.rate, ctx.parts = queries, keys, rate, _few_heads(q, k)
        for part in ctx.parts:
            scores = q[part] @ k[part].mT
            scores[..., keys.shortest :] += hidden_keys[part]
            all_weights.append(weights := (scores if later_keys is None else scores.add_(later_keys)).softmax(-1))
            torch.bmm(weights if mask is None else scores.copy_(mask[part]).mul_(weights), v[part], out=context[part])
        ctx.save_for_backward(q, k, v, mask, *all_weights)
        return queries.unpad(context)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, mask, *all_weights), queries, keys = ctx.saved_tensors, ctx.queries, ctx.keys
        d_out = queries.pad(d_out)
        if not queries.is_view:
            d_out.mul_((~queries.padding[..., None]).to(q.dtype))
        d_q, d_k, d_v = (rows.new_empty(rows.shape) for rows in (q, k, v))
        for part, weights in zip(ctx.parts, all_weights, strict=True):
            d_scores, kept = d_out[part] @ v[part].mT, weights
            if mask is not None:
                d_scores.mul_(kept := mask[part].to(q.dtype))
                kept.mul_(weights)
            torch.bmm(kept.mT, d_out[part], out=d_v[part])
            torch._softmax_backward_data(d_scores, weights, -1, q.dtype, grad_input=d_scores)
            torch.bmm(d_scores, k[part], out=d_q[part])
            torch.bmm(d_scores.mT, q[part], out=d_k[part])
        d_q, d_v = d_q.mul_(q.shape[-1] ** -0.5), d_v.div_(1 - ctx.rate)
        return queries.unpad(d_q), keys.unpad(d_k), keys.unpad(d_v), None, None, None, None
