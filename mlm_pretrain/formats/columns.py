"""What a column holds, by its name and by its values."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
Columns = Mapping[str, Sequence[Any]]

TEXT_NAMES = (
    *("text", "sentence", "content", "review", "utterance", "query", "question", "message", "tweet", "comment", "body"),
    *("text_a", "sentence1", "premise", "tokens", "words", "word", "token", "文本", "内容", "正文", "评论"),
)
LABEL_NAMES = (
    *("label", "labels", "ner_tags", "tags", "tag", "entities", "spans", "gold_label"),
    *("category", "class", "intent", "target", "sentiment", "topic", "标签", "类别"),
)
USUAL_NAMES = TEXT_NAMES + LABEL_NAMES
NAME = re.compile(r"[^\W\d][\w.#:-]{0,29}( [\w#]+)?")  # of a column
NUMBER = re.compile(r"[-+]?\d[\d.,:/-]*")  # or a date
_WORDS = re.compile(r"\w\W? \W?[^\W\d_]|[^\W\d_] \w|[\u0e00-\u0eff]{4}|[\u3040-\u9fff].?[\u3040-\u9fff]")
_ID = re.compile(r"(?=[!-~]*[\d/@])[!-~]+|[\W\d_]*|\d{4}-\d\d-\d\d.{0,30}")  # a key, an address, a number or a time


def mostly(items: Sequence[Item], holds: Callable[[Item], object], share: float = 0.9) -> bool:
    """It gives up early, as it must for nearly every file."""
    allowed = round(len(items) * (1 - share), 6)
    return bool(items) and all(holds(item) or (allowed := allowed - 1) >= 0 for item in items)


def sample_of(head: str, most: int = 100) -> list[str]:
    """The first lines that are not blank."""
    lines = head.split("\n", most)
    is_cut = len(lines) > most or (len(lines) > 1 and len(head) > 1 << 14)
    return [line for line in (lines[:-1] if is_cut else lines) if line.strip()]


def plain(name: str) -> str:
    return name.strip().casefold()


def columns_of(rows: Iterable[Any]) -> dict[str, list[Any]]:
    """Each field's values. A row that lacks one has None there."""
    objects = [row if isinstance(row, dict) else {} for row in rows]
    return {name: [row.get(name) for row in objects] for name in dict.fromkeys(key for row in objects for key in row)}


def filled(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if value is not None and value == value and str(value).strip()]  # NaN is not.


def is_text(values: Sequence[Any]) -> bool:
    """Words of any kind, and not numbers, ids or addresses."""
    return mostly(filled(values), lambda value: isinstance(value, str) and not _ID.fullmatch(value.strip()), 0.3)


def has_phrases(values: Sequence[Any]) -> bool:
    return is_text(values) and mostly(values, lambda value: isinstance(value, str) and _WORDS.search(value), 0.5)


def is_prose(values: Sequence[Any]) -> bool:
    """Phrases in nearly every row, which do not repeat as labels do."""
    texts = [value for value in filled(values) if isinstance(value, str)]
    are_phrases = len(texts) >= 0.8 * len(values) and has_phrases(texts)
    return are_phrases and (len(set(texts)) > 0.7 * len(texts) or sum(map(len, texts)) > 30 * len(texts))


def repeats(values: Sequence[Any]) -> bool:
    return len(set(map(str, present := filled(values)))) <= 0.8 * len(present)


def text_columns(columns: Columns) -> list[str]:
    """Those that could hold the text: phrases that do not go by a label's name, or else words under a text's name."""
    usual = [name for name, values in columns.items() if plain(name) in TEXT_NAMES and is_text(values)]
    sure = {name for name in usual if plain(name) == "text" or has_phrases(columns[name])}
    of_labels = set(LABEL_NAMES) - ({"target"} if "label" in map(plain, columns) else set())  # as in source and target
    return [
        name for name in columns if name in sure or (plain(name) not in of_labels and is_prose(columns[name]))
    ] or usual
