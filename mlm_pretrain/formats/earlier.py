"""How release e217e67 read a file. It is needed to find the place where a producer of that release stopped.

In an archive, a page or a long document, that place is a count of sections with their checksum. Only the same reading
arrives at the same count, so the file, or the archive's members up to that place, are read as they were then.
"""

import re
from collections.abc import Iterator
from html.parser import HTMLParser

from mlm_pretrain.config.produce import Format
from mlm_pretrain.formats import detection, encodings, spreadsheets
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.markup import BLOCKS
from mlm_pretrain.formats.problems import Unreadable
from mlm_pretrain.formats.rows import File

_UNSEEN = {"script", "style", "template", "noscript", "svg", "iframe"}
_SPACES = re.compile(r"[ \t\n\f]+")
_LONGEST = 1 << 20  # characters of a page that make one document


class EarlierFile(File):
    def stated_format(self) -> Format | None:
        if spreadsheets.is_spreadsheet(self.contents.head, self.name):
            raise Unreadable("binary_file", "it was left out when its archive was begun.")
        return detection.by_bytes(self.contents.head) or self.reading.format or detection.by_name(self.name)

    def apparent_format(self) -> Format | None:
        return detection.by_start(self.name, self.lines.head, self.reading.text_field)

    def detect_encoding(self, sample: bytes, named: str | None) -> str | None:
        """A Latin alphabet cost the lines that were not ASCII, and the encodings of other languages the file."""
        name = encodings.detect(sample, named) or ""
        if not named and name in ("cp932", "euc_jp", "cp949", "cp1251", "cp1253"):
            raise Unreadable("unknown_encoding", "it was left out when its archive was begun.")
        return name if named or name.startswith(("utf", "gb", "cp950")) else None

    def pages(self) -> Iterator[Row]:
        parser = _Parser()
        for line in self.lines:
            yield from (Row(0, text=page, ends_line=False) for page in parser.pages_in(line.replace(encodings.BAD, "")))
        if not self.lines.damage and self.finished():
            yield from (Row(0, text=page, ends_line=False) for page in parser.pages_in("", is_last=True))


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
