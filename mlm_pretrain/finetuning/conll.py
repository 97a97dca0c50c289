"""Tagged sentences in CoNLL columns: a word on each line, and an empty line after each sentence."""

import itertools
import re
from collections import Counter
from pathlib import Path

from mlm_pretrain.common import UserError, counted
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.finetuning.entities import TAG
from mlm_pretrain.finetuning.examples import BadRow, Example, require_good
from mlm_pretrain.finetuning.fields import column_number, names_a_field

_Rows = dict[int, list[str]]  # by line


def is_conll(path: Path, text: str) -> bool:
    """Such files are often called .txt or .tsv. No column of classes is so full of tags, with `O` among them."""
    if path.suffix.lower().startswith((".conll", ".iob", ".bio")):
        return True
    rows = _split(text)
    columns = _tag_columns(rows, _usual_width(rows))
    return any(cells[column : column + 1] == ["O"] for column in columns for cells in rows.values())


def read_conll(path: Path, text: str, settings: TaskSettings) -> list[Example]:
    rows = _split(text)
    width = _usual_width(rows)
    word, tag = _columns(path, rows, width, settings)
    words = [
        _word(line, cells, width, word, tag)
        for number, (line, cells) in enumerate(rows.items())
        if (len(cells) == width and TAG.fullmatch(cells[tag])) or not _is_remark(cells, number, settings)
    ]
    # Whatever line is not a word ends a sentence.
    runs = itertools.groupby(enumerate(require_good(path, words)), lambda pair: pair[1].line - pair[0])
    sentences = ([word for _, word in run] for _, run in runs)
    return [Example(s[0].line, tuple(w.texts[0] for w in s), tuple(w.labels[0] for w in s)) for s in sentences]


def _split(text: str) -> _Rows:
    """If tabs part the columns, a word may hold a space, or be one."""
    lines = [line.rstrip(" \t") for line in text.split("\n")]
    tabbed = 2 * sum("\t" in line for line in lines) > sum(map(bool, lines))
    rows = {}
    for number, line in enumerate(lines, 1):
        cells = re.split("\t+" if tabbed and "\t" in line else "[ \t]+", line if tabbed else line.lstrip(" \t"))
        if line.strip() and cells[0] != "-DOCSTART-":
            rows[number] = [cell.strip(" ") for cell in cells]
    return rows


def _usual_width(rows: _Rows) -> int:
    return max(Counter(map(len, rows.values())).most_common(1), default=(0, 0))[0]


def _tag_columns(rows: _Rows, width: int) -> list[int]:
    whole = [cells for cells in rows.values() if len(cells) == width]
    return [n for n in range(1, width) if 2 * sum(bool(TAG.fullmatch(cells[n])) for cells in whole) > len(rows)]


def _columns(path: Path, rows: _Rows, width: int, settings: TaskSettings) -> tuple[int, int]:
    """The word comes first, or after its number, and the tag is the last of the columns of tags."""
    if settings.label_field:
        tag = column_number(path, settings.label_field, width, "--label-field")
    elif columns := _tag_columns(rows, width):
        tag = columns[-1]
    else:
        raise UserError(
            f"{path} has no column of tags such as O, B-PER and I-PER, which entity F1 needs. Put a word and its tag "
            "on each line, with a tab or a space between them."
        )
    if settings.text_field:
        return column_number(path, settings.text_field, width, "--text-field"), tag
    numbered = tag > 1 and 2 * sum(cells[0].isdecimal() for cells in rows.values()) > len(rows)
    return int(numbered), tag


def _is_remark(cells: list[str], number: int, settings: TaskSettings) -> bool:
    """A comment, or a header."""
    is_header = names_a_field(cells, settings) or cells[0].casefold() in ("word", "token")
    return cells[0].partition(" ")[0] == "#" or (number == 0 and is_header)


def _word(line: int, cells: list[str], width: int, word: int, tag: int) -> Example | BadRow:
    if len(cells) != width:
        return BadRow(line, f"{counted(len(cells), 'column')}, where the other lines have {width}")
    if not TAG.fullmatch(cells[tag]):
        return BadRow(line, f"{cells[tag]!r} is not a tag such as O, B-PER or I-PER")
    return Example(line, (cells[word],), (cells[tag],))
