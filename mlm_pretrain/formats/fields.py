"""Find the text in a row of structured data."""

from collections.abc import Iterable, Iterator
from typing import Any

from mlm_pretrain.formats.encodings import BAD
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.problems import Reject

ABSENT = object()


class _Several(list[Any]):
    """What a field's path finds by way of a list: a value for each element."""


def matching(names: Iterable[str], field: str) -> list[str]:
    """The names that mean `field`: itself, or failing that, itself in another letter case or with spaces around."""
    close = [name for name in names if name.strip().casefold() == field.casefold()]
    return [name for name in close if name == field] or close


def column_number(field: str) -> int:
    """The column, from 1, that `field` may count. 0 if it can only be a name."""
    return int(field) if field.isdecimal() and len(field) < 7 else 0


def no_such_field(names: Iterable[str], field: str) -> str:
    listed = list(names)
    problem = "several fields could be" if matching(listed, field) else "there is no field"
    shown = ", ".join(f"{name!r:.40}" for name in listed[:30]) or "none"
    return f"{problem} {field!r}. The fields are: {shown}. Name the one with the text in --text-field."


def look_up(row: Any, field: str) -> Any:
    if isinstance(row, dict):
        if field in row:
            return row[field]
        if len(names := matching(row, field)) == 1:
            return row[names[0]]
        outer, dot, inner = field.partition(".")
        return look_up(look_up(row, outer), inner) if dot else ABSENT
    if not isinstance(row, list):
        return ABSENT
    if 0 < (number := column_number(field)) <= len(row) and not isinstance(row[0], dict | list):
        return row[number - 1]
    found = _Several()
    for value in (look_up(element, field) for element in row):
        found += value if isinstance(value, _Several) else [value]
    return ABSENT if found and all(value is ABSENT for value in found) else found


def texts_of(row: Any, field: str, number: int, reject: Reject, lines: Lines | None = None) -> list[str]:
    """The texts of a row, or of a bare value. Where there is none, say why."""
    try:
        has_fields = isinstance(row, dict) or (isinstance(row, list) and (column_number(field) or _has_objects(row)))
        found = look_up(row, field) if has_fields else row
    except RecursionError:
        found = ABSENT
    if found is ABSENT:
        reject("no_text_field", number, no_such_field(_paths(row), field))
        return []
    if not isinstance(found, _Several):
        return [text] if (text := text_of(found, number, reject, lines)) else []
    if ABSENT in found:
        reject("no_text_field", number, f"an element of a list has no field {field!r}.")
    texts = (text_of(value, number, reject, lines) for value in found or [None] if value is not ABSENT)
    return list(filter(None, texts))


def text_of(value: Any, number: int, reject: Reject, lines: Lines | None = None) -> str | None:
    """A string, or a list of them as one text with each on its line."""
    if isinstance(value, list) and all(isinstance(part, str | None) for part in value):
        value = "\n".join(filter(None, value))
    if value is None or (isinstance(value, str) and (not value or value.isspace())):
        reject("empty_text", number, "the text is empty.")
    elif not isinstance(value, str):
        reject("not_text", number, f"found {value!r:.40} where text should be. Check --text-field.")
    elif not value.isascii() and not _is_unicode(value):
        cause = lines.bad_bytes if lines and BAD in value else "the text is not valid Unicode."
        reject("bad_bytes", number, cause)
    else:
        return (value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value).lstrip("\ufeff")
    return None


def _is_unicode(text: str) -> bool:
    try:
        return bool(text.encode())
    except UnicodeEncodeError:  # It has half of a surrogate pair.
        return False


def _has_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _paths(row: Any, depth: int = 4) -> Iterator[str]:
    """The fields of an object, or of the first in a list, as --text-field takes them."""
    if isinstance(row, list) and not _has_objects(row):
        yield from map(str, range(1, len(row) + 1))
        return
    for name, value in (row if isinstance(row, dict) else row[0]).items():
        if depth and value and (isinstance(value, dict) or _has_objects(value)):
            yield from (f"{name}.{inner}" for inner in _paths(value, depth - 1))
        else:
            yield name
