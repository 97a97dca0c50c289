"""A journal as columns, a piece at a time, so that a long one takes seconds to read and little memory."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from mlm_pretrain.common import UserError
from mlm_pretrain.run.journal import Line, decode

_PIECE_BYTES = 4 << 20

Column = NDArray[Any]


def pieces(journal: Path, schema: pa.Schema) -> Iterator[pa.Table]:
    """From the oldest lines to the newest. A key that a line lacks is null, and a torn line is passed over."""
    with suppress(FileNotFoundError), journal.open("rb") as file:
        while text := file.read(_PIECE_BYTES) + file.readline():
            try:
                yield _parse(text, schema)
            except pa.ArrowInvalid:
                try:
                    yield as_table(decode(text.split(b"\n")), schema)
                except pa.ArrowInvalid as error:
                    raise UserError(f"{journal} is damaged ({error}). Restore it, or remove that line.") from None


def as_table(lines: Iterable[Line], schema: pa.Schema) -> pa.Table:
    """Arrow refuses the lone surrogates of a file name that is not UTF-8, so they become question marks."""
    text = "\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    return _parse(text.encode(errors="replace"), schema) if text else schema.empty_table()


def _parse(text: bytes, schema: pa.Schema) -> pa.Table:
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    return pyarrow.json.read_json(pa.BufferReader(text), parse_options=options).combine_chunks()


def counts(table: pa.Table, key: str) -> Column:
    """Null becomes 0."""
    return np.nan_to_num(numbers(table, key))


def numbers(table: pa.Table, key: str) -> Column:
    """Null becomes NaN."""
    return np.asarray(table[key])


class Extremes:
    """Rows with a `loss`. Once there are more than `most`, only the highest and the lowest of each group are kept."""

    def __init__(self, schema: pa.Schema, most: int, group_by: Callable[[pa.Table], Sequence[Column]]) -> None:
        self.table, self.is_thinned = schema.empty_table(), False
        self._most, self._group_by = most, group_by

    def add(self, rows: pa.Table) -> None:
        self.table = pa.concat_tables([self.table, rows])
        self.is_thinned |= len(self.table) > self._most
        if self.is_thinned:
            loss = numbers(self.table, "loss")
            keys = np.array([*self._group_by(self.table), np.isnan(loss)])
            order = np.lexsort([loss, *keys])
            changes = np.diff(keys[:, order]).any(axis=0)
            self.table = self.table.take(np.sort(order[np.r_[True, changes] | np.r_[changes, True]]))
