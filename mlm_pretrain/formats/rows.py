"""The one reader: any file, or member of an archive, as rows. `documents` and `loading` are its two users."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from mlm_pretrain.config.produce import Document, Format
from mlm_pretrain.formats import (
    columnar,
    conll,
    detection,
    encodings,
    json_rows,
    mail,
    markup,
    pages,
    pairs,
    plain,
    spreadsheets,
    subtitles,
    tables,
    tagged,
)
from mlm_pretrain.formats.columns import USUAL_NAMES
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.lines import Lines, Place
from mlm_pretrain.formats.problems import Report
from mlm_pretrain.formats.streams import Unpacked
from mlm_pretrain.formats.tables import Cells

TABLES = ("csv", "tsv", "excel", "parquet", "arrow")  # All their rows have the same fields.
WITHOUT_LINES = ("excel", "parquet", "arrow")


@dataclass(frozen=True)
class Reading:
    """What the user has said of some files."""

    format: Format | None = None
    document: Document | None = None  # Each file shows whether it has paragraphs or lines.
    text_field: str = "text"
    encoding: str | None = None
    pair_fields: str | None = None  # their names, or `pairs.AUTO`

    @property
    def stored(self) -> list[str | None]:
        """A producer's name is made of this, so it must not change for settings that a release had."""
        named = [self.pair_fields] if self.pair_fields not in (None, pairs.AUTO) else []
        return [self.format, self.document, self.text_field, self.encoding, *named]

    def by_paragraphs_if_open(self) -> "Reading":
        return replace(self, document=self.document or "paragraph")


@dataclass
class File:
    contents: Unpacked
    name: str
    reading: Reading
    report: Report
    finished: Callable[[], bool] = lambda: True  # whether its writer is done
    start: Place = Place()
    # The names that a header may have, if every field is wanted. Else a format that can skip the others does.
    others: tuple[str, ...] | None = None

    def stated_format(self) -> Format | None:
        """What its first bytes, the user or its name say."""
        head, named = self.contents.head, self.reading.format or detection.by_name(self.name)
        detection.refuse_pointer(head)
        if spreadsheets.is_spreadsheet(head, self.name):
            return "excel"
        return detection.by_bytes(head) or named or ("mail" if mail.is_mail(head, self.name) else None)

    def apparent_format(self) -> Format | None:
        """What its text looks like, if not like plain text."""
        head, field = self.lines.head, self.reading.text_field
        detection.refuse_what_needs_converting(head)
        return detection.by_start(self.name, head, field) or detection.by_lines(self.name, head)

    def detect_encoding(self, sample: bytes, named: str | None) -> str | None:
        return mail.AS_BYTES if self.stated_format() == "mail" else encodings.detect(sample, named)

    @functools.cached_property
    def lines(self) -> Lines:
        return Lines(self.contents, self.start, self.reading.encoding, self.detect_encoding, self.finished)

    def parts(self, kind: Format, unit: Document = "paragraph") -> Iterator[Iterator[Row]]:
        """The rows of each sheet, or of the whole of any other file. `unit` is what a row is in plain text."""
        if kind == "excel":
            outer = f"{self.report.member} > " if self.report.member else ""
            for name, sheet in spreadsheets.sheets(self.contents):
                self.report.enter(outer + name)
                yield self._of_sheet(itertools.starmap(Cells, enumerate(sheet, 1)))
        elif kind in WITHOUT_LINES:
            needs_all = self.others is not None or self.reading.pair_fields
            yield columnar.rows(self.contents, kind, None if needs_all else self.reading.text_field)
        else:
            yield self._of_lines(kind, unit)
            if self.lines.damage:
                raise self.lines.damage

    def pages(self) -> Iterator[Row]:
        return pages.rows(self.lines, self.report)

    @property
    def _fields(self) -> tuple[str, ...]:
        of_pairs = pairs.NAMES if (given := self.reading.pair_fields) == pairs.AUTO else pairs.split(given or "")
        return (self.reading.text_field, *of_pairs, *(USUAL_NAMES if self.others is None else self.others))

    def _of_lines(self, kind: Format, unit: Document) -> Iterator[Row]:
        lines, report = self.lines, self.report
        if kind == self.reading.format and kind in ("html", "xml"):
            detection.refuse_what_needs_converting(lines.head)
        match kind:
            case "text":
                return (Row(lines.number, None, text) for text in plain.documents(lines, unit, report))
            case "json" | "jsonl":
                return json_rows.rows(lines, self._fields, kind == "jsonl", report)
            case "csv" | "tsv" if lines.head.startswith("__label__"):
                return tagged.rows(lines, report)
            case "csv" | "tsv" if not detection.is_conll(lines.head):
                layout = tables.find_layout(lines.head, self._fields)
                return tables.rows(tables.Delimited(lines, layout, report), layout, report)
            case "html":
                return self.pages()
            case "xml":
                return markup.rows(lines, report)
            case "mail":
                return mail.rows(lines, self.reading.encoding, report)
            case "subtitles":
                return subtitles.rows(lines, report)
            case "tagged":
                return tagged.rows(lines, report)
        words, split = conll.find_layout(lines.head, self.reading.text_field)
        table = (Cells(lines.number, split(line), True) for line in plain.without_bad_bytes(lines, report))
        return conll.sentences(table, words, lambda: not lines.damage and lines.finished(), report)

    def _of_sheet(self, table: Iterator[Cells]) -> Iterator[Row]:
        sample = list(itertools.islice(table, tables.SAMPLE))
        table = itertools.chain(sample, table)
        if (words := conll.layout_of(sample, self.reading.text_field)).is_tagged:
            return conll.sentences(table, words, lambda: True, self.report)
        return tables.rows(table, tables.layout_of(sample, self._fields), self.report)
