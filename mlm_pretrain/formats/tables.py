"""Tables: the separator of CSV and TSV, the header of any table, and the rows below it."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from mlm_pretrain.formats.columns import NAME, NUMBER, mostly, plain
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.problems import MAX_RECORD, TOO_LARGE, Reject
from mlm_pretrain.formats.tags import CHINESE

csv.field_size_limit(MAX_RECORD)

SAMPLE = 200  # lines
NOT_IN_PROSE = ("\t", "_!_")
_ONE_COLUMN = "\x1f"  # With nothing to separate, a comma belongs to the text whether it is quoted or not.
# In much TSV a quote is part of the text, so that is tried too. The earlier wins a tie.
_DIALECTS = (("\t", True), ("\t", False), ("_!_", False), ("|", True), (";", True), (",", True))
_TITLE_ROWS = 50
_RETRIED = 10  # lines of a row that lies within what a stray quote swallowed, or each would swallow the rest again
_VALUE = re.compile(rf"^{NUMBER.pattern}$|[.!。！，]$|(?:\S+\s+){{4}}|.{{40}}")  # a number, a date or a sentence


class Cells(NamedTuple):
    line: int
    cells: list[str]
    ends_line: bool = False


class Layout(NamedTuple):
    names: list[str]  # A column without one has its number.
    header: Cells | None
    known: int  # how many of the names were looked for
    rows: list[list[str]]  # Those of the first rows that fit.
    agreement: float  # their share
    separator: str = ""

    def columns(self) -> dict[str, list[str]]:
        return {name: [row[place].strip() for row in self.rows] for place, name in enumerate(self.names)}


def find_layout(head: str, fields: Collection[str]) -> Layout:
    """Of the text that begins with `head`. A row that names one of `fields` may be its header."""
    # Not csv.Sniffer: it finds no separator below a title, in a single column, or where one row is short.
    lines = re.findall(r".*\n|.+", head)[:SAMPLE]
    is_cut = len(lines) == SAMPLE or len(head) > 1 << 14

    def layout(separator: str, quoted: bool) -> Layout:
        if quoted:
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            sample = [Cells(reader.line_num, cells) for cells in reader]
        else:
            sample = [Cells(number, line.rstrip("\n").split(separator)) for number, line in enumerate(lines, 1)]
        return layout_of(sample[:-1] if is_cut and len(sample) > 1 else sample, fields)._replace(separator=separator)

    single = layout(_ONE_COLUMN, True)
    tables = [layout(separator, quoted) for separator, quoted in _DIALECTS if separator in head]
    if single.known:  # A lone name above a table is its title only if every row agrees with that table.
        tables = [one for one in tables if one.known and one.agreement == 1]
    tables = [one for one in tables if one.agreement >= 0.5 and (len(one.names) > 1 or one.known)]
    return max(tables, key=lambda one: (one.known, one.separator in NOT_IN_PROSE, len(one.rows)), default=single)


def layout_of(sample: Sequence[Cells], fields: Collection[str]) -> Layout:
    """The header stands below any title. It has names that are looked for, or else does not look like the rows."""
    rows = [row for row in sample if _trimmed(row.cells)]
    wanted = {plain(name) for name in fields if not name.isdecimal()}
    named = [
        _below(row, rows[place + 1 :], known)
        for place, row in enumerate(rows[:_TITLE_ROWS])
        if (known := len(wanted.intersection(map(plain, row.cells)))) and not _is_data(place, rows, wanted)
    ]
    if named := [layout for layout in named if layout.agreement >= 0.5]:
        return max(named, key=lambda layout: (layout.known, len(layout.names)))
    widths = Counter(len(row.cells) for row in rows if len(_trimmed(row.cells)) > 1)
    width = max(widths, key=widths.__getitem__, default=1)
    whole = [row for row in rows if len(row.cells) == width]
    for place, row in enumerate(whole[:3]):
        if _is_unlike(row.cells, [other.cells for other in whole[place + 1 :]]):
            return _below(row, [other for other in rows if other.line > row.line], 0)
        if len(_trimmed(row.cells)) > 1:  # Only a title that is padded to the table's width may come before.
            break
    header = rows[0] if rows and rows[0].cells[0].startswith("sep=") else None
    fitting = [row.cells for row in whole if row is not header]
    return Layout([str(n + 1) for n in range(width)], header, 0, fitting, len(fitting) / max(1, len(rows)))


def _below(header: Cells, rows: list[Cells], known: int) -> Layout:
    cells = [cell.strip() for cell in _trimmed(header.cells)]
    names = [f"{cell} ({n})" if cell and cells.count(cell) > 1 else cell or str(n) for n, cell in enumerate(cells, 1)]
    fitting = [row.cells + [""] * (len(names) - len(row.cells)) for row in rows if _fits(row.cells, len(names))]
    return Layout(names, header, known, fitting, len(fitting) / len(rows) if rows else 1.0)


def _is_data(place: int, rows: list[Cells], wanted: set[str]) -> bool:
    """A class may well be called `question`. Then it is in that column again, or beside values and below other rows."""
    cells = rows[place].cells
    others = (row.cells for row in rows if row.cells != cells and len(_trimmed(row.cells)) >= min(2, len(cells)))
    recurring = {cell for row in others for cell, other in zip(cells, row, strict=False) if cell == other}
    is_below = any(len(_trimmed(row.cells)) >= len(_trimmed(cells)) for row in rows[:place])
    has_values = any(_VALUE.search(cell.strip()) for cell in cells if plain(cell) not in wanted)
    is_one_of_many = len(cells) == 1 and place > 5
    return wanted.isdisjoint(map(plain, set(cells) - recurring)) or (is_below and has_values) or is_one_of_many


def _is_unlike(first: list[str], rows: list[list[str]]) -> bool:
    """Whether the first row has names where those below it have values."""
    numbers = [str(place) for place in range(len(first))]
    if len(first) > 1 and first in (numbers, ["", *numbers[:-1]]):  # pandas' names
        return any(map(str.isalpha, "".join(cell for row in rows for cell in row)))
    pairs = [(cell.strip(), [row[place].strip() for row in rows]) for place, cell in enumerate(first) if cell.strip()]
    if len(pairs) < 2 or any(name in values or NUMBER.fullmatch(name) for name, values in pairs):
        return False
    are_names = all(NAME.fullmatch(name) and (len(name) < 7 or not CHINESE.search(name)) for name, _ in pairs)
    are_longer = any(mostly([len(value) > len(name) for value in values], bool, 0.7) for name, values in pairs)
    return (are_names and are_longer) or any(mostly(values, NUMBER.fullmatch) for _, values in pairs)


def _fits(cells: list[str], width: int) -> bool:
    """Some programs leave out the empty cells at a row's end."""
    return len(_trimmed(cells)) <= width and len(cells) >= min(width, 2)


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def rows(table: Iterable[Cells], layout: Layout, reject: Reject) -> Iterator[Row]:
    """The header may come again, where files were joined."""
    header, names = layout.header or Cells(0, []), layout.names
    titles, width = _trimmed(header.cells), len(names)
    for line, cells, ends_line in table:
        filled = _trimmed(cells)
        is_rule = line == header.line + 1 and not "".join(cells).strip("-:= ")  # as in Markdown
        if line <= header.line or not filled or filled == titles or is_rule:
            continue
        if len(cells) == width or _fits(cells, width):
            yield Row(line, dict(zip(names, cells + [""] * (width - len(cells)), strict=False)), None, ends_line)
        else:
            reject("bad_row", line, f"the table has {width} columns, and this row {len(cells)}. Check its quotes.")


class Delimited:
    """The cells of CSV or TSV. `csv` loses the lines that a stray quote swallows, so it is given them again."""

    def __init__(self, lines: Lines, layout: Layout, reject: Reject) -> None:
        self._lines, self._reject, self._separator, self._width = lines, reject, layout.separator, len(layout.names)
        title = layout.header.line if layout.header else 0
        self._fresh = ((lines.number, line) for line in lines.whole() if lines.number > title)
        self._again: deque[tuple[int, str | None]] = deque()
        self._taken: list[tuple[int, str | None]] = []
        self._ran_out = False

    def __iter__(self) -> Iterator[Cells]:
        while True:
            self._taken, self._ran_out = [], False
            cells = self._parse(self._take())
            if not self._taken or (self._ran_out and not self._lines.finished()):
                return
            number, line = self._taken[0]
            if cells is None:  # csv allows no space after a closing quote.
                record = "".join(text or "" for _, text in self._taken)
                cells = self._parse([re.sub(r'((?:"[^"]*")+)(?: +(?=[\t,;|\n]))?', r"\1", record)]) if line else None
            if cells is None or not self._is_right(cells):
                self._again.extendleft(reversed(self._taken[1:]))
                cells = self._rescue(number, line, cells)
            if cells is not None:
                yield Cells(number, cells, not self._again)

    def _parse(self, lines: Iterable[str]) -> list[str] | None:
        if len(self._separator) > 1:
            return next((line.rstrip("\n").split(self._separator) for line in lines), None)
        try:
            return next(csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True), None)
        except csv.Error:
            return None

    def _take(self) -> Iterator[str]:
        size = 0
        while taken := (self._again.popleft() if self._again else next(self._fresh, None)):
            self._taken.append(taken)
            is_runaway = len(self._taken) > _RETRIED and bool(self._again)
            if taken[1] is None or (size := size + len(taken[1])) > MAX_RECORD or is_runaway:
                return
            yield taken[1]
        self._ran_out = True

    def _is_right(self, cells: list[str]) -> bool:
        """In TSV with no quoting, speech may open in one row and close in a later one. Each line is then a full row."""
        if len(self._taken) == 1 and len(cells) == self._width:
            return True
        lines = [(line or "").rstrip("\n").split("\t") for _, line in self._taken]
        are_rows = self._separator == "\t" and self._width > 1 and all(_fits(line, self._width) for line in lines)
        return not are_rows and (len(self._taken) == 1 or _fits(cells, self._width))

    def _rescue(self, number: int, line: str | None, cells: list[str] | None) -> list[str] | None:
        if line is None:
            self._reject("too_large", number, TOO_LARGE)
        elif self._separator in "\t\x1f" and _fits(raw := line.rstrip("\n").split(self._separator), self._width):
            return cells if cells and len(self._taken) == 1 and len(cells) == len(raw) else raw
        elif cells is not None and len(self._taken) == 1:
            return cells
        elif sum(len(text or "") for _, text in self._taken) > MAX_RECORD:
            self._reject("too_large", number, f"a quote is not closed, or {TOO_LARGE}")
        else:
            self._reject("bad_row", number, "a quote is not closed, or is not doubled inside a quoted field.")
        return None
