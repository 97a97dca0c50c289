"""A word on each line with its tags beside it, as CoNLL, CoNLL-U and many a spreadsheet have them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from mlm_pretrain.formats.columns import LABEL_NAMES, TEXT_NAMES, mostly, plain, repeats
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.problems import Reject
from mlm_pretrain.formats.tables import SAMPLE, Cells
from mlm_pretrain.formats.tags import TAG, spelled

_REMARK = re.compile(r"-DOCSTART-|#(?:$|\s|begin|end|[\w.-]+ ?=)")
_NUMBER = re.compile(
    r"(\d{1,9})(?:-(\d{1,9})|(\.\d+))?"
)  # In CoNLL-U, 3-4 is a word as written, and 3 and 4 its parts.
_PART_OF_SPEECH = re.compile(r"[A-Z][A-Z$-]{0,9}|[a-z]{1,3}|[.,:`'$()]+")
_WORD = re.compile(r"\s|[^\s\x02\u3040-\u9fff]{1,25}|[^\s\x02]{1,6}")
_OUTSIDE, _TYPED = re.compile("[Oo]"), re.compile("(?:[bi]|[BIESLUM])[-_].+")
_ALL_QUOTED = re.compile(r'".+"\t".*"')
_WORD_NAMES = ("word", "words", "token", "tokens", "form")
_LONGEST = 10_000  # words of a sentence, in a file that does not end them

Split = Callable[[str], list[str]]


class Layout(NamedTuple):
    names: list[str]
    header: int  # its line, or the last of a title
    word: int  # the place of the words' column
    sentence: list[int]  # those of the columns that change when the sentence does. Without any, a blank line ends it.
    is_tagged: bool  # It has a column of tags, or of parts of speech.


def find_layout(head: str, field: str) -> tuple[Layout, Split]:
    lines = head.split("\n", SAMPLE)[:SAMPLE]
    filled = [line for line in lines if line.strip() and not _REMARK.match(line)]
    mark = next((mark for mark in "\t;," if mostly(filled, lambda line: mark in line, 0.7)), " ")  # noqa: B023
    width = max(Counter(len(line.split()) for line in filled).most_common(1), default=(2, 0))[0]

    def split(line: str) -> list[str]:
        if not (line := line.rstrip(" \t\n")) or mark in ";," or _ALL_QUOTED.fullmatch(line):
            return next(csv.reader([line], delimiter=mark), []) if line else []
        if mark == "\t" and "\t" in line:
            return [cell.strip(" ") for cell in line.split("\t")]
        cells = re.split("[ \t]+", line.lstrip(" \t"))
        if len(cells) > width > 1 and re.match("[BIESLUM]-", cells[width - 1]):  # as in B-Company Name
            return [*cells[: width - 1], " ".join(cells[width - 1 :])]
        return [" ", *cells] if len(cells) < width and line[0] == " " else cells  # The word is a space.

    return layout_of([Cells(number, split(line)) for number, line in enumerate(lines, 1)], field), split


def layout_of(sample: Sequence[Cells], field: str) -> Layout:
    first = next(
        (row.line for row in sample[:7] if any(_OUTSIDE.fullmatch(c) or _TYPED.match(c) for c in row.cells)), 0
    )
    title = max((row.line for row in sample if row.line < first and not any(row.cells)), default=0)
    rows = [row for row in sample if row.line > title and any(row.cells) and not _is_remark(row.cells)]
    width = max(Counter(len(row.cells) for row in rows).most_common(1), default=(1, 0))[0]
    whole, names, header = [row for row in rows if len(row.cells) == width], [str(n + 1) for n in range(width)], title
    is_regular, usual = (
        len(whole) >= 0.7 * len(rows),
        {*TEXT_NAMES, *LABEL_NAMES, *_WORD_NAMES, plain(field)} - {*names},
    )
    for place, row in enumerate(whole[:3]):
        if usual.intersection(map(plain, row.cells)) and not any(map(TAG.fullmatch, row.cells)):
            names, header, whole = (
                [cell or n for cell, n in zip(row.cells, names, strict=True)],
                row.line,
                whole[place + 1 :],
            )
            break
    columns = [[row.cells[place] for row in whole] for place in range(width)]
    tags, ids = ([place for place in range(width) if test(columns[place])] for test in (are_tags, _are_ids))
    has_gaps = any(not any(row.cells) for row in sample if whole and whole[0].line < row.line < whole[-1].line)
    word = next(
        itertools.chain(
            (place for place in range(width) if plain(field) in (plain(names[place]), str(place + 1))),
            (place for place in range(width) if plain(names[place]) in _WORD_NAMES),
            (place for place in range(width) if place not in tags + ids),
            [0],
        )
    )
    has_parts_of_speech = has_gaps and repeats(columns[-1]) and mostly(columns[-1], _PART_OF_SPEECH.fullmatch)
    is_tree = width == 10 and mostly(columns[0], _NUMBER.fullmatch) and "_" in itertools.chain(*columns[3:])
    are_words = mostly(columns[word], _WORD.fullmatch)
    is_tagged = is_regular and width > 1 and are_words and bool(tags or has_parts_of_speech or is_tree)
    running = [place for place in ids if place != word and _runs(columns[place])]
    sentence = [place for place in running if "sent" in plain(names[place]) or (place < word and not has_gaps)]
    return Layout(names, header, word, sentence, is_tagged)


def are_tags(values: Sequence[str]) -> bool:
    """No column of classes is so full of `O`, or of B- and I-."""
    outside, typed = (sum(map(bool, map(pattern.fullmatch, values))) for pattern in (_OUTSIDE, _TYPED))
    are_segments = {"B", "E"} <= set(values) <= set("BMIES")
    is_mostly_tags = outside + typed > 0.2 * len(values) and mostly(values, TAG.fullmatch, 0.7)
    return is_mostly_tags or are_segments or outside > 0.3 * len(values)


def _are_ids(values: Sequence[str]) -> bool:
    return len(values) > 2 and (mostly(values, _NUMBER.fullmatch) or _runs(values))


def _runs(values: Sequence[str]) -> bool:
    """A sentence's id stands beside each of its words, or beside the first alone."""
    return mostly(list(itertools.pairwise(values)), lambda pair: pair[1] in (pair[0], ""), 0.5)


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
        if (number := _NUMBER.fullmatch(cells[0])) and len(cells) == 10:
            if number[3] or int(number[1]) <= covered:
                continue
            covered = int(number[2] or 0)
        written.append((written.pop() if joins else "") + cells[layout.word])
        joins = "SpaceAfter=No" in cells[-1]
    yield Row(rows[0].line, fields, spelled(written)[0], ends_line)
