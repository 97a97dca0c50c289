"""Lines that carry their labels: fastText's `__label__`, a class's number, and `word/tag`."""

import re
from collections.abc import Iterator

from mlm_pretrain.formats.columns import mostly, sample_of
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.plain import without_bad_bytes
from mlm_pretrain.formats.problems import Reject
from mlm_pretrain.formats.tags import spelled

_FASTTEXT = re.compile(r"(?<![^\s,])__label__([^\s,]+)[\s,]*")
_NUMBERED = re.compile(r"^([-+]?\d{1,2}|[A-Z]{3,4}:[a-z]+)[ ,\t]+(?=\S)")  # The second kind is TREC's.
_TAG = r"[A-Za-z][A-Za-z$*+-]{0,19}|[.,:`'$#()-]{1,2}"
_WORD_AND_TAG = {mark: re.compile(rf"(?:\[(?=[^{mark}]))?(.+?)[{mark}]({_TAG})(?:\]\w+)?") for mark in "/|_"}
_TWO_TAGGED_WORDS = re.compile(r"[/|_]\S+\s+\S+[/|_]")
_SENTENCE_ID = re.compile(r"^\s*\d{8}-[\d-]+/m")  # as in the People's Daily corpus


def is_tagged(head: str) -> bool:
    return _label_pattern(head) is not None or _word_pattern(head) is not None


def rows(lines: Lines, reject: Reject) -> Iterator[Row]:
    label, word = _label_pattern(lines.head) or _FASTTEXT, _word_pattern(lines.head)
    for line in without_bad_bytes(lines, reject):
        if line.isspace():
            continue
        if word:
            pairs = [found.groups() if (found := word.fullmatch(one)) else (one, "") for one in _tokens(line)]
            fields = {"tokens": [token for token, _ in pairs], "tags": [tag for _, tag in pairs]}
            yield Row(lines.number, fields, spelled(fields["tokens"])[0], ends_line=line[-1] == "\n")
        else:
            text = label.sub("", line).strip()
            yield Row(lines.number, {"text": text, "label": label.findall(line)}, text, ends_line=line[-1] == "\n")


def _label_pattern(head: str) -> re.Pattern[str] | None:
    lines = sample_of(head)
    if "__label__" in head and mostly(lines, _FASTTEXT.search, 0.6):
        return _FASTTEXT
    if len(lines) >= 4 and mostly(lines, _NUMBERED.match, 0.95):
        labels = {found[1] for found in map(_NUMBERED.match, lines) if found}
        return _NUMBERED if 1 < len(labels) <= len(lines) / 2 else None  # The numbers of a list do not repeat.
    return None


def _word_pattern(head: str) -> re.Pattern[str] | None:
    if not _TWO_TAGGED_WORDS.search(head, 0, 300):  # This spares nearly every file the rest.
        return None
    lines = sample_of(head, 20)
    tokens = [token for line in lines for token in _tokens(line[:2000])]
    for mark, pattern in _WORD_AND_TAG.items():
        if len(tokens) >= max(5, 2 * len(lines)) and mostly(tokens, lambda one: mark in one and pattern.fullmatch(one)):  # noqa: B023
            tags = [found[2] for found in map(pattern.fullmatch, tokens) if found]
            if mostly(tags, lambda tag: len(tag) < 4 or tag.isupper(), 0.8):  # unlike paths and names in code
                return pattern
    return None


def _tokens(line: str) -> list[str]:
    return _SENTENCE_ID.sub("", line).split()
