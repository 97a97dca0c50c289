"""Lines that carry their labels: fastText's `__label__`, a class's number, and `word/tag`."""

import re
from collections.abc import Iterator

from mlm_pretrain.formats.columns import mostly, repeats, sample_of
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.plain import without_bad_bytes
from mlm_pretrain.formats.problems import Reject
from mlm_pretrain.formats.tags import spelled

_FASTTEXT = re.compile(r"(?<![^\s,])__label__([^\s,]+)[\s,]*")
_BARE_LABELS = (
    re.compile(r"^([-+]?\d{1,3}|[A-Z]{3,4}:[a-z]+)[ ,\t]+(?=\S)"),  # a number, or TREC's
    re.compile(r"(?: (?=-?\d{1,2}$)|(?<! )@)(-?\w+)$"),  # the same at the end, or the Financial PhraseBank's
    re.compile(r"^(\w{1,20}) (?=[\u3000-\u9fff]\S{7,}$)"),  # Chinese has no other space.
)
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
    for pattern in _BARE_LABELS:
        if len(lines) >= 4 and mostly(lines, pattern.search, 0.9):
            labels = [found[1] for found in map(pattern.search, lines) if found]
            # The numbers of a list do not repeat. A long file that is sorted by its labels may show only one.
            if repeats(labels) and (len(set(labels)) > 1 or len(lines) > 20):
                return pattern
    return None


def _word_pattern(head: str) -> re.Pattern[str] | None:
    if not _TWO_TAGGED_WORDS.search(head, 0, 300):  # This spares nearly every file the rest.
        return None
    lines = sample_of(head, 20)
    tokens = [token for line in lines for token in _tokens(line[:2000])]
    for mark, pattern in _WORD_AND_TAG.items():
        tags = [found[2] for token in tokens if mark in token and (found := pattern.fullmatch(token))]
        are_short = mostly(tags, lambda tag: len(tag) < 4 or tag.isupper(), 0.8)  # unlike paths and names in code
        if are_short and len(tags) >= max(5, 2 * len(lines), 0.9 * len(tokens)):
            return pattern
    return None


def _tokens(line: str) -> list[str]:
    return _SENTENCE_ID.sub("", line).split()
