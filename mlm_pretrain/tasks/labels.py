"""A text's classes, however the file writes them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from mlm_pretrain.common import UserError
from mlm_pretrain.formats.columns import Columns, filled

PLACEHOLDERS = {"-1", "?", "-", "unknown", "none", "null", "nan", "n/a", "unlabeled", "unlabelled"}
_SEPARATORS = "#,;|+/ "
_WHOLE = re.compile(r"([-+]?\d+)\.0*")
_ON_OR_OFF = {"1": True, "true": True, "0": False, "false": False, "": False}
_MOST_FRACTIONS = 10  # Ratings may go by halves.


def spelling(label: Any) -> str:
    """pandas writes 1.0 in a column that once had a gap."""
    text = str(label).lower() if isinstance(label, bool) else " ".join(str(label).split())
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def key(label: Any) -> str:
    """What the spellings of one class share."""
    return spelling(label).casefold().replace(" ", "")


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """By key."""
    return {key(label): spelling(label) for label, _ in reversed(Counter(labels).most_common())}


def joined(columns: Columns, names: Sequence[str]) -> Sequence[Any]:
    """Each row's label. Several columns say with 0 and 1 which classes it has."""
    if len(names) == 1:
        return columns[names[0]]
    return [dict(zip(names, cells, strict=True)) for cells in zip(*(columns[name] for name in names), strict=True)]


def classes(values: Sequence[Any], separator: str | None, *, is_training: bool) -> list[tuple[str, ...]]:
    sizes = {len(value) if isinstance(value, list) else 0 for value in values}
    if len(sizes) == 1 and max(sizes) > 2 and all(key(flag) in ("0", "1") for flags in values for flag in flags):
        values = [dict(enumerate(flags)) for flags in values]
    rows = [_listed(value) for value in values]
    names = {label for row in rows for label in row}
    if separator is None and is_training and (mark := _likely_separator(names)):
        example = min(name for name in names if mark in name)
        raise UserError(
            f"a label such as {example!r} looks like several. If so, give --label-separator {mark!r}. "
            "If it is one class, give --label-separator none."
        )
    if sum(bool(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", name)) for name in names) > _MOST_FRACTIONS:
        raise UserError("its labels are measurements, and regression is not supported. Round them to a few classes.")
    if separator not in (None, "none"):
        rows = [[part.strip() for label in row for part in filled(label.split(separator))] for row in rows]
    return [tuple(label.removeprefix("__label__") for label in row) for row in rows]


def _listed(value: Any) -> list[str]:
    if isinstance(value, dict) and "choices" not in value:
        if unclear := [flag for flag in value.values() if key(flag or "") not in _ON_OR_OFF]:
            raise UserError(f"found {unclear[0]!r:.40} where 0 or 1 should say whether a text has a class.")
        return [str(name) for name, flag in value.items() if _ON_OR_OFF[key(flag or "")]]
    value = value["choices"] if isinstance(value, dict) else value
    listed = value if isinstance(value, list) else [value]
    return [label.strip() if isinstance(label, str) else spelling(label) for label in filled(listed)]


def _likely_separator(names: set[str]) -> str | None:
    """The parts of such a label are labels by themselves, or come again in other company."""
    for mark in _SEPARATORS:
        splits = [[*map(key, filled(name.split(mark)))] for name in {name.casefold() for name in names}]
        alone = {parts[0] for parts in splits if len(parts) == 1}
        several = [parts for parts in splits if len(parts) > 1]
        uses = Counter(part for parts in splits for part in parts)
        recur = mark in "#,;|" and 2 * sum(all(uses[part] > 1 for part in parts) for parts in several) > len(several)
        if recur or any(alone.issuperset(parts) for parts in several):
            return mark
    return None
