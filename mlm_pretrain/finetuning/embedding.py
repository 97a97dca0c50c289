"""Train only those rows of the word embeddings that the training file uses.

The others have no gradient and no decay, so the result is the same. In a small model they are most of the weights,
and updating them would take most of a step.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class _UsedRows(nn.Module):
    def __init__(self, whole: nn.Embedding, ids: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(whole.weight.detach()[ids])
        self._row_of = ids.new_zeros(whole.num_embeddings).index_put_((ids,), torch.arange(len(ids)).to(ids))
        self._padding = ids.tolist().index(whole.padding_idx) if whole.padding_idx in ids.tolist() else None

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(self._row_of[ids], self.weight, self._padding)


@contextmanager
def only_rows(network: Any, used: Collection[int]) -> Iterator[None]:
    whole = network.get_input_embeddings()
    if type(whole) is not nn.Embedding:  # It may do more than look rows up.
        yield
        return
    ids = torch.tensor(sorted(used), device=network.device)
    network.set_input_embeddings(part := _UsedRows(whole, ids))
    try:
        yield
    finally:
        whole.weight.detach()[ids] = part.weight.detach()
        network.set_input_embeddings(whole)
