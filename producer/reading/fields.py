"""Find the text in a row of structured data."""

import re
from collections.abc import Iterable
from typing import Any

from producer.reading.encodings import BAD
from producer.reading.lines import Lines
from producer.reading.problems import Reject

ABSENT = object()
_SURROGATE = re.compile("[\ud800-\udfff]")


def matching(names: Iterable[str], field: str) -> list[str]:
    """The names that mean `field`: itself, or failing that, itself in another letter case or with spaces around."""
    close = [name for name in names if name.strip().casefold() == field.casefold()]
    return [name for name in close if name == field] or close


def no_such_field(names: Iterable[str], field: str) -> str:
    listed = list(names)
    problem = "several fields could be" if matching(listed, field) else "there is no field"
    shown = ", ".join(f"{name!r:.40}" for name in listed[:30]) or "none"
    return f"{problem} {field!r}. The fields are: {shown}. Name the one with the text in --text-field."


def look_up(row: dict[str, Any], field: str) -> Any:
    if field in row:
        return row[field]
    if len(names := matching(row, field)) == 1:
        return row[names[0]]
    outer, dot, inner = field.partition(".")
    parent = look_up(row, outer) if dot else None
    return look_up(parent, inner) if isinstance(parent, dict) else ABSENT


def text_of(row: Any, field: str, number: int, reject: Reject, lines: Lines | None = None) -> str | None:
    """The text of a row, or of a bare value. If there is none, say why."""
    value = look_up(row, field) if isinstance(row, dict) else row
    if value is ABSENT:
        reject("no_text_field", number, no_such_field(row, field))
    elif value is None or (isinstance(value, str) and (not value or value.isspace())):
        reject("empty_text", number, "the text is empty.")
    elif not isinstance(value, str):
        reject("not_text", number, f"found {value!r:.40} where text should be. Check --text-field.")
    elif not value.isascii() and _SURROGATE.search(value):
        cause = lines.bad_bytes if lines and BAD in value else "the text is not valid Unicode."
        reject("bad_bytes", number, cause)
    else:
        return value.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
    return None
