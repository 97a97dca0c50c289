"""JSONL, and JSON that spreads over lines: arrays, and values one after another."""

import json
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any

from mlm_pretrain.formats.encodings import BAD, BAD_BYTES
from mlm_pretrain.formats.fields import ABSENT, Row, column_number, look_up
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.problems import MAX_RECORD, TOO_LARGE, Reject
from mlm_pretrain.formats.streams import CHUNK

# Not strict: scrapers leave raw tabs in strings. Numbers stay unconverted floats, so that no size of one is an error.
_DECODER = json.JSONDecoder(strict=False, parse_int=float)
_NEXT_VALUE = re.compile(r"(?=[^\s,])")
_AFTER_KEY = re.compile(r"(?=[^\s:])")
# Where to go on after an error. No string can hold these, since its quotes and line ends are escaped.
_NEXT_OBJECT = re.compile(r'(?:[,\[}]\s*+|\n[^\S\n]*+)(?=\{\s*")|\n(?=\[)')
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*\{")
_NEXT_STRING = re.compile(r'(?<!\\)"\s*,\s*(?=")|\n[^\S\n]*+(?=["\]])')


def rows(lines: Lines, fields: Sequence[str], named_jsonl: bool, reject: Reject) -> Iterator[Row]:
    """An object that has one of `fields` is a row, and no wrapper of rows."""
    if lines.place().offset or _is_line_by_line(lines.head, fields, named_jsonl):
        return _of_lines(lines, reject)
    return _Values(lines, fields, reject).rows()


def _is_line_by_line(head: str, fields: Sequence[str], named_jsonl: bool) -> bool:
    """Whether the file that starts with `head` has a value on each line. Its name is often wrong about that."""
    first, _, rest = head.lstrip().partition("\n")
    if re.match(r"\[ *[^\s\[{]", first) and (column_number(fields[0]) or re.match(r'\[ *".*", *\{.*\] *$', first)):
        return True
    if re.match(r'\[\s*(?:[{"\]]|\[\s*["\d])|\{\s*\n', head.lstrip()):
        return False
    try:
        row = _DECODER.decode(first)
    except (ValueError, RecursionError):
        return named_jsonl
    return bool(rest.strip()) or _rows_in(row, fields) == [row]


def _of_lines(lines: Lines, reject: Reject) -> Iterator[Row]:
    for line in lines.whole():
        if line is None:
            reject("too_large", lines.number, TOO_LARGE)
        elif not line.isspace():
            try:
                row, end = _DECODER.raw_decode(line := line.strip())
                if line[end:].lstrip() not in ("", ","):
                    raise json.JSONDecodeError("Extra data", line, end)
            except (ValueError, RecursionError) as error:
                reject("bad_json", lines.number, BAD_BYTES if BAD in line else _not_json(error))
            else:
                yield Row(lines.number, row)


class _Values:
    """An array's elements, or values that follow one another, one at a time. After a broken one comes the next row."""

    def __init__(self, lines: Lines, fields: Sequence[str], reject: Reject) -> None:
        self._lines, self._fields, self._reject, self._window = lines, fields, reject, _Window(lines)
        self._count = 0

    def rows(self, one_array: bool = False) -> Iterator[Row]:
        window = self._window
        in_array = of_strings = lost = False
        while character := window.skip_to(_NEXT_VALUE):
            if character == "]" or (character == "[" and not in_array):
                window.position += 1
                if one_array and character == "]" and not lost:
                    return
                in_array, lost = character == "[", False
                continue
            number, self._count = window.line(), self._count + 1
            of_strings = in_array and (character == '"' or (of_strings and character != "{"))
            try:
                value = window.parse()
            except (ValueError, RecursionError, OverflowError) as error:
                if window.ended and not self._lines.finished():
                    return
                if not isinstance(error, OverflowError):
                    self._reject_element("bad_json", number, _not_json(error))
                elif character == "{" and not (in_array or lost) and (yield from self._of_large_wrapper()):
                    continue
                else:
                    self._reject_element("too_large", number, TOO_LARGE)
                lost = not of_strings
                window.skip_to(_NEXT_STRING if of_strings else _NEXT_OBJECT)
                continue
            if lost and not (isinstance(value, dict) and _has_any(value, self._fields)):
                self._count -= 1  # It is a part of the broken element.
                window.skip_to(_NEXT_OBJECT)
                continue
            lost = False
            for row in [value] if in_array else _rows_in(value, self._fields):
                yield Row(number, row, ends_line=False, element=self._count)
        if in_array and not (lost or window.ended) and self._lines.finished():
            self._reject("bad_json", window.line(), "the array is never closed. Is the file cut short?")

    def _of_large_wrapper(self) -> Generator[Row, None, bool]:
        """The rows in the arrays of an object such as SQuAD's. Gives whether it had any, and was read to its end."""
        window, has_rows = self._window, False
        window.position += 1
        with suppress(ValueError, RecursionError, OverflowError):
            while (character := window.skip_to(_NEXT_VALUE)) == '"':
                key = window.parse()
                window.skip_to(_AFTER_KEY)
                if window.is_at(_ARRAY_OF_OBJECTS):
                    has_rows, self._count = True, 0
                    is_named = self._fields[0].casefold().startswith(f"{key}.".casefold())
                    for row in self.rows(one_array=True):
                        yield row._replace(fields={key: row.fields}) if is_named else row
                else:
                    window.parse()
            window.position += character == "}"
            return has_rows and character in "}"
        return False

    def _reject_element(self, reason: str, line: int, message: str) -> None:
        Row(line, element=self._count).reject(self._reject, reason, message)


def _rows_in(value: Any, fields: Sequence[str]) -> list[Any]:
    """The rows of a wrapper such as {"version": 1, "data": [...]}, or of what pandas writes. Else the value itself."""
    if not isinstance(value, dict):
        return [value]
    are_by_id = len(value) > 1 and all(isinstance(row, dict) and _has_any(row, fields) for row in value.values())
    if are_by_id and not _has_any(value, fields):
        return list(value.values())
    if value and all(isinstance(cells, dict) and "".join(cells).isdecimal() for cells in value.values()):
        return [{name: cells.get(key) for name, cells in value.items()} for key in next(iter(value.values()))]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [dict(zip(map(str, value["columns"]), cells, strict=False)) for cells in value["data"]]
    lists = [item for item in value.values() if isinstance(item, list) and item and _is_row(item[0])]
    return lists[0] if len(lists) == 1 and not _has_any(value, fields) else [value]


def _is_row(value: Any) -> bool:
    """An object, or spaCy's list of a text and an object."""
    return isinstance(value[-1] if value and isinstance(value, list) else value, dict)


def _has_any(value: dict[str, Any], fields: Sequence[str]) -> bool:
    return any(look_up(value, field) is not ABSENT for field in fields)


def _not_json(error: Exception) -> str:
    return f"it is not valid JSON ({getattr(error, 'msg', 'nested too deeply').removesuffix(' at')})."


class _Window:
    """The part of a file that `json` is parsing.

    Not ijson: it cannot go on after a broken element, ends at a NaN or a raw tab, and turns half a surrogate pair
    into "?" without a word.
    """

    def __init__(self, lines: Lines) -> None:
        self._lines = iter(lines)
        self._text = ""
        self.position = self._counted = 0
        self._line = 1
        self.ended = False

    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self.position)
        self._counted = self.position
        return self._line

    def parse(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self.position)
            except json.JSONDecodeError as error:
                if not error.msg.startswith("Unterminated") and error.pos < len(self._text) - 16:
                    raise
                if len(self._text) - self.position > MAX_RECORD:
                    raise OverflowError from None
                if not self._extend():
                    self.ended = True
                    raise
            else:
                if end - self.position > MAX_RECORD:
                    raise OverflowError
                self.position = end
                return value

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        if len(self._text) - self.position < 256:
            self._extend()
        return bool(pattern.match(self._text, self.position))

    def skip_to(self, pattern: re.Pattern[str]) -> str:
        """Go to the end of the next match, and give the character there. At the end of the file there is none."""
        while not (found := pattern.search(self._text, self.position)):
            self.position = max(self.position, len(self._text) - 256)
            if not self._extend():
                self.position = len(self._text)
                return ""
        self.position = found.end()
        return self._text[self.position : self.position + 1]

    def _extend(self) -> bool:
        """Drop what is parsed, and read as much again as is left, so that a long value is parsed only a few times."""
        self.line()
        parts = [self._text[self.position :]]
        wanted = max(CHUNK, min(len(parts[0]), MAX_RECORD - len(parts[0])))
        while wanted > 0 and (text := next(self._lines, None)):
            parts.append(text)
            wanted -= len(text)
        self._text, self.position, self._counted = "".join(parts), 0, 0
        return len(parts) > 1
