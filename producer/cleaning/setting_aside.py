"""Choose a small sample of new text, of a size that hardly grows with the corpus, and keep it out of every pass."""

import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator

from producer.cleaning.copies import Seen, digest
from producer.cleaning.held_out import HELD_OUT, is_within
from producer.reading.reader import KEPT, Passage
from producer.reading.sections import Section

SET_BYTES = 1 << 16  # Once it has this much, the sample gains as much again each time that the text grows e-fold.
_SCOPE, _LINES = ("set aside", -1), ("lines set aside", -1)  # Where the state lists the sample.
_SHORTEST_LINE = 48  # bytes
# A corpus of a few long documents would give far too much, or nothing. So a long one gives only its end.
_LONG_BYTES, _LEAST_PIECE = 4096, 1 / 16
_BREAKS = [re.compile(pattern) for pattern in (r"\n", r"[。！？]|[.!?]\s", r"\s")]

Stage = Callable[[Iterable[Passage]], Iterable[Passage]]


class Chooser:
    """`keep` gets the sample, all of which `is_fit`. The choice goes by digest, so later copies are set aside too."""

    def __init__(
        self, db: sqlite3.Connection, share: float, keep: Callable[[list[str]], None], is_fit: Callable[[str], bool]
    ) -> None:
        self._chosen, self._share, self._keep, self._is_fit = Seen(db, *_SCOPE), share, keep, is_fit
        self._lines = Seen(db, *_LINES)
        keys = db.execute("SELECT digest FROM seen WHERE source = ? AND pass = ?", _SCOPE)
        self._highest = max((key[8:] for (key,) in keys), default=b"")  # It spares most texts the query.

    def stage(self, read: int, count: Callable[[list[int]], None]) -> Stage:
        """For one pass. `read` bytes of new text have come before it, and `count` gets the sizes of more."""

        def set_aside(text: Iterable[Passage]) -> Iterator[Passage]:
            nonlocal read
            for passage in text:
                if passage.fate == KEPT and (size := _size(passage.section)):
                    if passage.is_new:
                        read, passage.notes[count] = read + size, size
                    self._choose(passage, _share_to_take(size), read)
                yield passage

        return set_aside

    def _choose(self, passage: Passage, piece: float, read: int) -> None:
        key = digest(passage.section.text)
        is_drawn = passage.is_new and is_within(key, min(self._share, SET_BYTES / read) / piece)
        if key[8:] <= self._highest and key in self._chosen:
            _take(passage, piece)
        elif is_drawn and self._is_fit(taken := piece_of(passage.section)):
            _take(passage, piece)
            self._chosen.unsaved.add(key)
            self._highest = max(self._highest, key[8:])
            passage.notes |= {self._chosen.save: key, self._save: taken}
            self._lines.unsaved.update(filter(None, map(_key_of_line, taken.split("\n"))))
        if passage.fate == KEPT and self._highest and "\n" in passage.section.body:
            self._take_lines(passage)

    def _save(self, texts: list[str]) -> None:
        self._lines.save([key for text in texts for line in text.split("\n") if (key := _key_of_line(line))])
        self._keep(texts)

    def _take_lines(self, passage: Passage) -> None:
        """A document that has grown or been edited is cut into other sections, which only their lines give away."""
        text, start, end = passage.section
        lines = text[start:end].split("\n")
        if len(kept := [one for one in lines if not (key := _key_of_line(one)) or key not in self._lines]) < len(lines):
            body = "\n".join(kept)
            passage.section = Section(text[:start] + body + text[end:], start, start + len(body))


def has_sample(db: sqlite3.Connection) -> bool:
    return db.execute("SELECT 1 FROM seen WHERE source = ? AND pass = ?", _SCOPE).fetchone() is not None


def _key_of_line(line: str) -> bytes | None:
    """A short line is in many texts by chance."""
    return digest(line.strip()) if len(line.strip().encode(errors="surrogatepass")) >= _SHORTEST_LINE else None


def piece_of(section: Section) -> str:
    """What is held out of it, if it is chosen."""
    return section.text[_cut(section, _share_to_take(_size(section))) : section.end].strip()


def _size(section: Section) -> int:
    return len(section.body.encode(errors="surrogatepass"))


def _share_to_take(size: int) -> float:
    return 1.0 if size <= _LONG_BYTES else max(_LONG_BYTES / 2 / size, _LEAST_PIECE)


def _cut(section: Section, piece: float) -> int:
    text, start, end = section
    length = round(piece * (end - start))
    breaks = (pattern.search(text, end - length, end - length // 2) for pattern in _BREAKS)
    return start if piece == 1 else next((found.end() for found in breaks if found), end - length)


def _take(passage: Passage, piece: float) -> None:
    if piece == 1:
        passage.fate = HELD_OUT
    else:
        cut = _cut(section := passage.section, piece)
        passage.section, passage.fate_of_piece = Section(section.text[:cut], section.start, cut), HELD_OUT
