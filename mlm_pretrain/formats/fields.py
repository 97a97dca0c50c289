"""A row, and how to find a field's text in it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from mlm_pretrain.formats.encodings import BAD, BAD_BYTES
from mlm_pretrain.formats.problems import MAX_RECORD, TOO_LARGE, Reject
from mlm_pretrain.formats.tags import CHINESE, ERNIE_SPACE, spelled

ABSENT = object()


class Row(NamedTuple):
    """What every format is read as."""

    line: int  # or its number, in a format without lines
    fields: Any = None  # A JSON value, or a table's cells by their columns' names. A column without one has its number.
    text: Iterable[str] | None = None  # Where the format itself says what the text is. A long one comes in pieces.
    ends_line: bool = True  # The file is read up to its end and no further, so a later reading can begin there.
    element: int = 0  # its number in a JSON array, which is often all on one line

    def about(self, message: str) -> str:
        return f"element {self.element}: {message}" if self.element else message

    def reject(self, reject: Reject, reason: str, message: str) -> None:
        reject(reason, self.line, self.about(message))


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


def texts_of(row: Row, field: str, reject: Reject) -> list[str]:
    """The texts of a row, or of a bare value. Where there is none, say why."""
    value = row.fields
    try:
        if isinstance(value, dict) or (isinstance(value, list) and (column_number(field) or _has_objects(value))):
            value = look_up(value, field)
    except RecursionError:
        value = ABSENT
    if value is ABSENT:
        row.reject(reject, "no_text_field", no_such_field(_paths(row.fields), field))
        return []
    if not isinstance(value, _Several):
        return [text] if (text := _text_of(value, row, reject)) else []
    if ABSENT in value:
        row.reject(reject, "no_text_field", f"an element of a list has no field {field!r}.")
    return [text for one in value or [None] if one is not ABSENT and (text := _text_of(one, row, reject))]


def _text_of(value: Any, row: Row, reject: Reject) -> str | None:
    """A string, or a list of them as one text with each on its line."""
    if isinstance(value, list) and all(isinstance(part, str | None) for part in value):
        value = "\n".join(filter(None, value))
    if value is None or (isinstance(value, str) and (not value or value.isspace())):
        row.reject(reject, "empty_text", "the text is empty.")
    elif not isinstance(value, str):
        row.reject(reject, "not_text", f"found {value!r:.40} where text should be. Check --text-field.")
    elif len(value) > MAX_RECORD:
        row.reject(reject, "too_large", TOO_LARGE)
    elif not value.isascii() and not is_unicode(value):
        row.reject(reject, "bad_bytes", BAD_BYTES if BAD in value else "the text has half of a surrogate pair.")
    elif ERNIE_SPACE in value and " " not in value and CHINESE.search(value):  # In prose, it is a PDF's hyphen.
        return spelled(value.split(ERNIE_SPACE))[0]
    else:
        return (value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value).lstrip("\ufeff")
    return None


def is_unicode(text: str) -> bool:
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
