"""Parquet and Arrow, and the folders that `datasets` saves."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from mlm_pretrain.formats.encodings import MARK_BAD
from mlm_pretrain.formats.fields import Row, matching
from mlm_pretrain.formats.problems import Report, Unreadable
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
    return name in _DESCRIPTIONS and bool(_DESCRIPTIONS[name].match(head.removeprefix(b"\xef\xbb\xbf").lstrip()))


def rows(contents: Unpacked, kind: str, only: str | None) -> Iterator[Row]:
    """If a column has the field `only`, the others are not read. Arrow is a stream, or has an index as Feather does."""
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        if kind == "parquet":
            # With a buffer, a column is read page by page. Without, a whole row group's worth is held at once.
            file = pyarrow.parquet.ParquetFile(contents.with_seeking("Parquet"), buffer_size=1 << 20, pre_buffer=False)
            schema = file.schema_arrow
            batches = file.iter_batches(batch_size=64, columns=_columns(schema, only), use_threads=False)
        elif contents.head.startswith(b"ARROW1"):
            file = pyarrow.ipc.open_file(contents.with_seeking("Arrow"))
            schema, batches = file.schema, map(file.get_batch, range(file.num_record_batches))
        elif contents.head.startswith(b"\xff" * 4):
            batches = pyarrow.ipc.open_stream(io.BufferedReader(contents, CHUNK))
            schema = batches.schema
        else:  # pyarrow would take the first bytes for a length, and ask for that much.
            raise pyarrow.ArrowInvalid("it does not begin as Arrow does")
        names, tags = _columns(schema, only), _names_of_tags(schema)
        scalars = itertools.chain.from_iterable(_scalars(batch.select(names)) for batch in batches)
        for number, cells in enumerate(scalars, 1):
            fields = dict(zip(names, map(_python, cells), strict=True))
            fields |= {name: [tags[name][tag] for tag in fields[name]] for name in tags if fields.get(name)}
            yield Row(number, fields, ends_line=False)
    except (pyarrow.ArrowException, OSError, UnicodeError, MemoryError) as error:
        cause = str(error).strip()
        raise Unreadable("damaged_file", f"cannot read it as {kind.title()} ({cause}). Copy it again.") from None


def _columns(schema: Any, only: str | None) -> list[str]:
    found = only and (matching(schema.names, only) or matching(schema.names, only.partition(".")[0]))
    return list(found or schema.names)


def _names_of_tags(schema: Any) -> dict[str, list[str]]:
    """`datasets` stores a sentence's tags as numbers, and their names in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    lists = {name: one.get("feature") for name, one in features.items() if isinstance(one, dict)}
    return {name: one["names"] for name, one in lists.items() if isinstance(one, dict) and "names" in one}


def _scalars(batch: Any) -> Iterable[tuple[Any, ...]]:
    batch.validate(full=True)  # pyarrow trusts a file's offsets, and a damaged one ends the process.
    return zip(*batch.columns, strict=True)


def _python(scalar: Any) -> Any:
    try:
        value = scalar.as_py()
    except UnicodeDecodeError as error:
        value = error.object
    return value.decode(errors=MARK_BAD) if isinstance(value, bytes) else value
