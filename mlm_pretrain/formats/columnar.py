"""Parquet and Arrow, and the folders that `datasets` saves."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from mlm_pretrain.formats.encodings import MARK_BAD
from mlm_pretrain.formats.fields import column_number, matching, no_such_field, texts_of
from mlm_pretrain.formats.problems import MAX_RECORD, TOO_LARGE, Reject, Report, Unreadable
from mlm_pretrain.formats.streams import CHUNK, Unpacked

# What `datasets` writes beside its Arrow files, by name and by how it begins.
_DESCRIPTIONS = {
    "state.json": re.compile(rb'\{\s*"_data_files"\s*:'),
    "dataset_info.json": re.compile(rb'\{\s*"(builder_name|citation|description)"\s*:'),
    "dataset_infos.json": re.compile(rb'\{\s*"[^"]*"\s*:\s*\{\s*"(description|features)"\s*:'),
    "dataset_dict.json": re.compile(rb'\{\s*"splits"\s*:'),
}
_CACHE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


def is_beside_a_dataset(name: str, head: bytes, report: Report) -> bool:
    """Whether the file describes a saved dataset, or has its rows over again."""
    if _CACHE.fullmatch(name):
        report.advise("cache", "left out, as a cache of rows that `datasets` made. --format arrow reads it.")
        return True
    if name not in _DESCRIPTIONS or not _DESCRIPTIONS[name].match(head.removeprefix(b"\xef\xbb\xbf").lstrip()):
        return False
    if name == "dataset_dict.json" and re.search(rb'"(test|val|dev)', head):
        report.advise("splits", "every split is trained, also those for testing. To take one, name its folder.")
    return True


def parquet(contents: Unpacked, field: str, reject: Reject) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer, a column is read page by page. Without, a whole row group's worth is held at once.
        table = pyarrow.parquet.ParquetFile(contents.with_seeking("Parquet"), buffer_size=1 << 20, pre_buffer=False)
        column, field = _column(table.schema_arrow.names, field)
        batches = table.iter_batches(batch_size=64, columns=[column], use_threads=False)
        yield from _texts((batch.column(0) for batch in batches), column, field, reject)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise _damaged("Parquet", error) from None


def arrow(contents: Unpacked, field: str, reject: Reject) -> Iterator[str]:
    """A stream, as `datasets` writes, or a file with an index, such as Feather."""
    import pyarrow
    import pyarrow.ipc

    try:
        if contents.head.startswith(b"ARROW1"):
            table = pyarrow.ipc.open_file(contents.with_seeking("Arrow"))
            batches = map(table.get_batch, range(table.num_record_batches))
        elif contents.head.startswith(b"\xff" * 4):
            table = batches = pyarrow.ipc.open_stream(io.BufferedReader(contents, CHUNK))
        else:  # pyarrow would take the first bytes for a length, and ask for that much.
            raise pyarrow.ArrowInvalid("it does not begin as Arrow does")
        column, field = _column(table.schema.names, field)
        yield from _texts((_checked(batch, column) for batch in batches), column, field, reject)
    except (pyarrow.ArrowException, OSError, UnicodeError, MemoryError) as error:
        raise _damaged("Arrow", error) from None


def _checked(batch: Any, column: str) -> Any:
    """pyarrow trusts a file's offsets, and a damaged one ends the process."""
    batch.select([column]).validate(full=True)
    return batch.column(column)


def _column(names: list[str], field: str) -> tuple[str, str]:
    """The column that has the field, and the field's name in a row."""
    columns = matching(names, field) or matching(names, field.partition(".")[0])
    if not columns and 0 < (number := column_number(field)) <= len(names):
        return _column(names, names[number - 1])
    if len(columns) != 1:
        raise Unreadable("no_text_field", no_such_field(names, field))
    return columns[0], field


def _texts(arrays: Iterable[Any], column: str, field: str, reject: Reject) -> Iterator[str]:
    for number, value in enumerate(itertools.chain.from_iterable(arrays), start=1):
        for text in texts_of({column: _python(value)}, field, number, reject):
            if len(text) > MAX_RECORD:
                reject("too_large", number, TOO_LARGE)
            else:
                yield text


def _python(scalar: Any) -> Any:
    try:
        value = scalar.as_py()
    except UnicodeDecodeError as error:
        value = error.object
    return value.decode(errors=MARK_BAD) if isinstance(value, bytes) else value


def _damaged(kind: str, error: Exception) -> Unreadable:
    return Unreadable("damaged_file", f"cannot read it as {kind} ({str(error).strip()}). Copy it again.")
