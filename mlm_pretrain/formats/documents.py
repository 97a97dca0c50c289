"""A corpus's file as sections of documents, each with the cursor that resumes after it."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from mlm_pretrain.config.produce import Document, Format
from mlm_pretrain.formats import archives, columnar, detection, pairs
from mlm_pretrain.formats.by_line import has_a_document_a_line
from mlm_pretrain.formats.columns import columns_of, is_prose, is_text, text_columns
from mlm_pretrain.formats.earlier import EarlierFile
from mlm_pretrain.formats.examples import as_text, table_of
from mlm_pretrain.formats.fields import ABSENT, Row, column_number, look_up, no_such_field, texts_of
from mlm_pretrain.formats.lines import Place
from mlm_pretrain.formats.loading import some
from mlm_pretrain.formats.problems import Report, Rewritten, Unreadable, contained
from mlm_pretrain.formats.rows import TABLES, WITHOUT_LINES, File, Reading
from mlm_pretrain.formats.sections import Section, sections
from mlm_pretrain.formats.streams import Stream, Unpacked

_SAMPLE = 50  # rows that show which field has the text
_OF_WORDS = ("tokens", "words")  # fields whose list spells a sentence

# A document's sections, and a function that gives the place after it once it is read, if one can be returned to.
_Documents = Iterator[tuple[Iterable[Section], Callable[[], Place] | None]]
_TextsIn = Callable[[Row], list[str]]


class Cursor(NamedTuple):
    """How far a file is read: to a place between documents, and then so many sections further.

    Formats that have no such places (archives, HTML, JSON arrays, Parquet) count their sections from the file's start.
    """

    place: Place = Place()
    sections: int = 0
    check: int = 0  # of those sections
    apparent: Format | None = None  # What the file's text showed it to be. A file that grows keeps that.
    by_line: bool = False  # The file was found to have a document on each line, or is an archive whose members may.
    field: str | None = None  # that was found to have the text, or those of a pair
    earlier: int = 0  # How many of the sections a release counted that read some files differently.

    @property
    def reach(self) -> tuple[int, int]:
        """It grows as a file is read."""
        return self.place.offset, self.sections


def read(
    stream: Stream,
    name: str,
    reading: Reading,
    start: Cursor,
    report: Report,
    finished: Callable[[], bool] = lambda: True,
) -> Iterator[tuple[Section, Cursor]]:
    """Raises `Rewritten`, before it yields anything, if `start` does not fit the file."""
    place, count, check, earlier = start.place, 0, 0, start.earlier
    behind = start.sections
    report.is_muted = bool(behind)

    def open_file(contents: Unpacked, name: str, reading: Reading, finished: Callable[[], bool], place: Place) -> File:
        return (EarlierFile if count < earlier else File)(contents, name, reading, report, finished, place)

    def of_member(contents: Unpacked, name: str) -> Iterator[Section]:
        its = replace(reading, document=None) if corpus.by_line else reading.by_paragraphs_if_open()
        member = _Corpus(open_file(contents, name, its, lambda: True, Place()), Cursor())
        return (section for document, _ in member.documents() for section in document)

    with contained():
        corpus = _Corpus(open_file(Unpacked(stream), name, reading, finished, place), start)
        is_archive = archives.is_archive(corpus.file.contents.head, name)
        for document, place_after in corpus.members(of_member) if is_archive else corpus.documents():
            for section in document:
                if place_after and not behind and section.is_last:
                    place, count, check, earlier = place_after(), 0, 0, 0
                else:
                    count, check = count + 1, zlib.crc32(section.body.encode(), check)
                if not behind:
                    yield section, Cursor(place, count, check, corpus.apparent, corpus.by_line, corpus.field, earlier)
                elif not (behind := behind - 1):
                    if check != start.check:
                        raise Rewritten
                    report.is_muted = False
    if behind:
        raise Rewritten


@dataclass
class _Corpus:
    """Decides how a file becomes documents. What it decides goes into the cursor, so that a resume does the same."""

    file: File
    start: Cursor

    def __post_init__(self) -> None:
        self.apparent, self.by_line, self.field = self.start.apparent, False, self.start.field

    def members(self, read_member: Callable[[Unpacked, str], Iterator[Section]]) -> _Documents:
        if self.start.place.offset:
            raise Rewritten
        self.by_line = self.start.by_line if self.start.sections else not self.file.reading.document
        return (([section], None) for section in archives.Archive(self.file.contents, read_member, self.file.report))

    def documents(self) -> _Documents:
        file, kind = self.file, self.file.stated_format()
        if not file.reading.format and columnar.is_beside_a_dataset(file.name, file.contents.head, file.report):
            return
        if kind not in WITHOUT_LINES:
            kind = self.apparent or kind or detection.by_fields(file.lines.head, file.reading.text_field)
        elif self.start.place.offset:
            raise Rewritten
        kind = kind or self._apparent_format() or "text"
        for rows in file.parts(kind, self._unit() if kind == "text" else "paragraph"):
            try:
                yield from self._of_rows(rows, kind)
            except Unreadable as error:
                if kind != "excel":
                    raise
                file.report(error.reason, 0, str(error))  # The other sheets may have text.

    def _apparent_format(self) -> Format | None:
        """A file that was begun as plain text goes on so, unless it can be read rightly from where it stands."""
        try:
            kind = self.file.apparent_format()
        except Unreadable:
            if self.start == Cursor():
                raise
            kind = "html"
        if kind and self.start != Cursor() and (self.start.sections or kind in ("html", "json")):
            self.file.report.advise("begun", "it was begun as plain text, and goes on so. --again starts over.")
        else:
            self.apparent = kind
        if self.apparent in ("tagged", "conll"):
            self.file.report.advise("labels", "its labels or tags are left out. --format text trains it as it is.")
        return self.apparent

    def _unit(self) -> Document:
        file = self.file
        if self.start.sections:  # A document that is begun must be cut as it was.
            self.by_line = self.start.by_line
        elif not file.reading.document and detection.by_name(file.name) != "text":
            self.by_line = has_a_document_a_line(file.lines.head)
        return "line" if self.by_line else file.reading.document or "paragraph"

    def _of_rows(self, rows: Iterator[Row], kind: Format) -> _Documents:
        if (first := next(rows, None)) is None:
            return
        sample = [first]

        def look_ahead() -> list[Row]:
            more = itertools.islice(rows, _SAMPLE + 1 - len(sample))
            sample[:] = [row._replace(ends_line=False) for row in (*sample, *more)]
            return sample

        texts_in = self._pairs(first, look_ahead, kind) or self._texts(first, look_ahead, kind)
        place = None if kind in WITHOUT_LINES else self.file.lines.place
        for row in itertools.chain(sample, rows):
            texts: list[Iterable[str]] = [*texts_in(row)] if row.text is None else [row.text]
            while texts:
                yield sections(texts.pop(0)), place if row.ends_line and not texts else None

    def _pairs(self, first: Row, look_ahead: Callable[[], list[Row]], kind: Format) -> _TextsIn | None:
        """A file that is begun goes on as it began. One without lines is read from its start, and is judged anew."""
        given, begun = self.file.reading.pair_fields, self.start.field or ""
        fields = pairs.texts_in(begun) if pairs.is_pair(begun) else []
        if given and first.text is None and (self.start == Cursor() or begun == pairs.MARK):
            if given != pairs.AUTO:
                fields = pairs.named_fields(given, look_ahead())
            elif fields := pairs.usual_fields(first, look_ahead):
                self.file.report.advise(
                    "pairs", f"it has pairs of {some(fields)}. --pair-fields names others, or none."
                )
            self.field = pairs.MARK if kind in WITHOUT_LINES else pairs.joined(fields) or None
        return partial(pairs.documents_of, fields, self.file.report) if fields else None

    def _texts(self, first: Row, look_ahead: Callable[[], list[Row]], kind: Format) -> _TextsIn:
        file, field = self.file, self.file.reading.text_field
        is_open = field == Reading().text_field
        field = (is_open and kind not in WITHOUT_LINES and self.field) or field
        if self._lacks(first, field) and (kind in TABLES or self.start == Cursor()):
            field = self._text_field(
                look_ahead(), field, kind, may_choose=is_open and not isinstance(file, EarlierFile)
            )

        def texts_in(row: Row) -> list[str]:
            if is_open and field in _OF_WORDS:
                row = row._replace(fields=as_text(*table_of([row]).get(field, [None])))
            return texts_of(row, field, file.report)

        return texts_in

    def _lacks(self, row: Row, field: str) -> bool:
        has_fields = row.text is None and isinstance(row.fields, dict)
        return has_fields and (look_up(row.fields, field) is ABSENT or bool(column_number(field)))

    def _text_field(self, sample: list[Row], field: str, kind: Format, *, may_choose: bool) -> str:
        """A number counts a table's columns. Where no field is named, the one column of text is taken."""
        columns = columns_of(row.fields for row in sample)
        nested = {f"{name}.{inner}": its for name in columns for inner, its in columns_of(columns[name]).items()}
        if kind in TABLES and field not in columns and 0 < column_number(field) <= len(columns):
            field = list(columns)[column_number(field) - 1]
        if any(look_up(row.fields, field) is not ABSENT for row in sample):
            has_no_text = kind in TABLES and field in columns and not is_text(columns[field])
            if has_no_text and any(map(is_prose, columns.values())):
                raise Unreadable("not_text", f"its column {field!r} has no text. Give --text-field another.")
            return field
        found = text_columns(columns) or text_columns(nested) or [name for name in _OF_WORDS if name in columns]
        if may_choose and len(found) == 1 and (kind in TABLES or len(sample) > 1):
            self.file.report.advise("field", f"its text is taken from {found[0]!r}. --text-field names another field.")
            self.field = self.field if kind in WITHOUT_LINES else found[0]
            return found[0]
        if kind in TABLES:
            raise Unreadable("no_text_field", no_such_field(columns | nested, field))
        return field
