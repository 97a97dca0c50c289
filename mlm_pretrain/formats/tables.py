"""CSV and TSV."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from mlm_pretrain.formats.fields import column_number, matching, no_such_field, text_of
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.problems import MAX_RECORD, TOO_LARGE, Reject, Report, Unreadable

csv.field_size_limit(MAX_RECORD)

_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # With nothing to separate, a comma belongs to the text whether it is quoted or not.
_TITLE_LINES = 50
_SAMPLE = 40  # lines
_RETRIED = 10  # lines of a row that lies within what a stray quote swallowed, or each would swallow the rest again
NAME = re.compile(r"[^\W\d][\w.#-]{0,29}( \w+)?")  # of a column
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


class Columns(NamedTuple):
    delimiter: str
    rows: list[list[str]]  # Those of the first rows that have the usual width.
    agreement: float  # their share

    @property
    def width(self) -> int:
        return len(self.rows[0])


def find_columns(head: str) -> Columns:
    """Of a table that need have no header. Text has commas of its own, so tabs go first."""
    lines = head.lstrip("\n").split("\n", _SAMPLE)
    lines = [line + "\n" for line in lines[:-1] or lines]  # The last may be cut.
    found = []
    for delimiter, quoting in [("\t", csv.QUOTE_NONE), *((mark, csv.QUOTE_MINIMAL) for mark in "\t|;,")]:
        if delimiter in head:
            reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True)  # type: ignore
            rows = [row for row in reader if _trimmed(row)]
            for width, count in Counter(len(row) for row in rows if len(row) > 1).most_common(1):
                found.append(Columns(delimiter, [row for row in rows if len(row) == width], count / len(rows)))
    single = Columns(_ONE_COLUMN, [[line] for line in lines], 0.0)
    return max(
        (columns for columns in found if columns.agreement >= 0.5),
        key=lambda columns: (columns.delimiter == "\t", len(columns.rows)),
        default=single,
    )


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
    end = len(row)
    while end and not row[end - 1].strip():
        end -= 1
    return row[:end]


def _names_a_number(head: str, header: Header, field: str) -> bool:
    """pandas calls columns 0, 1 and 2. But where there is no header, such a cell is a label, with more below it."""
    if field not in header.names:
        return False
    column, below = header.names.index(field), head.split("\n", header.line + _SAMPLE)[header.line : -1]
    rows = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True)
    cells = [row[column] for row in rows if _is_as_wide(row, header.names)]
    return 2 * sum(any(map(str.isalpha, cell)) for cell in cells) > len(cells)


def _numbered(head: str, number: int, report: Report) -> Header:
    """The header that a table without one would have."""
    columns = find_columns(head)
    if number <= columns.width:
        first, *others = (row[number - 1].strip() for row in columns.rows)
        sizes = [sum(map(len, column)) for column in zip(*columns.rows, strict=True)]
        if max(sizes) > 4 * sizes[number - 1] and sizes[number - 1] < 12 * len(columns.rows):
            longest = sizes.index(max(sizes)) + 1
            report.advise("column", f"column {number} looks like labels. For the text, give --text-field {longest}.")
        elif (
            others
            and (first.isascii() or len(first) < 5)
            and NAME.fullmatch(first)
            and not any(map(NAME.fullmatch, others))
        ):
            report.advise("header", f"its first row is trained too. If that is a header, give --text-field {first!r}.")
    names = [str(column) for column in range(1, columns.width + 1)]
    return Header(int(head.startswith("sep=")), columns.delimiter, names, columns.agreement)


def delimited(lines: Lines, field: str, reject: Report) -> Iterator[tuple[str, bool]]:
    """Each row's text, and whether `lines` stands right after that row."""
    if not lines.head.strip():
        return
    header = find_header(lines.head, field)
    if (number := column_number(field)) and not _names_a_number(lines.head, header, field):
        header, field = _numbered(lines.head, number, reject), str(number)
    if len(names := matching(header.names, field)) != 1:
        counting = "" if number else " If there is no header, give that column's number, from 1."
        raise Unreadable("no_text_field", no_such_field(header.names, field) + counting)
    column, rows = header.names.index(names[0]), _Rows(lines, header, reject)
    for number, row in rows:
        if _trimmed(row) not in ([], header.names) and (text := text_of(row[column], number, reject, lines)):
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
            is_runaway = len(self._taken) > _RETRIED and bool(self.again)
            if taken[1] is None or (size := size + len(taken[1])) > MAX_RECORD or is_runaway:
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
                "bad_row", number, f"the table has {width} columns, and this row {len(row)}. Check its quotes."
            )
        elif sum(len(text or "") for _, text in self._taken) > MAX_RECORD:
            self._reject("too_large", number, f"a quote is not closed, or {TOO_LARGE}")
        else:
            self._reject("bad_row", number, "a quote is not closed, or is not doubled inside a quoted field.")
        return None
