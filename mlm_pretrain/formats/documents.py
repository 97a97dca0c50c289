"""Read any file as sections of documents, each with the cursor that resumes after it."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlm_pretrain.config.produce import Document, Format
from mlm_pretrain.formats import advice, archives, columnar, conll, detection, json_rows, markup, pages, plain, tables
from mlm_pretrain.formats.by_line import has_a_document_a_line
from mlm_pretrain.formats.lines import Lines, Place
from mlm_pretrain.formats.problems import Reject, Report, Rewritten, contained
from mlm_pretrain.formats.sections import Section, sections
from mlm_pretrain.formats.streams import Stream, Unpacked

# A document's sections, and a function that gives the place after it once it is read, if one can be returned to.
_Documents = Iterator[tuple[Iterable[Section], Callable[[], Place] | None]]


@dataclass(frozen=True)
class Reading:
    """How a source's files are read."""

    format: Format | None = None
    document: Document | None = None  # Each file shows whether it has paragraphs or lines.
    text_field: str = "text"
    encoding: str | None = None

    def by_paragraphs_if_open(self) -> "Reading":
        return replace(self, document=self.document or "paragraph")


class Cursor(NamedTuple):
    """How far a file is read: to a place between documents, and then so many sections further.

    Formats that have no such places (archives, HTML, JSON arrays, Parquet) count their sections from the file's start.
    """

    place: Place = Place()
    sections: int = 0
    check: int = 0  # of those sections
    markup: Format | None = None  # What the file is read as, where an earlier release would have read plain text.
    by_line: bool = False  # The file was found to have a document on each line, or is an archive whose members may.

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
    report = reject if isinstance(reject, Report) else Report(reject)
    report.is_muted = bool(behind)
    with contained():
        file = _File(Unpacked(stream), name, reading, start, report, finished)
        for document, place_after in file.documents():
            for section in document:
                if place_after and not behind and section.is_last:
                    place, count, check = place_after(), 0, 0
                else:
                    count, check = count + 1, zlib.crc32(section.body.encode(), check)
                if not behind:
                    yield section, Cursor(place, count, check, file.markup, file.by_line)
                elif not (behind := behind - 1):
                    if check != start.check:
                        raise Rewritten
                    report.is_muted = False
    if behind:
        raise Rewritten


@dataclass
class _File:
    """A file, or an archive's member."""

    contents: Unpacked
    name: str
    reading: Reading
    start: Cursor
    report: Report
    finished: Callable[[], bool]
    markup: Format | None = None
    by_line: bool = False

    def documents(self) -> _Documents:
        contents, reading, suffix = self.contents, self.reading, detection.suffix_of(self.name)
        detection.refuse_pointer(contents.head)
        kind = detection.by_bytes(contents.head) or reading.format or detection.by_name(suffix)
        if archives.is_archive(contents.head):
            self._count_from_start()
            self.by_line = self.start.by_line if self.start.sections else not reading.document
            return (([section], None) for section in archives.Archive(contents, self._of_member, self.report))
        if not reading.format and columnar.is_beside_a_dataset(self.name, contents.head, self.report):
            return iter(())
        if kind in ("parquet", "arrow"):
            self._count_from_start()
            read_table = columnar.parquet if kind == "parquet" else columnar.arrow
            return ((sections(text), None) for text in read_table(contents, reading.text_field, self.report))
        return self._of_lines(kind, suffix)

    def _count_from_start(self) -> None:
        if self.start.place.offset:
            raise Rewritten

    def _of_member(self, contents: Unpacked, name: str) -> Iterator[Section]:
        reading = replace(self.reading, document=None) if self.by_line else self.reading.by_paragraphs_if_open()
        member = _File(contents, name, reading, Cursor(), self.report, finished=lambda: True)
        return (section for document, _ in member.documents() for section in document)

    def _of_lines(self, named: Format | None, suffix: str) -> _Documents:
        field, report = self.reading.text_field, self.report
        lines = Lines(self.contents, self.reading.encoding, self.finished)
        lines.seek(self.start.place)
        kind = self.start.markup or named or detection.by_fields(lines.head, field)
        self.markup = self.start.markup if kind else self._markup(suffix, lines.head)
        kind = kind or self.markup or "text"
        if kind == "text":
            if not named:
                advice.on_format(lines.head, suffix, field, report)
            self.by_line = self._goes_by_line(lines.head, suffix)
            unit = "line" if self.by_line else self.reading.document or "paragraph"
            yield from ((sections(text), lines.place) for text in plain.documents(lines, unit, report))
        else:
            texts = self._texts(kind, lines)
            yield from ((sections(text), lines.place if is_level else None) for text, is_level in texts)
        if lines.damage:
            raise lines.damage

    def _goes_by_line(self, head: str, suffix: str) -> bool:
        if self.start.sections:  # A document that is begun must be cut as it was.
            return self.start.by_line
        is_markdown = detection.by_name(suffix) == "text"
        return not self.reading.document and not is_markdown and has_a_document_a_line(head)

    def _markup(self, suffix: str, head: str) -> Format | None:
        """A file that was begun as plain text must go on so, since the cursor counts that text."""
        kind = detection.by_markup(suffix, head, self.reading.text_field)
        if not kind or self.start == Cursor() or (kind == "xml" and not self.start.sections):  # XML can start anywhere.
            return kind
        self.report.advise(
            "begun", f"it was begun as plain text, and goes on so. --again starts over, and reads it as {kind.upper()}."
        )
        return None

    def _texts(self, kind: Format, lines: Lines) -> Iterator[tuple[str, bool]]:
        """Each document, and whether `lines` stands right after it."""
        field, report = self.reading.text_field, self.report
        if kind in ("csv", "tsv"):
            advice.on_table(lines.head, report)
            return tables.delimited(lines, field, report)
        if kind == "xml":
            return markup.documents(lines, report)
        if kind == "html":
            return ((text, False) for text in pages.documents(lines, report))
        if kind == "conll":
            return ((text, True) for text in conll.sentences(lines, report))
        if self.start.place.offset or json_rows.is_line_by_line(lines.head, field, kind == "jsonl"):
            return json_rows.jsonl(lines, field, report)
        return ((text, False) for text in json_rows.values(lines, field, report))
