"""Records laid end to end, with every index that a forward pass needs worked out on the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mlm_pretrain.text.records import Ids, Record


class Layout(NamedTuple):
    """How the rows of a packed tensor divide among sequences, and where they stand in a padded one."""

    lengths: list[int]  # rows per record
    bounds: Tensor  # [records + 1], int32: where each record starts, and the end
    grid: Tensor  # [records, longest]: the row at each padded place; padding repeats row 0
    real: Tensor  # [records, longest]: False at padding
    places: Tensor  # [rows]: each row's place in the flattened grid

    @classmethod
    def of(cls, lengths: list[int]) -> Self:
        bounds = np.cumsum([0, *lengths])
        columns = np.arange(max(lengths))
        real = columns < np.array(lengths)[:, None]
        grid = (bounds[:-1, None] + columns) * real
        return cls(lengths, *map(torch.from_numpy, (bounds.astype(np.int32), grid, real, np.flatnonzero(real))))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Layout":
        return Layout(self.lengths, *map(change, self[1:]))

    def pad(self, rows: Tensor) -> Tensor:
        """[rows, ...] to [records, longest, ...]. What stands at padding is arbitrary."""
        if min(self.lengths) < max(self.lengths):
            rows = rows.index_select(0, self.grid.flatten())
        return rows.unflatten(0, self.grid.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows.index_select(0, self.places) if min(self.lengths) < max(self.lengths) else rows


class Batch(NamedTuple):
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    labelled: Tensor  # [labels]: the tokens that have a label
    labels: Tensor  # [labels]
    token_layout: Layout
    label_layout: Layout

    @classmethod
    def of(cls, records: Sequence[Record], positions_of: Callable[[Ids], Ids]) -> Self:
        """Pack examples, each of whose sequences has at least one label."""
        sequences, places, tokens = [], [], 0
        for record in records:
            sequences += [record.ids] if record.splits is None else np.split(record.ids, record.splits)
            places.append(record.labelled + tokens)
            tokens += len(record.ids)
        labelled, lengths = np.concatenate(places), [len(ids) for ids in sequences]
        labels = np.concatenate([record.labels for record in records])[labelled]
        positions = np.concatenate([positions_of(ids) for ids in sequences])
        label_counts = np.diff(labelled.searchsorted(np.cumsum([0, *lengths]))).tolist()
        tensors = map(torch.from_numpy, (np.concatenate(sequences), positions, labelled, labels))
        return cls._make((*tensors, Layout.of(lengths), Layout.of(label_counts)))

    def at_every_token(self) -> "Batch":
        """For `Forward.encode`, whose last layer otherwise skips the tokens that have no label."""
        every = torch.arange(len(self.ids), device=self.ids.device)
        return self._replace(labelled=every, labels=self.ids, label_layout=self.token_layout)

    def at_labels(self, padded: Tensor) -> Tensor:
        """[records, longest, ...] to [labels, ...]."""
        return padded.flatten(0, 1).index_select(0, self.token_layout.places[self.labelled])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        ids, positions, labelled, labels = map(change, self[:4])
        return Batch(ids, positions, labelled, labels, self.token_layout.map(change), self.label_layout.map(change))

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))
