"""A word on each line with its tags beside it, as CoNLL, CoNLL-U and many a spreadsheet have them."""

import csv
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from mlm_pretrain.formats.columns import USUAL_NAMES, mostly, plain, repeats
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.problems import Reject
from mlm_pretrain.formats.tables import SAMPLE, Cells
from mlm_pretrain.formats.tags import PLAIN_TAG, TAG, are_tags, spelled

_REMARK = re.compile(r"-DOCSTART-|#(?:$|\s|begin|end|[\w.-]+ ?=)")
_NUMBER = re.compile(r"(\d{1,9})(?:-(\d{1,9})|(\.\d+))?")  # In CoNLL-U, 3-4 is a word, and 3 and 4 are its parts.
_PART_OF_SPEECH = re.compile(r"[A-Z][A-Z$-]{0,9}|[a-z]{1,3}|[.,:`'$()]+")
_WORD = re.compile(r"\s|[^\s\x02\u3040-\u9fff]{1,25}|[^\s\x02]{1,6}")
_AFFIX = re.compile(r"^[a-z]{2,3}:(?=.)|(?<=^.)\d+$")  # WikiANN's language, or Weibo's place of a character in its word
_ALL_QUOTED = re.compile(r'".+"\t".*"')
_WORD_NAMES = ("word", "words", "token", "tokens", "form")
_LONGEST = 10_000  # words of a sentence, in a file that does not end them
_CONLLU = 10  # columns

Split = Callable[[str], list[str]]


class Layout(NamedTuple):
    names: list[str]
    header: int  # its line, or the last of a title
    word: int  # the place of the words' column
    has_affixes: bool
    sentence: list[int]  # The columns that change when the sentence does. Without any, a blank line ends it.
    is_tagged: bool  # It has a column of tags, or of parts of speech.


def find_layout(head: str, field: str) -> tuple[Layout, Split]:
    lines = head.split("\n", SAMPLE)[:SAMPLE]
    filled = [line for line in lines if line.strip() and not _REMARK.match(line)]
    mark = next((mark for mark in "\t;," if mostly([mark in line for line in filled], bool, 0.7)), " ")
    width = _commonest(len(line.split()) for line in filled)

    def split(line: str) -> list[str]:
        if not (line := line.rstrip(" \t\n")):
            return []
        if mark in ";," or _ALL_QUOTED.fullmatch(line):
            return next(csv.reader([line], delimiter=mark))
        if mark == "\t" and "\t" in line:
            return [cell.strip(" ") for cell in line.split("\t")]
        cells = re.split("[ \t]+", line.lstrip(" \t"))
        if len(cells) > width > 1 and re.match("[BIESLUM]-", cells[width - 1]):  # as in B-Company Name
            return [*cells[: width - 1], " ".join(cells[width - 1 :])]
        return [" ", *cells] if len(cells) < width and line[0] == " " else cells  # The word is a space.

    return layout_of([Cells(number, split(line)) for number, line in enumerate(lines, 1)], field), split


def layout_of(sample: Sequence[Cells], field: str) -> Layout:
    names, header = _header(sample, field)
    rows = [row for row in sample if row.line > header and any(row.cells) and not _is_remark(row.cells)]
    whole = [row for row in rows if len(row.cells) == len(names)]
    has_gaps = bool(whole) and any(whole[0].line < row.line < whole[-1].line for row in sample if not any(row.cells))
    columns = [[row.cells[place] for row in whole] for place in range(len(names))]
    tags = [place for place, column in enumerate(columns) if are_tags(column)]
    runs = [place for place, column in enumerate(columns) if place not in tags and _runs(column)]
    numbers = [place for place, column in enumerate(columns) if len(column) > 2 and mostly(column, _NUMBER.fullmatch)]
    word = _place_of_words(names, field, besides=tags + runs + numbers)

    named_ids = [place for place in runs if "sent" in plain(names[place])]
    unnamed_ids = [place for place in runs if not has_gaps and (place < word or place in numbers)]
    has_affixes = word not in numbers and len(whole) > 2 and all(map(_AFFIX.search, columns[word]))
    has_parts_of_speech = has_gaps and repeats(columns[-1]) and mostly(columns[-1], _PART_OF_SPEECH.fullmatch)
    is_tree = len(names) == _CONLLU and mostly(columns[0], _NUMBER.fullmatch) and "_" in itertools.chain(*columns[3:])
    are_words = len(names) > 1 and len(whole) >= 0.7 * len(rows) and mostly(columns[word], _WORD.fullmatch)
    is_tagged = are_words and bool(tags or has_parts_of_speech or is_tree)
    return Layout(names, header, word, has_affixes, sorted({*named_ids, *unnamed_ids} - {word}), is_tagged)


def _header(sample: Sequence[Cells], field: str) -> tuple[list[str], int]:
    """The columns' names or numbers, and the last line that is no word's. A title ends in a blank line."""
    first_tag = next((row.line for row in sample[:7] if any(map(PLAIN_TAG.fullmatch, row.cells))), 0)
    title = max((row.line for row in sample if row.line < first_tag and not any(row.cells)), default=0)
    rows = [row for row in sample if row.line > title and any(row.cells) and not _is_remark(row.cells)]
    numbers = [str(place + 1) for place in range(_commonest(len(row.cells) for row in rows))]
    usual = {*USUAL_NAMES, *_WORD_NAMES, plain(field)} - {*numbers}
    for line, cells, _ in [row for row in rows if len(row.cells) == len(numbers)][:3]:
        if usual.intersection(map(plain, cells)) and not any(map(TAG.fullmatch, cells)):
            return [cell or number for cell, number in zip(cells, numbers, strict=True)], line
    return numbers, title


def _place_of_words(names: list[str], field: str, besides: list[int]) -> int:
    asked = [place for place, name in enumerate(names) if plain(field) in (plain(name), str(place + 1))]
    usual = [place for place, name in enumerate(names) if plain(name) in _WORD_NAMES]
    return (asked or usual or [place for place in range(len(names)) if place not in besides] or [0])[0]


def _commonest(widths: Iterable[int]) -> int:
    return statistics.mode([*widths] or [1])


def _runs(values: Sequence[str]) -> bool:
    """A sentence's id stands beside each of its words, or beside the first alone."""
    return len(values) > 2 and mostly([*itertools.pairwise(values)], lambda pair: pair[1] in (pair[0], ""), 0.5)


def _is_remark(cells: list[str]) -> bool:
    is_word = cells[0] == "#" and len(cells) > 1 and bool(TAG.fullmatch(cells[-1]))
    return bool(_REMARK.match(cells[0])) and not is_word


def sentences(table: Iterable[Cells], layout: Layout, is_whole: Callable[[], bool], reject: Reject) -> Iterator[Row]:
    """Each has a list for each column, the words first. The last waits until the file `is_whole`."""
    words: list[Cells] = []
    sentence: list[str] = []
    for row in table:
        line, cells, ends_line = row
        if line <= layout.header or (cells and _is_remark(cells) and not words):
            continue
        if not any(cell.strip() for cell in cells) or cells == layout.names:
            if not layout.sentence:
                yield from _sentence(words, layout, ends_line)
                words = []
        elif len(cells) == len(layout.names):
            ids = [cells[place] for place in layout.sentence]
            if (any(ids) and ids != sentence) or len(words) == _LONGEST:
                yield from _sentence(words, layout, ends_line=False)
                words, sentence = [], ids
            if layout.has_affixes:
                cells[layout.word] = _AFFIX.sub("", cells[layout.word], 1)
            words.append(row)
        elif not _is_remark(cells):
            reject("bad_row", line, f"the table has {len(layout.names)} columns, and this row {len(cells)}.")
    if is_whole():
        yield from _sentence(words, layout, ends_line=bool(words) and words[-1].ends_line)


def _sentence(rows: list[Cells], layout: Layout, ends_line: bool) -> Iterator[Row]:
    if not rows:
        return
    columns = dict(zip(layout.names, map(list, zip(*(row.cells for row in rows), strict=True)), strict=True))
    fields = {(name := layout.names[layout.word]): columns[name]} | columns
    written, covered, joins = list[str](), 0, False
    for _, cells, _ in rows:
        if (number := _NUMBER.fullmatch(cells[0])) and len(cells) == _CONLLU:
            if number[3] or int(number[1]) <= covered:
                continue
            covered = int(number[2] or 0)
        written.append((written.pop() if joins else "") + cells[layout.word])
        joins = "SpaceAfter=No" in cells[-1]
    yield Row(rows[0].line, fields, spelled(written)[0], ends_line)
