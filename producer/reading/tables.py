"""CSV, TSV and Parquet."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from producer.reading.encodings import MARK_BAD
from producer.reading.fields import matching, no_such_field, text_of
from producer.reading.lines import Lines
from producer.reading.problems import MAX_RECORD, TOO_LARGE, Reject, Unreadable

csv.field_size_limit(MAX_RECORD)

_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # With nothing to separate, a comma belongs to the text whether it is quoted or not.
_TITLE_LINES = 50
_VALUE = re.compile(r"^[-+]?[\d.,:/-]+$|[.!?。！？，]$|(?:\S+\s+){4}|.{40}")  # a number, a date or a sentence


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    agreement: float  # The share of the next rows that are as wide.


def find_header(head: str, field: str) -> Header:
    """The line that names the columns, below any title: it names `field`, and the rows below it are as wide."""
    # Not csv.Sniffer: it finds no separator below a title, in a single column, or where one row is short.
    lines = re.findall(r".*\n|.+", head)
    headers = []
    for number, delimiter in itertools.product(range(min(len(lines), _TITLE_LINES)), _DELIMITERS + _ONE_COLUMN):
        rows = (row for row in csv.reader(lines[number:], delimiter=delimiter, skipinitialspace=True) if any(row))
        names = _trimmed(next(rows, []) if lines[number].strip(_DELIMITERS + "\n ") else [])
        if names and (len(names) > 1 or delimiter == _ONE_COLUMN or lines[number].rstrip(" \n").endswith(delimiter)):
            fits = [_is_as_wide(row, names) for row in itertools.islice(rows, 10)]
            headers.append(Header(number + 1, delimiter, names, sum(fits) / len(fits) if fits else 1.0))
    named = [header for header in headers if len(matching(header.names, field)) == 1 and not _is_data(header, headers)]
    if named and named[0].delimiter == _ONE_COLUMN:  # It yields only to a header below that every row agrees with.
        named = [header for header in named if header is named[0] or header.agreement == 1]
    return max(named or headers, key=_plausibility, default=Header(0, _ONE_COLUMN, [], 0.0))


def _is_data(row: Header, others: list[Header]) -> bool:
    """A cell may happen to say `text`, as in a column of types. Its row has values, and a row as wide above it."""
    shape = row.delimiter, len(row.names)
    is_below = any(other.line < row.line and (other.delimiter, len(other.names)) == shape for other in others)
    return is_below and any(_VALUE.search(cell.strip()) for cell in row.names)


def _plausibility(header: Header) -> tuple[bool, bool, int]:
    return len(header.names) > 1 and header.agreement >= 0.5, header.agreement >= 0.5, -header.line


def _is_as_wide(row: list[str], names: list[str]) -> bool:
    return len(_trimmed(row)) <= len(names) <= len(row)


def _trimmed(row: list[str]) -> list[str]:
    while row and not row[-1].strip():
        row = row[:-1]
    return row


def delimited(lines: Lines, field: str, reject: Reject) -> Iterator[tuple[str, bool]]:
    """Each row's text, and whether `lines` stands right after that row."""
    if not lines.head.strip():
        return
    header = find_header(lines.head, field)
    if len(names := matching(header.names, field)) != 1:
        raise Unreadable("no_text_field", no_such_field(header.names, field))
    column, rows = header.names.index(names[0]), _Rows(lines, header, reject)
    for number, row in rows:
        if _trimmed(row) not in ([], header.names) and (text := text_of(row[column], field, number, reject, lines)):
            yield text, not rows.again


class _Rows:
    """Rows with their line numbers. `csv` loses the lines that a stray quote swallows, so it is given them again."""

    def __init__(self, lines: Lines, header: Header, reject: Reject) -> None:
        self._lines, self._header, self._reject = lines, header, reject
        self._fresh = ((lines.number, line) for line in lines.whole() if lines.number > header.line)
        self.again: deque[tuple[int, str | None]] = deque()
        self._taken: list[tuple[int, str | None]] = []
        self._ran_out = False

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        while True:
            self._taken, self._ran_out = [], False
            reader = csv.reader(self._take(), delimiter=self._header.delimiter, skipinitialspace=True, strict=True)
            try:
                row = next(reader)
            except (StopIteration, csv.Error):
                row = None
            if not self._taken or (self._ran_out and not self._lines.finished()):
                return
            number, line = self._taken[0]
            if row is None or not self._fits(row) or self._swallowed_rows():
                self.again.extendleft(reversed(self._taken[1:]))
                row = self._rescue(number, line, row)
            if row:
                yield number, row

    def _take(self) -> Iterator[str]:
        size = 0
        while taken := (self.again.popleft() if self.again else next(self._fresh, None)):
            self._taken.append(taken)
            if taken[1] is None or (size := size + len(taken[1])) > MAX_RECORD:
                return
            yield taken[1].rstrip(" \n") + "\n" if taken[1].rstrip(" \n").endswith('"') else taken[1]
        self._ran_out = True

    def _fits(self, row: list[str]) -> bool:
        return _is_as_wide(row, self._header.names) or not _trimmed(row)

    def _swallowed_rows(self) -> bool:
        """In TSV with no quoting, speech may open in one row and close in a later one. Each line is then a full row."""
        if self._header.delimiter != "\t" or len(self._taken) == 1 or len(self._header.names) == 1:
            return False
        return all(self._fits((line or "").rstrip("\n").split("\t")) for _, line in self._taken)

    def _rescue(self, number: int, line: str | None, row: list[str] | None) -> list[str] | None:
        """Much TSV is written with no quoting at all, so a quote there may be part of the text."""
        if line is None:
            self._reject("too_large", number, TOO_LARGE)
            return None
        delimiter, width = self._header.delimiter, len(self._header.names)
        if delimiter in ("\t", _ONE_COLUMN) and self._fits(cells := line.rstrip("\n").split(delimiter)):
            return cells
        if row is not None and len(self._taken) == 1:
            self._reject(
                "bad_row", number, f"the header has {width} fields, and this row {len(row)}. Check its quotes."
            )
        elif sum(len(text or "") for _, text in self._taken) > MAX_RECORD:
            self._reject("too_large", number, f"a quote is not closed, or {TOO_LARGE}")
        else:
            self._reject("bad_row", number, "a quote is not closed, or is not doubled inside a quoted field.")
        return None


def parquet(file: BinaryIO, field: str, reject: Reject) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer, a column is read page by page. Without, a whole row group's worth is held at once.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        columns = matching(names, field) or matching(names, field.partition(".")[0])
        if len(columns) != 1:
            raise Unreadable("no_text_field", no_such_field(names, field))
        batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
        for number, value in enumerate((value for batch in batches for value in batch.column(0)), start=1):
            value = _python(value)
            if isinstance(value, str) and len(value) > MAX_RECORD:
                reject("too_large", number, TOO_LARGE)
            elif text := text_of({columns[0]: value}, field, number, reject):
                yield text
    except (pyarrow.ArrowException, OSError) as error:
        remedy = "Copy it again." if file.seekable() else "Parquet cannot come through a pipe: name the file."
        raise Unreadable("damaged_file", f"cannot read it as Parquet ({str(error).strip()}). {remedy}") from None


def _python(scalar: Any) -> Any:
    try:
        value = scalar.as_py()
    except UnicodeDecodeError as error:
        value = error.object
    return value.decode(errors=MARK_BAD) if isinstance(value, bytes) else value
