"""Records on their way to another process. Pickling each of their arrays would take several times as long."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

Row = TypeVar("Row", bound=tuple[Any, ...])


class PackedRows(list[Row]):
    """Named tuples of one length, each field an int64 array or None. It is pickled as one array for each field."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rows, (list(map(type, self)), list(map(_join, zip(*self, strict=True))))


def _join(arrays: Sequence[np.ndarray | None]) -> tuple[np.ndarray, list[int | None]]:
    values = np.concatenate([np.empty(0, np.int64), *(array for array in arrays if array is not None)])
    if values.min(initial=0) == 0:
        values = values.astype(np.min_scalar_type(values.max(initial=0)))
    return values, [None if array is None else len(array) for array in arrays]


def _split(values: np.ndarray, lengths: list[int | None]) -> list[np.ndarray | None]:
    values, ends = values.astype(np.int64), accumulate(length or 0 for length in lengths)
    return [None if length is None else values[end - length : end] for length, end in zip(lengths, ends, strict=True)]


def _rows(kinds: list[Any], columns: list[tuple[np.ndarray, list[int | None]]]) -> PackedRows[Any]:
    return PackedRows(
        kind(*fields) for kind, *fields in zip(kinds, *(_split(*column) for column in columns), strict=True)
    )
