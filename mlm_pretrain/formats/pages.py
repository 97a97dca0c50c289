"""HTML, as the text that a browser shows.

Not html-text, which puts spaces into `un<i>do</i>` and flattens `<pre>`, nor inscriptis, which adds bullets.
"""

import re
from collections.abc import Iterator
from html.parser import HTMLParser

from mlm_pretrain.formats.encodings import BAD
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.problems import Reject
from mlm_pretrain.formats.streams import CHUNK


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


BLOCKS = _names(
    "address article aside blockquote body br button caption center dd details div dl dt fieldset figcaption figure "
    "footer form h1 h2 h3 h4 h5 h6 header hr legend li main nav ol option p pre section summary table title tr ul"
)
INLINE = _names("a abbr b big cite code em font i mark q s small span strong sub sup tt u")
_UNSEEN = _names("script style template noscript svg iframe")
_SPACES = re.compile(r"[ \t\n\f]+")
_LONGEST = 1 << 20  # characters of a page that make one document


def documents(lines: Lines, reject: Reject) -> Iterator[str]:
    """The text of each page. A file may have several, one after another."""
    parser = _Parser()
    parts: list[str] = []
    size = 0
    for line in lines:
        if BAD in line:  # The line may have a tag that is needed.
            reject("bad_bytes", lines.number, lines.bad_bytes)
        parts.append(line.replace(BAD, ""))
        if (size := size + len(line)) > max(CHUNK, len(parser.rawdata)):  # It scans what is unclosed anew.
            yield from parser.pages_in("".join(parts))
            parts, size = [], 0
    yield from parser.pages_in("".join(parts))
    if not lines.damage and lines.finished():
        yield from parser.pages_in("", is_last=True)


class _Parser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self._pages: list[str] = []
        self._blocks: list[str] = []
        self._words: list[str] = []
        self._size = self._unseen = self._preformatted = 0  # The last two count open elements.
        self._is_between_pages = False

    def pages_in(self, markup: str, is_last: bool = False) -> list[str]:
        self.feed(markup)
        if is_last:
            if not self.rawdata.startswith("<"):  # Else the file is cut short in a tag or a comment.
                self.close()
            self._end_page()
        pages, self._pages = self._pages, []
        return pages

    def handle_decl(self, decl: str) -> None:
        self._is_between_pages = True

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag == "html" and self._is_between_pages:  # What the last page left open must not hide this one.
            self._end_page()
            self._unseen = self._preformatted = 0
        self._is_between_pages = False
        self._at(tag)
        self._unseen += tag in _UNSEEN
        self._preformatted += tag == "pre"

    def handle_endtag(self, tag: str) -> None:
        self._at(tag)
        self._unseen -= self._unseen and tag in _UNSEEN
        self._preformatted -= self._preformatted and tag == "pre"
        self._is_between_pages = tag == "html"
        if tag == "html" and not self._unseen:
            self._end_page()

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            self._words.append(data)

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        """Browsers take `<![...>` for a comment, where this parser may fail an assertion."""
        return self.parse_bogus_comment(i)

    def _at(self, tag: str) -> None:
        if tag in BLOCKS:
            self._end_block()
            if self._size > _LONGEST:
                self._end_page()
        elif tag in ("td", "th"):
            self._words.append(" ")

    def _end_block(self) -> None:
        text, self._words = "".join(self._words), []
        text = text.strip("\n").rstrip() if self._preformatted else _SPACES.sub(" ", text).strip()
        if text:
            self._blocks.append(text)
            self._size += len(text)

    def _end_page(self) -> None:
        self._end_block()
        if self._blocks:
            self._pages.append("\n".join(self._blocks))
        self._blocks, self._size = [], 0
