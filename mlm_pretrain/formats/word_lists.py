"""A list of words as people type it: `word [frequency] [tag]` on each line, or in a table's columns."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError
from mlm_pretrain.formats import encodings
from mlm_pretrain.formats.columns import mostly, plain
from mlm_pretrain.formats.examples import as_text
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.loading import load, refuse_bad_rows
from mlm_pretrain.formats.rows import Reading
from mlm_pretrain.formats.tags import CHINESE

_HEADERS = ("word", "words", "term", "terms", "phrase", "token", "keyword", "text", "词", "词语", "词条")
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060\xad\x1a]")
_COMMENT = re.compile(r"#+(\s|$)")
_BULLET = re.compile(r"^([-*•]|\d+[.)])\s+")
_QUOTED = re.compile(r"""^(?:"([^"]+)"|'([^']+)'|“([^”]+)”)$""")
_SEPARATORS = ",;\t，；、 "
# After a space, a tag is as short as jieba's are, or in capitals: "type 2 diabetes" has none.
_TAG = r" *[\t,;] *\w+| +(?:[A-Za-z]{1,2}|[A-Z]{3,7}|eng|nrt|nrfg|noun|verb|adj|adv)"
_COUNTED = re.compile(rf"(.+?)( *[\t,;] *| +)([0-9]{{1,15}})(?:{_TAG})?")
_TAG_AFTER_CHINESE = re.compile(rf"(\S*{CHINESE.pattern}\S*?)(?:[\t,; ]+([0-9]{{1,15}}))?[\t,; ]+[a-z]+( \d.*)?")
_SEVERAL = re.compile(r"[;\t，；、\0-\x08]|,(?![\w']{1,3}[-,])")  # but not 1,25-dihydroxyvitamin
_COUNT = re.compile(r"([0-9]+)(\.0)?")
_LONGEST = 100  # characters


def read_words(path: Path, flag: str, encoding: str | None = None) -> dict[str, int | None]:
    """Each word or phrase, with its frequency if it has one."""
    reading = Reading(document="line", text_field=_HEADERS[0], encoding=encodings.checked(encoding))
    words: dict[str, int | None] = {}
    try:
        parts = load(path, reading, None, _HEADERS)
    except UserError as error:
        raise UserError(f"{flag} {error}") from None
    for part in parts:
        refuse_bad_rows(part.name, part.bad)
        lines = [(row.line, line) for row in part.rows for line in map(_tidied, _lines(row)) if line]
        has_counts = mostly(lines, lambda numbered: _COUNTED.fullmatch(numbered[1]), 0.5)
        for place, (number, line) in enumerate(lines):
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


def _lines(row: Row) -> list[str]:
    """A row of a table or of JSON, as it would be typed. Other columns say nothing of the word."""
    fields: Any = row.fields if row.text is None else row.text
    if isinstance(fields, dict) and fields and all(isinstance(count, float) for count in fields.values()):
        return [f'"{word}"\t{count:.0f}' for word, count in fields.items()]
    if isinstance(fields, dict):
        names = [*fields]
        first = next((place for place, name in enumerate(names) if plain(name) in _HEADERS), 0)
        fields = [fields[name] for name in names[first:]]
    cells = [as_text(cell) for cell in fields] if isinstance(fields, list) else [as_text(fields)]
    if len(cells) < 2:
        return cells
    word, *others = cells[1:] if _COUNT.fullmatch(cells[0]) else cells  # A number before the word is an id.
    count = next((found[1] for found in map(_COUNT.fullmatch, others) if found), "")
    return [f'"{word}"\t{count}'] if word else []


def _tidied(line: str) -> str:
    line = unicodedata.normalize("NFC", _INVISIBLE.sub("", line)).strip()
    return "" if _COMMENT.match(line) else _BULLET.sub("", line).strip(_SEPARATORS)


def _entry(line: str, has_counts: bool) -> tuple[str, int | None]:
    """In a list without frequencies, the small number of "interleukin 6" is part of the phrase."""
    word, frequency = line, None
    if chinese := _TAG_AFTER_CHINESE.fullmatch(line):
        word, frequency = chinese.group(1, 2)
    elif (entry := _COUNTED.fullmatch(line)) and (
        has_counts or len(entry[3]) > 2 or entry[2].strip(" ") or CHINESE.search(entry[1])
    ):
        word, frequency = entry.group(1, 3)
    return _QUOTED.sub(r"\1\2\3", word), int(frequency) if frequency else None
