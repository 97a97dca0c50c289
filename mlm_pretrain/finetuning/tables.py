"""Labelled texts in CSV or TSV, with a header or without."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from mlm_pretrain.common import UserError, counted
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.finetuning.examples import BadRow, Example, require_good, some
from mlm_pretrain.finetuning.fields import choose_fields, column_number, names_a_field

csv.field_size_limit(sys.maxsize)

# In much TSV a quote is part of the text, so that is tried too. The earlier wins a tie.
_DIALECTS = (("\t", True), ("\t", False), (";", True), ("|", True), (",", True))
_TITLE_ROWS = 20


class _Row(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at its end; none at all if its quotes are wrong


def read_table(path: Path, text: str, settings: TaskSettings, known: Collection[str]) -> list[Example]:
    """`known` has the labels of the training file, once that is read."""
    # Not csv.Sniffer: it finds no separator below a title, and takes a text's commas for one.
    rows = max(([*_split(text, *dialect)] for dialect in _DIALECTS), key=lambda rows: _fit(rows, settings))
    if (header := _header(rows, settings)) is not None:
        names, width = header.cells, len(header.cells)
        columns = choose_fields(path, names, settings)
        rows = [row for row in rows if row.line > header.line and row.cells != names]
    else:
        width, _ = _usual_width(rows)
        columns = _columns_without_header(path, rows, width, settings, known)
    return require_good(path, [_example(row, width, *columns) for row in rows])


def _split(text: str, delimiter: str, quoted: bool) -> Iterator[_Row]:
    if quoted:  # csv allows no space after the closing quote.
        text = re.sub(rf'((?:"[^"]*")+)(?: +(?=[{delimiter}\n]))?', r"\1", text)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            yield _Row(line, [])
            continue
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield _Row(line, cells)


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    return max(Counter(len(row.cells) for row in rows if len(row.cells) > 1).most_common(1), default=(1, 0))


def _fit(rows: list[_Row], settings: TaskSettings) -> tuple[bool, float, int]:
    _, regular = _usual_width(rows)
    share = regular / max(len(rows), 1)
    return share > 0.5 and _header(rows, settings) is not None, share, regular


def _header(rows: list[_Row], settings: TaskSettings) -> _Row | None:
    """The row that names the columns. A title may be above it, but no example."""
    width, _ = _usual_width(rows)
    for number, row in enumerate(rows[:_TITLE_ROWS]):
        # A class may well be called `question`, but then it is in that column again.
        recurring = {
            cell
            for other in rows[number + 1 :]
            for cell, below in zip(row.cells, other.cells, strict=False)
            if cell == below and other.cells != row.cells
        }
        if len(row.cells) >= max(width, 2) and names_a_field([*{*row.cells} - recurring], settings):
            return row
        if len(row.cells) == width and recurring:
            break
    return None


def _columns_without_header(
    path: Path, rows: list[_Row], width: int, settings: TaskSettings, known: Collection[str]
) -> tuple[int, int]:
    """Of two columns, the labels are the one that repeats itself."""
    whole = [row for row in rows if len(row.cells) == width]
    if width < 2 or 2 * len(whole) < len(rows):
        raise UserError(
            f"{path}: its rows are not a text and a label with a comma, tab, semicolon or | between them, nor words "
            "with tags such as O and B-PER. See docs/fine-tuning.md#the-files."
        )
    columns = list(zip(*(row.cells for row in whole), strict=True))
    text, label = (
        column_number(path, given, width, flag) if given else None
        for given, flag in ((settings.text_field, "--text-field"), (settings.label_field, "--label-field"))
    )
    if width == 2:
        variety = [len({*column} - {*known}) for column in columns]
        if label is None and (text is not None or variety[0] != variety[1]):
            label = variety.index(min(variety)) if text is None else 1 - text
        if text is None and label is not None:
            text = 1 - label
    if text is None or label is None or text == label:
        raise UserError(
            f"{path}: it is not clear which of {some(whole[0].cells)} (line {whole[0].line}) is the text and which the "
            "label. Say so with --text-field and --label-field: by name if that is a header, and else by number."
        )
    first, *later = columns[label]
    if first not in {*later, *known} and not (settings.text_field and settings.label_field):
        raise UserError(
            f"{path}, line {whole[0].line}: no other row has the label {first!r}, so this may be a header. If it is, "
            f"add --label-field {first!r}. If not, add --text-field {text + 1} --label-field {label + 1}."
        )
    return text, label


def _example(row: _Row, width: int, text: int, label: int) -> Example | BadRow:
    line, cells = row
    if not cells:
        return BadRow(line, "a quote is not closed, or is not doubled inside a quoted text")
    if len(cells) > width:
        return BadRow(line, f"{counted(len(cells), 'field')}, not {width}; a text with the separator needs quotes")
    for name, column in (("text", text), ("label", label)):
        if column >= len(cells) or not cells[column]:
            return BadRow(line, f"it has no {name}")
    return Example(line, (cells[text],), (cells[label],))
