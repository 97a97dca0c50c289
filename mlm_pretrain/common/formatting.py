"""Numbers and names, for people."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """In its two largest units, as in `2 h 5 min`."""
    whole = round(seconds)
    for (unit, size), (smaller, part) in itertools.pairwise(_UNITS):
        if whole >= size:
            return f"{whole // size:,} {unit} {whole % size // part} {smaller}"
    return f"{whole} s"


def loss(value: float | None) -> str:
    return "none" if value is None else figure(value, 4)


def figure(value: float, decimals: int = 2) -> str:
    """A diverged model's losses and perplexities have any number of digits."""
    return f"{value:,.{decimals}f}" if abs(value) < 1e6 else f"{value:.2e}"


def short_paths(text: str) -> str:
    """Each absolute path keeps its last two parts. The rest fills a legend, and tells a card's readers too much."""
    return re.sub(r"(?<!\S)/(?:[^/\s]+/)*(?=[^/\s]+/[^/\s])", "", text)


class Printable(str):
    """Text whose line ends are all ours. Any text that is made from it is a plain `str` again, and is escaped."""


def lines(parts: Iterable[str]) -> Printable:
    """A message of several lines, for the log, an error or `program.show`. No part can add a line."""
    return Printable("\n".join(map(printable, parts)))


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """A table's lines."""
    table = list(rows)
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def printable(text: str) -> str:
    """Whoever makes a file chooses its name, which must not break a line or steer a terminal."""
    if isinstance(text, Printable):
        return text
    return "".join(letter if _is_harmless(letter) else ascii(letter)[1:-1] for letter in text)


def _is_harmless(letter: str) -> bool:
    """Wide spaces and joiners are part of ordinary names in Chinese and Persian."""
    return letter.isprintable() or letter in "\t\u200c\u200d" or unicodedata.category(letter) == "Zs"
