"""The columns of a labelled file, as the tools export them, and which of them hold the texts."""

import ast
import json
import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mlm_pretrain.common import UserError
from mlm_pretrain.formats.columns import (
    LABEL_NAMES,
    TEXT_NAMES,
    Columns,
    columns_of,
    filled,
    has_phrases,
    is_text,
    mostly,
    plain,
    repeats,
    text_columns,
)
from mlm_pretrain.formats.conll import are_tags
from mlm_pretrain.formats.fields import ABSENT, Row, column_number, look_up, matching
from mlm_pretrain.formats.loading import some
from mlm_pretrain.formats.tags import ERNIE_SPACE, spelled

_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)(\s+(?=['"\d]))?""")
_SECOND = re.compile(r"(.+?)([_ ]?)(?:(2)|(?<=[_ ])(b)|pair)")  # as in sentence2, text_b and text_pair
# Two of these are a pair, whose texts come in this order.
_OF_PAIRS = (
    *("premise", "question", "query", "claim", "context", "text", "sentence"),
    *("passage", "paragraph", "document", "evidence", "answer", "response", "hypothesis"),
)


def table_of(rows: Sequence[Row], nested: Sequence[str] = ()) -> dict[str, list[Any]]:
    """Each field's values, and those of the `nested` paths that lead somewhere."""
    columns = columns_of(_flat(row.fields) for row in rows)
    for path in nested:
        values = [look_up(row.fields, path) for row in rows]
        if "." in path and any(value is not ABSENT for value in values):
            columns[path] = [None if value is ABSENT else value for value in values]
    return {name: _unquoted(values) for name, values in columns.items()}


def _flat(value: Any) -> dict[str, Any]:
    match value:
        case [str(text), dict(annotations)]:  # spaCy
            return {"text": text, **annotations}
        case list():
            return {str(number): cell for number, cell in enumerate(value, 1)}
        case {"data": dict(data), "annotations": list(annotations)}:  # Label Studio
            fields = dict(data)
            for result in next((one.get("result", []) for one in annotations if not one.get("was_cancelled")), []):
                if answer := result.get("value"):
                    name = result.get("from_name", "label")
                    known = fields[name] if isinstance(fields.get(name), list) else []
                    fields[name] = [*known, *answer.get("choices", [answer.get("rating", answer)])]
            return fields
    return value if isinstance(value, dict) else {"text": value}


def _unquoted(values: list[Any]) -> list[Any]:
    """In CSV, pandas and Label Studio write a list or an object as its text."""
    are_literals = [isinstance(value, str) and value.startswith(("[", '{"', "{'")) for value in values]
    if not any(are_literals):
        return values
    try:
        return [_literal(value) if is_one else value for value, is_one in zip(values, are_literals, strict=True)]
    except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return values


def _literal(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return ast.literal_eval(_ITEM.sub(lambda item: item[1] + "," * bool(item[2]), text))  # NumPy prints no commas.


def named(columns: Columns, given: str, flag: str) -> list[str]:
    """The columns that a flag names or counts from 1: one, or several with commas between them."""
    names = []
    for one in [given] if matching(columns, given) else map(str.strip, given.split(",")):
        if found := matching(columns, one) or [name for n, name in enumerate(columns, 1) if n == column_number(one)]:
            names.append(found[0])
        else:
            raise UserError(f"it has no field {one!r}. Give {flag} one of {some([*columns])}.")
    return names


def word_columns(columns: Columns) -> list[str]:
    """The columns that have something for each word of a sentence, if there are several such."""
    sizes = {name: [*map(_size, values)] for name, values in columns.items() if mostly(values, _size, 0.7)}
    longest = max(sizes.values(), key=sum, default=[])
    found = [name for name in sizes if 2 * sum(map(operator.eq, sizes[name], longest)) >= len(longest)]
    return found if len(found) > 1 or set(map(plain, found)) & set(TEXT_NAMES) else []


def _size(value: Any) -> int:
    return len(value) if isinstance(value, list) and not any(isinstance(one, dict | list) for one in value) else 0


def all_words(values: Sequence[Any]) -> list[str]:
    return [str(word) for value in values if isinstance(value, list) for word in value]


def choose_texts(columns: Columns, given: str | None) -> list[str]:
    """One column, or the two of a pair. None, if there is no text. Where several could be it, this asks."""
    if given:
        return named(columns, given, "--text-field")
    words = word_columns(columns)
    if len(words) > 1 or (words and not text_columns(columns)):
        as_usual = [name for name in words if plain(name) in TEXT_NAMES]
        return (as_usual or [name for name in words if not are_tags(all_words(columns[name]))])[:1]
    by_name = {plain(name): name for name in columns if is_text(columns[name])}
    for name in by_name:
        if second := _SECOND.fullmatch(name):
            first = second[1] + second[2] + ("1" if second[3] else "a")
            if pair := [by_name[one] for one in (first, second[1]) if one in by_name and one not in LABEL_NAMES]:
                return [pair[0], by_name[name]]
    of_pairs = [name for usual, name in by_name.items() if usual in _OF_PAIRS and has_phrases(columns[name])]
    found = [*dict.fromkeys(text_columns(columns) + of_pairs)] or [
        name for usual, name in by_name.items() if usual not in LABEL_NAMES and not repeats(columns[name])
    ]
    if len(found) == 2 and all(plain(name) in _OF_PAIRS for name in found):
        return sorted(found, key=lambda name: _OF_PAIRS.index(plain(name)))
    if len(found) > 1:
        both = ",".join(found[:2])
        raise UserError(f"any of {some(found)} could be the text. Give --text-field one, or a pair such as {both!r}.")
    return found


def as_text(value: Any) -> str:
    """Of a cell, which may hold words."""
    if isinstance(value, str) and ERNIE_SPACE in value:
        value = value.split(ERNIE_SPACE)
    return (spelled(all_words([value]))[0] if isinstance(value, list) else "".join(map(str, filled([value])))).strip()
