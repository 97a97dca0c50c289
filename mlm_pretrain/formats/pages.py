"""HTML, as its title and its main text."""

import re
from collections.abc import Iterator

from mlm_pretrain.formats.encodings import BAD, BAD_BYTES
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.problems import Reject

_NEXT_PAGE = re.compile(r"(?i)^(?=<!doctype html)|(?:(?<=</html>)|^)(?=<(?:html[\s>]|!doctype html))")
_LONGEST = 1 << 22  # characters of markup that are parsed at once
_LONE_CHARACTER = re.compile("(?<![^>])[\u0800-\ud7ff\uf900-\uffff](?![^<])")
_JOINER = "\u2060"
_NOT_CONTENT = "rt, rp, nav, footer, dialog, body > header, .sr-only, .visually-hidden, .screen-reader-text"


def rows(lines: Lines, reject: Reject) -> Iterator[Row]:
    """A file may have several pages, one after another."""
    parts: list[str] = []
    size = 0
    for line in lines:
        if BAD in line:  # The line may have a tag that is needed, so only those bytes go.
            reject("bad_bytes", lines.number, BAD_BYTES)
        *ends, rest = _NEXT_PAGE.split(line.replace(BAD, ""))
        for end in ends or [""] * (size > _LONGEST):
            yield Row(lines.number, text=main_text("".join([*parts, end])), ends_line=False)
            parts, size = [], 0
        parts.append(rest)
        size += len(rest)
    if not lines.damage and lines.finished():
        yield Row(lines.number, text=main_text("".join(parts)), ends_line=False)


def main_text(page: str) -> str:
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.html import HTMLTree

    tree = HTMLTree.parse(page)
    if not (body := tree.body):
        return ""
    for element in reversed(list(body.query_selector_all(_NOT_CONTENT))):
        element.remove()
    # resiliparse drops a whole <ruby>, takes a character alone between two tags for an icon, and takes any list near
    # the top of the tree for a menu.
    markup = _LONE_CHARACTER.sub(rf"\g<0>{_JOINER}", re.sub(r"</?ruby\b[^>]*>", "", body.inner_html))
    text = extract_plain_text(f"<div><div><div>{markup}", main_content=True, list_bullets=False, alt_texts=False)
    lines = [line.replace("\t\t", " ").rstrip() for line in text.replace(_JOINER, "").split("\n") if line.strip()]
    title = " ".join((tree.title or "").split())
    return "\n".join([title, *lines] if title and [title] != lines[:1] else lines)
