"""A list of words as people type it: `word [frequency] [tag]` on each line, or in a table's columns."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError
from mlm_pretrain.formats import encodings
from mlm_pretrain.formats.examples import as_text
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.loading import load, refuse_bad_rows
from mlm_pretrain.formats.rows import Reading
from mlm_pretrain.formats.tags import CHINESE

_HEADERS = ("word", "words", "term", "terms", "phrase", "token", "keyword", "词", "词语", "词条")
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060\xad\x1a]")
_COMMENT = re.compile(r"#+(\s|$)")
_BULLET = re.compile(r"^([-*•]|\d+[.)])\s+")
_QUOTED = re.compile(r"""^(?:"([^"]+)"|'([^']+)'|“([^”]+)”)$""")
_SEPARATORS = ",;\t，；、 "
# After a space, a tag is as short as jieba's are: "type 2 diabetes" has none.
_ENTRY = re.compile(
    r"(?P<word>.+?)(?:(?P<mark> *[\t,;] *| +)(?P<frequency>[0-9]{1,15})"
    r"(?P<tag> *[\t,;] *\w+| +(?:[a-z]{1,2}|eng|nrt|nrfg|[A-Z]{3,4}))?)?"
)
_TAG_AFTER_CHINESE = re.compile(rf"(\S*{CHINESE.pattern}\S*?)(?:[\t,; ]+([0-9]{{1,15}}))?[\t,; ]+[a-z]+")
_SEVERAL = re.compile(r"[;\t，；、\0-\x08]|,(?![\w']{1,3}[-,])")  # but not 1,25-dihydroxyvitamin
_LONGEST = 100  # characters


def read_words(path: Path, flag: str, encoding: str | None = None) -> dict[str, int | None]:
    """Each word or phrase, with its frequency if it has one."""
    reading = Reading(document="line", text_field=_HEADERS[0], encoding=encodings.checked(encoding))
    words: dict[str, int | None] = {}
    try:
        parts = load(path, reading, lambda _: "text", _HEADERS)
    except UserError as error:
        raise UserError(f"{flag} {error}") from None
    for part in parts:
        refuse_bad_rows(part.name, part.bad)
        lines = {(row.line, row.element): line for row in part.rows if (line := _line(row))}
        has_counts = 2 * sum(bool(_entry(line, True)[1]) for line in lines.values()) >= len(lines)
        for place, ((number, _), line) in enumerate(lines.items()):
            if place == 0 and re.match(rf"(?i)({'|'.join(_HEADERS)})[\t,;]\D+$", line):
                continue
            word, frequency = _entry(line, has_counts)
            if _SEVERAL.search(word) or len(word) > _LONGEST:
                raise UserError(
                    f"{part.name}, line {number} is not one word or phrase: {line[:60]!r}. Give {flag} one a line."
                )
            words[" ".join(word.split())] = frequency
    if not words:
        raise UserError(f"{path} has no words. Write one on each line.")
    return words


def _line(row: Row) -> str:
    fields: Any = row.fields if row.text is None else row.text
    if isinstance(fields, dict):  # A table's other columns say nothing of the word.
        cells = [cell for name, cell in fields.items() if name.casefold() in _HEADERS] or [*fields.values()]
        counts = [cell for cell in map(as_text, fields.values()) if cell.removesuffix(".0").isdecimal()]
        fields = (
            f'"{as_text(cells[0])}"\t{counts[-1].removesuffix(".0") if counts else ""}' if as_text(cells[0]) else ""
        )
    line = unicodedata.normalize("NFC", _INVISIBLE.sub("", as_text(fields)))
    return "" if _COMMENT.match(line) else _BULLET.sub("", line).strip(_SEPARATORS)


def _entry(line: str, has_counts: bool) -> tuple[str, int | None]:
    """In a list without frequencies, the small number of "interleukin 6" is part of the phrase."""
    entry = _ENTRY.fullmatch(line)
    assert entry
    word, frequency = entry["word"], entry["frequency"]
    if chinese := _TAG_AFTER_CHINESE.fullmatch(line):
        word, frequency = chinese.groups()
    elif frequency and len(frequency) < 3 and not (has_counts or entry["mark"].strip(" ") or CHINESE.search(word)):
        word, frequency = line, None
    return _QUOTED.sub(r"\1\2\3", word), int(frequency) if frequency else None
