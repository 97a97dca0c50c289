"""Read any file as sections of documents, each with the cursor that resumes after it."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from mlm_pretrain.config.produce import Document, Format
from producer.reading import json_rows, plain, tables
from producer.reading.fields import matching
from producer.reading.lines import Lines, Place
from producer.reading.problems import Reject, Rewritten
from producer.reading.sections import Section, sections
from producer.reading.streams import COMPRESSED_SUFFIXES, Stream

_SUFFIXES: dict[str, Format] = {
    ".md": "text",
    ".markdown": "text",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}

# A document, and a function that gives the place after it once it is read, if one can be returned to.
_Documents = Iterator[tuple[str | Iterable[str], Callable[[], Place] | None]]


@dataclass(frozen=True)
class Reading:
    """How a source's files are read."""

    format: Format | None = None
    document: Document = "paragraph"
    text_field: str = "text"
    encoding: str | None = None


class Cursor(NamedTuple):
    """How far a file is read: to a place between documents, and then so many sections further.

    Formats that have no such places (JSON arrays, Parquet) count their sections from the file's start.
    """

    place: Place = Place()
    sections: int = 0
    check: int = 0  # of those sections

    @property
    def reach(self) -> tuple[int, int]:
        """It grows as a file is read."""
        return self.place.offset, self.sections


def read(
    stream: Stream,
    name: str,
    reading: Reading,
    start: Cursor,
    reject: Reject,
    finished: Callable[[], bool] = lambda: True,
) -> Iterator[tuple[Section, Cursor]]:
    """Raises `Rewritten`, before it yields anything, if `start` does not fit the file."""
    place, count, check = start.place, 0, 0
    behind = start.sections

    def reject_new(reason: str, line: int, message: str) -> None:
        if not behind:
            reject(reason, line, message)

    for document, place_after in _documents(stream, name, reading, place, reject_new, finished):
        for section in sections(document):
            if place_after and not behind and section.is_last:
                place, count, check = place_after(), 0, 0
            else:
                count, check = count + 1, zlib.crc32(section.body.encode(), check)
            if not behind:
                yield section, Cursor(place, count, check)
            elif not (behind := behind - 1) and check != start.check:
                raise Rewritten
    if behind:
        raise Rewritten


def _documents(
    stream: Stream, name: str, reading: Reading, place: Place, reject: Reject, finished: Callable[[], bool]
) -> _Documents:
    field, kind = reading.text_field, reading.format or _format_by_name(name)
    if kind == "parquet" or stream.packing == "parquet":
        if place.offset:
            raise Rewritten
        yield from ((text, None) for text in tables.parquet(stream.file, field, reject))
        return
    lines = Lines(stream, reading.encoding, finished)
    lines.seek(place)
    kind = kind or _format_by_contents(lines.head, field)
    if kind == "text":
        yield from ((document, lines.place) for document in plain.documents(lines, reading.document, reject))
    elif kind in ("csv", "tsv"):
        yield from ((text, lines.place if level else None) for text, level in tables.delimited(lines, field, reject))
    elif place.offset or json_rows.is_line_by_line(lines.head, field, kind == "jsonl"):
        yield from ((text, lines.place) for text in json_rows.jsonl(lines, field, reject))
    else:
        yield from ((text, None) for text in json_rows.values(lines, field, reject))
    if lines.damage:
        raise lines.damage


def _format_by_name(name: str) -> Format | None:
    path = PurePath(name.lower())
    return _SUFFIXES.get(PurePath(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix)


def _format_by_contents(head: str, field: str) -> Format:
    """For pipes, and for names that say little: a `.txt` may hold JSONL, or a table that a spreadsheet saved."""
    if re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
        return "jsonl"
    if re.search(rf'(?im)(^|[,;\t"]){re.escape(field)}($|[,;\t"])', head[:1000]):
        header = tables.find_header(head, field)
        labels = all(re.fullmatch(r"[\w.#-]{0,30}( \w+)?", name) for name in header.names)
        shaped = labels and len(header.names) > 1 and header.agreement >= 0.8
        # What is above a header is left out as its title, so it must not be most of the file.
        filled = [bool(line.strip()) for line in head.split("\n")]
        has_rows = sum(filled[header.line :]) >= max(1, sum(filled[: header.line - 1]))
        if matching(header.names, field) and shaped and has_rows:
            return "csv"
    return "text"
