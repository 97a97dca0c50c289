"""Numbers and names, for people."""

import itertools
import re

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
    """A ruined model's losses and perplexities have any number of digits."""
    return f"{value:,.{decimals}f}" if abs(value) < 1e6 else f"{value:.2e}"


def short_paths(text: str) -> str:
    """Each absolute path keeps its last two parts. The rest fills a legend, and tells a card's readers too much."""
    return re.sub(r"(?<!\S)/(?:[^/\s]+/)*(?=[^/\s]+/[^/\s])", "", text)


def printable(text: str) -> str:
    """Whoever makes a shard chooses its name, which must not break a line or steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
