"""Records laid end to end, with every index that a forward pass needs worked out on the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mlm_pretrain.text.records import Ids, Record

_NONE = np.zeros(0, np.int64)
_MOST_PADDING = 4  # padded places for each token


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

    def by_length(self) -> list[list[int]]:
        """The records, in groups to pad together. One long document must not make hundreds of short texts as long."""
        if len(self.lengths) * max(self.lengths) <= _MOST_PADDING * sum(self.lengths):
            return [[*range(len(self.lengths))]]
        sizes = np.log2(self.lengths).astype(int)
        return [np.flatnonzero(sizes == size).tolist() for size in np.unique(sizes)]

    def part(self, records: list[int]) -> tuple["Layout", Tensor]:
        """The layout of some of the records, and their rows."""
        starts, device = np.cumsum([0, *self.lengths]), self.bounds.device
        rows = np.concatenate([np.arange(starts[record], starts[record + 1]) for record in records])
        layout = Layout.of([self.lengths[record] for record in records])
        return layout.map(lambda tensor: tensor.to(device)), torch.from_numpy(rows).to(device)

    def pad(self, rows: Tensor) -> Tensor:
        """[rows, ...] to [records, longest, ...]. What stands at padding is arbitrary."""
        if min(self.lengths) < max(self.lengths):
            rows = rows.index_select(0, self.grid.flatten())
        return rows.unflatten(0, self.grid.shape)

    def mean(self, rows: Tensor) -> Tensor:
        """[rows, width] to [records, width]."""
        sums = rows.new_zeros(len(self.lengths), rows.shape[1]).index_add(0, self.owners, rows)
        return sums / self.bounds.diff()[:, None]

    @property
    def owners(self) -> Tensor:
        """[rows]: the record of each."""
        return self.places // self.grid.shape[1]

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
    targets: Tensor  # [sequences, as many as each has]

    @classmethod
    def of(cls, records: Sequence[Record], positions_of: Callable[[Ids], Ids]) -> Self:
        """Pack the sequences of examples. One without a label adds nothing to the loss, and is left out."""
        edges, places, tokens = [np.zeros(1, np.int64)], [], 0
        for record in records:
            places.append(record.labelled + tokens)
            edges.append(np.append(_NONE if record.splits is None else record.splits, len(record.ids)) + tokens)
            tokens += len(record.ids)
        bounds, labelled = np.concatenate(edges), np.concatenate(places)
        lengths, label_counts = np.diff(bounds), np.diff(labelled.searchsorted(bounds))
        is_kept = np.repeat(kept := label_counts > 0, lengths)
        ids = np.concatenate([record.ids for record in records])[is_kept]
        labels = np.concatenate([record.labels for record in records])[labelled]
        targets = np.concatenate([_NONE if one.targets is None else one.targets for one in records])
        layouts = Layout.of(lengths[kept].tolist()), Layout.of(label_counts[kept].tolist())
        positions = np.concatenate([*map(positions_of, np.split(ids, lengths[kept].cumsum()[:-1]))])
        tensors = map(torch.from_numpy, (ids, positions, is_kept.cumsum()[labelled] - 1, labels))
        return cls._make((*tensors, *layouts, torch.from_numpy(targets.reshape(len(kept), -1)[kept])))

    def at_every_token(self) -> "Batch":
        """For `Forward.encode`, whose last layer otherwise skips the tokens that have no label."""
        every = torch.arange(len(self.ids), device=self.ids.device)
        return self._replace(labelled=every, labels=self.ids, label_layout=self.token_layout)

    def unmasked(self) -> "Batch":
        return self._replace(ids=self.ids.index_put((self.labelled,), self.labels))

    def padded_by_length(self, compute: Callable[["Batch"], Tensor]) -> Tensor:
        """For a `compute` that pads a batch, and gives a row for each label."""
        if len(groups := self.token_layout.by_length()) == 1:
            return compute(self)
        results, places = [], []
        for group in groups:
            (tokens, rows), (labels, own) = self.token_layout.part(group), self.label_layout.part(group)
            labelled = torch.searchsorted(rows, self.labelled[own])
            part = Batch(self.ids[rows], self.positions[rows], labelled, self.labels[own], tokens, labels, self.targets)
            results.append(compute(part))
            places.append(own)
        return torch.cat(results)[torch.cat(places).argsort()]

    def at_labels(self, padded: Tensor) -> Tensor:
        """[records, longest, ...] to [labels, ...]."""
        return padded.flatten(0, 1).index_select(0, self.token_layout.places[self.labelled])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        ids, positions, labelled, labels = map(change, self[:4])
        layouts = self.token_layout.map(change), self.label_layout.map(change)
        return Batch(ids, positions, labelled, labels, *layouts, change(self.targets))

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))
