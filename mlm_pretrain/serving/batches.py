"""Texts of like length in padded batches, for a network of transformers'."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_MOST_TOKENS = 4096  # with padding


def by_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """The numbers of each batch's texts, the shortest first."""
    batch: list[int] = []
    for number in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[number] > _MOST_TOKENS:
            yield batch
            batch = []
        batch.append(number)
    yield from filter(None, [batch])


def padded(rows: Sequence[Sequence[int]], padding: int, device: torch.device) -> dict[str, Tensor]:
    real = np.arange(max(map(len, rows))) < np.array([*map(len, rows)])[:, None]
    ids = np.full(real.shape, padding)
    ids[real] = np.concatenate(rows)
    return {"input_ids": torch.from_numpy(ids).to(device), "attention_mask": torch.from_numpy(real).long().to(device)}
