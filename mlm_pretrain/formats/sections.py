"""Cut a long document into sections, so that no later stage holds more than a little of it."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

SECTION = 1 << 15  # characters
# Longer than any token, and than the longest word that WordPiece takes. A section is tokenized together with this
# much of its neighbours, and keeps the tokens that start inside it, so the ids are those of the whole document.
CONTEXT = 256

_CUTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (r".*(?:[。！？][”’」』）]*|[.!?][\"”’)]*(?=\s))", r".*\S(?=\n)", r".*\S(?=\s)", r".*[，；、]")
]


class Section(NamedTuple):
    """`text[start:end]` is the section, and the rest of `text` its context. Most documents are one section."""

    text: str
    start: int
    end: int

    @property
    def body(self) -> str:
        return self.text[self.start : self.end]

    @property
    def is_last(self) -> bool:
        return self.end == len(self.text)


def sections(document: str | Iterable[str]) -> Iterable[Section]:
    """Cut a text, without the white space around it. The cuts do not depend on the fragments that it comes in."""
    if not isinstance(document, str):
        return _sections(document)
    if len(document) > SECTION:
        return _sections([document])
    text = document.strip()
    return [Section(text, 0, len(text))] if text else []


def _sections(fragments: Iterable[str]) -> Iterator[Section]:
    parts: list[str] = []
    size = start = 0
    for fragment in fragments:
        parts.append(fragment if size else fragment.lstrip())
        size += len(parts[-1])
        if size - start > SECTION + CONTEXT:
            text = "".join(parts)
            while size - start > SECTION + CONTEXT:
                end, left = cut_between(text, start + SECTION // 2, start + SECTION), max(0, start - CONTEXT)
                yield Section(text[left : end + CONTEXT], start - left, end - left)
                start = end
            parts, start = [text[start - CONTEXT :]], CONTEXT
            size = len(parts[0])
    if size:
        text = "".join(parts).rstrip()
        yield Section(text, min(start, len(text)), len(text))


def cut_between(text: str, first: int, last: int) -> int:
    """The latest end of a sentence there, or else of a line, a word or a clause."""
    for pattern in _CUTS:
        if found := pattern.match(text, first, last):
            return found.end()
    return last
