"""Dropout and attention that are faster on a CPU than torch's own."""

from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from mlm_pretrain.models.batch import Layout
from mlm_pretrain.models.tuned import attention
from mlm_pretrain.models.tuned.round_sizes import rounded_up

_LONG = 128  # tokens
_SCORES_IN_CACHE = 2**19
_SCORES_WORTH_A_BLOCK = 2**16  # A further block costs as much as this much padding.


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
    """torch's fused kernel for each record in turn, which then needs no mask. It is slow on short ones."""
    if rate or len(key) < _LONG * len(keys.lengths):
        return block_attention(query, key, value, queries, keys, rate)
    records = zip(query.split(queries.lengths), key.split(keys.lengths), value.split(keys.lengths), strict=True)
    contexts = (F.scaled_dot_product_attention(*(rows[None].transpose(1, 2) for rows in own)) for own in records)
    return torch.cat([context.transpose(1, 2).squeeze(0) for context in contexts])


def block_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Layout, keys: Layout, rate: float, causal: bool = False
) -> Tensor:
    """Attention for records of like length at a time, so that padding is slight and the scores stay in the cache."""
    blocks = _blocks(tuple(queries.lengths), tuple(keys.lengths), query.shape[1])
    return _BlockAttention.apply(query, key, value, blocks, rate, causal)


@lru_cache(4)  # Nearly every layer has the same.
def _blocks(queries: tuple[int, ...], keys: tuple[int, ...], heads: int) -> list[tuple["_Block", "_Block"]]:
    """The queries' and the keys' side of each."""
    groups: list[list[int]] = []
    full = wasted = 0
    for record in sorted(range(len(keys)), key=lambda record: -keys[record]):
        wasted += full - (scores := heads * _padded(keys[record]) ** 2)
        if not groups or wasted > _SCORES_WORTH_A_BLOCK or (len(groups[-1]) + 1) * full > _SCORES_IN_CACHE:
            groups.append([])
            full, wasted = scores, 0
        groups[-1].append(record)
    own, seen = np.cumsum([0, *queries]), np.cumsum([0, *keys])
    return [(_Block(own, np.array(group), heads), _Block(seen, np.array(group), heads)) for group in groups]


def _padded(length: int) -> int:
    """To one of a few sizes, since oneDNN compiles a kernel for each."""
    unit = 32 if length > 64 else 16 if length > 8 else 8
    return -(-length // unit) * unit


class _Block:
    """Moves some records' rows between [rows, heads, width] and [records * heads, padded length, width]."""

    def __init__(self, bounds: NDArray[np.int64], records: NDArray[np.int64], heads: int) -> None:
        # The number of records is rounded like their length. Copies fill it up, and their results are dropped.
        real, records = len(records) * heads, np.resize(records, rounded_up(len(records), 2))
        starts, lengths = bounds[records], bounds[records + 1] - bounds[records]
        padding = (columns := np.arange(_padded(lengths.max()))) >= lengths[:, None]
        self.shortest, self.padding = int(lengths.min()), torch.from_numpy(padding := padding.repeat(heads, 0))
        # One record that needs no padding needs no copy.
        self.view = slice(starts[0], starts[0] + self.shortest) if padding.shape == (heads, self.shortest) else None
        if not self.view:
            sources = ((starts[:, None, None] + columns) * heads + np.arange(heads)[:, None]).reshape(padding.shape)
            indices = (sources * ~padding).ravel(), np.flatnonzero(kept := ~padding[:real]), sources[:real][kept]
            self._sources, self._places, self._rows = map(torch.from_numpy, indices)

    def pad(self, rows: Tensor) -> Tensor:
        if self.view:
            return rows[self.view].transpose(0, 1)
        return rows.flatten(0, 1).index_select(0, self._sources).unflatten(0, self.padding.shape)

    def unpad(self, padded: Tensor, rows: Tensor) -> None:
        if self.view:
            rows[self.view] = padded.transpose(0, 1)
        else:
            _as_words(rows).index_copy_(0, self._rows, _as_words(padded).index_select(0, self._places))


def _as_words(rows: Tensor) -> Tensor:
    """A head's values as few large numbers, since `index_copy_` moves one number at a time."""
    flat = rows.flatten(0, 1)
    return flat if flat.shape[1] * flat.element_size() % 16 else flat.view(torch.complex128)


def _few_heads(q: Tensor, k: Tensor) -> list[slice]:
    """A long record's scores would not stay in the cache for all its heads at once. Each thread needs one."""
    threads = torch.get_num_threads()
    size = threads * max(1, 4 * _SCORES_IN_CACHE // (q.shape[1] * k.shape[1] * q.element_size() * threads))
    return [slice(start, start + size) for start in range(0, len(q), size)]


class _BlockAttention(torch.autograd.Function):
    """Keeps the probabilities, and the mask as bytes. Autograd would keep three float tensors of that size."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: list[tuple[_Block, _Block]],
        rate: float,
        causal: bool,
    ) -> Tensor:
        # Both scales go on the small operands, not on the scores. The results are also laid out for `_Block.pad`.
        query, key, value = query * query.shape[-1] ** -0.5, key.contiguous(), value / (1 - rate)
        result, saved = query.new_empty(query.shape), []
        for queries, keys in blocks:
            q, k, v = queries.pad(query), keys.pad(key), keys.pad(value)
            shape = torch.Size((*q.shape[:2], k.shape[1]))
            mask, context = _keep_mask(shape, rate) if rate else None, q.new_empty(q.shape)
            hidden_keys = torch.where(keys.padding[:, None, keys.shortest :], -torch.inf, 0).to(q.dtype)
            later_keys = torch.full(shape[1:], -torch.inf, dtype=q.dtype).triu_(1) if causal else None
            saved += [q, k, v, mask]
            for part in _few_heads(q, k):
                scores = q[part] @ k[part].mT
                scores[..., keys.shortest :] += hidden_keys[part]
                weights = (scores if later_keys is None else scores.add_(later_keys)).softmax(-1)
                torch.bmm(
                    weights if mask is None else scores.copy_(mask[part]).mul_(weights), v[part], out=context[part]
                )
                saved += [weights] * any(ctx.needs_input_grad)
            queries.unpad(context, result)
        ctx.blocks, ctx.rate, ctx.shapes = blocks, rate, (query.shape, key.shape, value.shape)
        ctx.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        saved, d_result = iter(ctx.saved_tensors), d_result.contiguous()
        d_query, d_key, d_value = map(d_result.new_empty, ctx.shapes)
        for queries, keys in ctx.blocks:
            (q, k, v, mask), d_out = islice(saved, 4), queries.pad(d_result)
            if not queries.view:
                d_out.mul_((~queries.padding[..., None]).to(q.dtype))
            d_q, d_k, d_v = (rows.new_empty(rows.shape) for rows in (q, k, v))
            for part in _few_heads(q, k):
                d_scores, kept = d_out[part] @ v[part].mT, (weights := next(saved))
                if mask is not None:
                    d_scores.mul_(kept := mask[part].to(q.dtype))
                    kept.mul_(weights)
                torch.bmm(kept.mT, d_out[part], out=d_v[part])
                torch._softmax_backward_data(d_scores, weights, -1, q.dtype, grad_input=d_scores)
                torch.bmm(d_scores, k[part], out=d_q[part])
                torch.bmm(d_scores.mT, q[part], out=d_k[part])
            queries.unpad(d_q, d_query)
            keys.unpad(d_k, d_key)
            keys.unpad(d_v, d_value)
        return d_query.mul_(d_query.shape[-1] ** -0.5), d_key, d_value.div_(1 - ctx.rate), None, None, None
