"""Tell plain text that has a document on each line from prose, verse and code, whose lines belong together."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable

_SAMPLE = 400  # lines
_FEWEST, _FEWEST_LONG = 8, 3  # lines. A short note or poem is one document.
_LONG = 200  # characters. No text is wrapped at more.
_LINES_FOR_A_STRAY_GAP = 100
_GAP = re.compile(r"[\s%*=#~_-]*")  # a blank line, or a rule
_SENTENCE_END = r"(?:[.!?][)\]\"'”’]*(?=\s|$)|(?:[。！？…]|(?<=[\u3040-\u9fff])[.!?])[”’」』）]*)"
_ENDS_SENTENCE, _HAS_SENTENCE_END = re.compile(f"{_SENTENCE_END}$"), re.compile(_SENTENCE_END)
_CODE = re.compile(
    r"^\s*(?:# |#!|#(?:include|define|if|endif)|/[*/]|\* |[<}]|>>> |- \S+:|[\w.]+[=(]\S)"  # how a line begins
    r"|\w [-+|:]?= |[{}(\[;\\]$"
)
_FIRST_WORD = re.compile(r"\s*([^\s\u2e80-\uffff]*.?)")  # Chinese is wrapped between any two characters.
_WIDE = re.compile("[\u2e80-\uffff]")


def has_a_document_a_line(head: str) -> bool:
    """By the beginning of a file."""
    rows = head.strip().split("\n", _SAMPLE)[:_SAMPLE]
    lines = [row.rstrip() for row in rows if not _GAP.fullmatch(row)]
    if len(lines) < _FEWEST_LONG:
        return False
    gaps = sum(is_gap for is_gap, _ in itertools.groupby(bool(_GAP.fullmatch(row)) for row in rows[3:]))  # past a title
    if gaps > len(lines) // _LINES_FOR_A_STRAY_GAP or _is_code(lines):
        return False
    if _share(len(line) > _LONG for line in lines) > 0.2:
        return True
    has_phrases = _share(" " in line.strip() or not line.isascii() for line in lines) > 0.3
    return len(lines) >= _FEWEST and has_phrases and not _is_wrapped(lines) and not _is_verse(lines)


def _is_code(lines: list[str]) -> bool:
    indents = [len(line) - len(line.lstrip(" \t")) for line in lines]
    ((usual, _),) = Counter(indents).most_common(1)
    signs = (abs(indent - usual) > 1 or _CODE.search(line[:_LONG]) for indent, line in zip(indents, lines, strict=True))
    return _share(signs) > 0.3


def _is_wrapped(lines: list[str]) -> bool:
    """Its lines break within sentences, where the next word would not have fitted."""
    widths = [len(line) + len(_WIDE.findall(line)) for line in lines]
    margin = 0.9 * sorted(widths)[len(widths) * 9 // 10]  # Not every editor fills a line to the last column.
    breaks = [number for number, line in enumerate(lines[:-1]) if not _ENDS_SENTENCE.search(line[-8:])]
    if len(breaks) < 0.3 * len(lines):
        return False
    forced = _share(widths[n] + 1 + len(_FIRST_WORD.findall(lines[n + 1][:_LONG])[0]) > margin for n in breaks)
    # Queries may be alike in length too, but seldom have the end of one sentence and the start of another.
    is_prose = _share(_HAS_SENTENCE_END.search(lines[n]) for n in breaks) > 0.1
    return forced > (0.7 if is_prose else 0.95)


def _is_verse(lines: list[str]) -> bool:
    return _share(line.endswith(tuple(",，、；")) for line in lines) > 0.2


def _share(flags: Iterable[object]) -> float:
    counts = Counter(map(bool, flags))
    return counts[True] / counts.total()
