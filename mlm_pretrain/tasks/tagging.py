"""A sentence's entities, from a tag for each word or from spans of characters, as IOB2 tags.

transformers' pipeline knows no other scheme, so every file is brought into that one.
"""

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mlm_pretrain.common import UserError, log
from mlm_pretrain.formats.examples import all_words
from mlm_pretrain.formats.tags import CHINESE, TAG, Span, are_tags, entities, spelled

WHAT_TAGS_ARE = "Entity F1 needs such tags as O, B-PER and I-PER. Of numbers, write their names in their place."

# Spans are not used to cut the words, since that would tell the model where entities are.
_WORD = re.compile(rf"(?:(?!{CHINESE.pattern})[^\W_]|[\u0300-\u036f\u0900-\u0dff])+|\S")
_STARTS, _ENDS = ("start", "start_offset", "start_idx", "begin"), ("end", "end_offset", "end_idx")
_TYPES, _MENTIONS = ("labels", "label", "type", "tag", "entity_group", "entity"), ("text", "mention", "word", "entity")

_Marked = tuple[int, int, str]  # a span, and its type


def words_in(text: str) -> tuple[Span, ...]:
    return tuple(word.span() for word in _WORD.finditer(text))


def has_spans(values: Sequence[Any]) -> bool:
    def has(value: Any) -> bool:
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return any(isinstance(part, dict | list | tuple) for part in parts) and "choices" not in value

    return any(map(has, values))


def is_tagged(texts: Sequence[Any], values: Sequence[Any]) -> bool:
    if has_spans(values):
        return True
    tags = all_words([_parts(value) for value in values])
    pairs = zip(texts, values, strict=True)
    fitting = sum(len(_parts(text)) == len(_parts(value)) for text, value in pairs) / len(values)
    are_lists = isinstance(texts[0], list) and isinstance(values[0], list) and fitting >= 0.5
    if (are_lists or (len(tags) > 2 * len(values) and fitting >= 0.9)) and not are_tags(tags):
        raise UserError(f"it has such tags as {tags[0]!r:.20}. {WHAT_TAGS_ARE}")
    return are_lists or (len(tags) > len(values) and are_tags(tags))


def _parts(value: Any) -> list[Any]:
    return value if isinstance(value, list) else re.split(r"[\x02 ]+", str(value or "").strip())


class Tagger:
    """For the rows of one file. A row that cannot be tagged raises ValueError."""

    def __init__(self, texts: Sequence[Any], values: Sequence[Any]) -> None:
        self._texts, self._values, self._has_spans = texts, values, has_spans(values)
        self._spans = self._overlapping = self._within_a_word = 0
        self._has_letters = any(TAG.fullmatch(tag) and len(tag) > 2 for tag in all_words([*map(_parts, values)]))

    def tagged(self, number: int) -> tuple[str, tuple[str, ...], tuple[Span, ...]]:
        """The sentence, and the tag and the place of each word."""
        text, value = self._texts[number], self._values[number]
        if not self._has_spans:
            text, places, spans = self._by_word(text, _parts(value))
        elif isinstance(text, str):
            places, spans = [*words_in(text)], list(_spans(text, value))
        else:
            raise ValueError("spans count the characters of a text, and it has none")
        words = [(start, end) for start, end in places if text[start:end].strip(" \t\xa0\u3000\u200b\ufeff")]
        tags, starts, ends = ["O"] * len(words), [start for start, _ in words], [end for _, end in words]
        for start, end, kind in sorted(set(spans), key=lambda span: (span[0] - span[1], span)):
            inside = range(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end))
            self._spans += 1
            self._within_a_word += bool(inside) and starts[inside[0]] < start
            if any(tags[place] != "O" for place in inside):
                self._overlapping += 1
                continue
            for place in inside:
                tags[place] = ("B" if place == inside[0] else "I") + (f"-{kind}" if kind else "")
        return text, tuple(tags), tuple(words)

    def check_spans(self, name: str) -> None:
        """Of all the rows that were tagged."""
        if 3 * self._within_a_word > self._spans > 5:
            raise UserError("many of its spans begin within a word. They must count characters, and not words.")
        if self._overlapping:
            log.warning("%s: %d spans overlap a longer one, and are left out", name, self._overlapping)

    def _by_word(self, text: Any, tags: list[Any]) -> tuple[str, list[Span], list[_Marked]]:
        words = all_words([_parts(text)])
        if len(words) != len(tags) and isinstance(text, str) and CHINESE.search(text):
            words = list(text)
        if len(words) != len(tags):
            raise ValueError(f"it has {len(words)} words and {len(tags)} tags")
        for word, tag in zip(words, tags, strict=True):
            if not (isinstance(tag, str) and tag) or (self._has_letters and not TAG.fullmatch(tag)):
                raise ValueError(f"{tag!r:.40}, beside {word!r:.40}, is not a tag such as O, B-PER or I-PER")
        sentence, places = spelled(words)
        return sentence, places, [(places[first][0], places[last][1], kind) for kind, first, last in entities(tags)]


def _spans(text: str, value: Any) -> Iterator[_Marked]:
    if isinstance(value, dict):  # CLUENER goes by type, and then by mention.
        value = [
            {"start": start, "end": end, "type": kind, "text": mention}
            for kind, mentions in value.items()
            for mention, places in dict(mentions).items()
            for start, end in places
        ]
    for span in value or ():
        mention = None
        if isinstance(span, dict):
            mention = _first(span, _MENTIONS) if span.keys() & _TYPES[:-1] else None
            span = _first(span, _STARTS), _first(span, _ENDS), _first(span, _TYPES)
        match span:
            case [int() | float() as start, int() | float() as end, str(kind) | [str(kind)]] if 0 <= start <= end:
                start, end = int(start), int(end)
            case _:
                raise ValueError(f"{span!r:.60} is not a span, which has a start, an end and a type")
        end += bool(mention) and text[start : end + 1] == mention != text[start:end]  # Some tools count the last.
        if not start < end <= len(text) or (isinstance(mention, str) and text[start:end].strip() != mention.strip()):
            raise ValueError(f"the characters {start} to {end} of its text are not its {kind!r:.40} entity")
        yield start, end, kind


def _first(span: dict[str, Any], names: Iterable[str]) -> Any:
    return next((span[name] for name in names if name in span), None)
