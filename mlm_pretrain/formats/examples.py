"""The columns of a labelled file, as the tools export them, and which of them hold the texts."""

import ast
import json
import operator
import re
from collections.abc import Collection, Sequence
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
from mlm_pretrain.formats.fields import ABSENT, Row, look_up
from mlm_pretrain.formats.loading import some
from mlm_pretrain.formats.tags import ERNIE_SPACE, are_tags, spelled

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
            fields = {name: cell for name, cell in data.items() if plain(name) not in LABEL_NAMES}  # not its answer
            done = (one for one in annotations if isinstance(one, dict) and not one.get("was_cancelled"))
            for result in next(done, {}).get("result") or ():
                if answer := result.get("value"):
                    name = result.get("from_name", "label")
                    known = fields[name] if isinstance(fields.get(name), list) else []
                    fields[name] = [*known, *answer.get("choices", [answer.get("rating", answer)])]
            return fields
    return value if isinstance(value, dict) else {"text": value}


def _unquoted(values: list[Any]) -> list[Any]:
    """In CSV, pandas and Label Studio write a list or an object as its text."""
    are_lists = mostly(filled(values), lambda value: isinstance(value, str) and value.startswith("["))
    openings = ("[",) if are_lists else ('{"', "{'")
    try:
        return [_literal(value) if isinstance(value, str) and value.startswith(openings) else value for value in values]
    except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return values


def _literal(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return ast.literal_eval(_ITEM.sub(lambda item: item[1] + "," * bool(item[2]), text))  # NumPy prints no commas.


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


def choose_texts(columns: Columns, labels: Collection[str] = ()) -> list[str]:
    """One column, or the two of a pair. None, if there is no text. Where several could be it, this asks."""
    words = word_columns(columns)
    if len(words) > 1 or (words and not text_columns(columns)):
        as_usual = [name for name in words if plain(name) in TEXT_NAMES]
        return (as_usual or [name for name in words if not are_tags(all_words(columns[name]))])[:1]
    by_name = {plain(name): name for name in columns if name not in labels and is_text(columns[name])}
    phrases = [name for name in by_name.values() if has_phrases(columns[name])]
    if pair := _numbered_pair(by_name, phrases):
        return pair
    # The first text of a pair often repeats as a label does, and without a header only that label tells.
    has_two_that_repeat = sum(repeats(values) and len({*map(str, values)}) > 1 for values in columns.values()) > 1
    halves = [name for name in phrases if plain(name) in _OF_PAIRS or (name.isdecimal() and has_two_that_repeat)]
    likely = text_columns(columns) + halves
    found = [name for name in by_name.values() if name in likely] or [
        name for usual, name in by_name.items() if usual not in LABEL_NAMES and not repeats(columns[name])
    ]
    if len(found) == 2 and all(plain(name) in _OF_PAIRS for name in found):
        return sorted(found, key=lambda name: _OF_PAIRS.index(plain(name)))
    if len(found) > 1:
        both = ",".join(found[:2])
        raise UserError(f"any of {some(found)} could be the text. Give --text-field one, or a pair such as {both!r}.")
    return found


def _numbered_pair(by_name: dict[str, str], phrases: list[str]) -> list[str]:
    """`q1` and `q2` may be one, but `v1` and `v2` may be a label and its text."""
    for second in filter(None, map(_SECOND.fullmatch, by_name)):
        stem, mark, is_numbered = second.group(1, 2, 3)
        first = by_name.get(stem + mark + ("1" if is_numbered else "a")) or by_name.get(stem)
        pair = [first or "", by_name[second[0]]]
        if first and stem not in LABEL_NAMES and (stem in TEXT_NAMES or set(pair) <= set(phrases)):
            return pair
    return []


def as_text(value: Any) -> str:
    """Of a cell, which may hold words."""
    if isinstance(value, str) and ERNIE_SPACE in value:
        value = value.split(ERNIE_SPACE)
    return (spelled(all_words([value]))[0] if isinstance(value, list) else "".join(map(str, filled([value])))).strip()
