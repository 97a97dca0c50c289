"""Columns with a token on each line and its labels beside it, as CoNLL and CoNLL-U have them."""

import itertools
import re
from collections.abc import Iterator

from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.plain import without_bad_bytes
from mlm_pretrain.formats.problems import Reject

_NOT_A_TOKEN = re.compile(r"-DOCSTART-|# ?(?:[\w.-]+ ?=|new|id |begin|end)")
_NUMBER = re.compile(r"(\d{1,9})(?:-(\d{1,9})|(\.\d+))?")
_BETWEEN_CHINESE = re.compile(r"(?<=[\u3000-\u9fff\uff00-\uffef]) | (?=[\u3000-\u9fff\uff00-\uffef])")
_LONGEST = 10_000  # tokens of a sentence, in a file that does not end them


def sentences(lines: Lines, reject: Reject) -> Iterator[str]:
    """Each sentence, after which `lines` stands. A blank line ends it."""
    column = _column_of_words(lines.head)
    words: list[str] = []
    covered = 0  # In CoNLL-U, the line 3-4 has a word as it is written, and the lines 3 and 4 have its parts.
    for line in without_bad_bytes(lines, reject):
        cells = _cells(line)
        if column == 1 and len(cells) > 1 and (number := _NUMBER.fullmatch(cells[0])):
            if not (covered and int(number[1]) <= covered) and not number[3]:
                words.append(cells[1] if "SpaceAfter=No" in cells[-1] else cells[1] + " ")
                covered = int(number[2] or 0)
        elif len(cells) > column:
            words.append(cells[column] + " ")
        elif cells:
            reject("bad_row", lines.number, f"the words are in column {column + 1}, which this row lacks.")
        if line.isspace() or len(words) == _LONGEST:
            yield _BETWEEN_CHINESE.sub("", "".join(words))
            words, covered = [], 0
    if not lines.damage and lines.finished():
        yield _BETWEEN_CHINESE.sub("", "".join(words))


def _cells(line: str) -> list[str]:
    if not line.strip() or _NOT_A_TOKEN.match(line):
        return []
    line = line.rstrip()
    return line.split("\t") if "\t" in line else line.split() if line[0].strip() else [""]  # The word is a space.


def _column_of_words(head: str) -> int:
    """The first, or else the one after the column that counts them."""
    rows = [cells for line in head.split("\n", 200)[:200] if (cells := _cells(line))]
    for column in range(3):
        numbers = [int(row[column]) for row in rows if len(row) > column + 2 and re.fullmatch(r"\d{1,9}", row[column])]
        if 3 * sum(later == number + 1 for number, later in itertools.pairwise(numbers)) > len(rows):
            return column + 1
    return 0
