"""Pairs of texts that belong together, such as a question and its answer, with or without a hard negative.

On its way through the producer a pair is one document, in which a mark stands before each of its texts.
"""

from collections.abc import Callable, Iterable, Sequence

from mlm_pretrain.common import UserError
from mlm_pretrain.formats.columns import columns_of, filled, has_phrases, is_text, plain
from mlm_pretrain.formats.fields import ABSENT, Row, column_number, look_up, texts_of
from mlm_pretrain.formats.problems import Reject, Unreadable
from mlm_pretrain.formats.sections import SECTION, cut_between

AUTO, NONE = "auto", "none"  # for --pair-fields
MARK = "\ufdd0"  # Unicode keeps it for a program's own use.

# Of each kind, the likeliest name comes first.
_TITLES = ("title", "headline", "标题")
_QUESTIONS = ("anchor", "query", "question", "queries", "问题", *_TITLES)
_ANSWERS = (
    *("positive", "pos", "positives", "positive_passage", "positive_passages", "passage", "context", "answer"),
    *("answers", "response", "document", "body", "content", "text", "abstract", "答案", "回答", "正文", "内容"),
)
_NEGATIVES = ("negative", "neg", "negatives", "hard_negative", "negative_1", "negative_passage", "negative_passages")
_ALIKE = [(f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")] + [("text_a", "text_b")]
_JUDGMENTS = ("label", "labels", "score", "is_duplicate", "relevance")  # as their names end
_OPENING = 1000  # bytes of a body, which its title is paired with
NAMES = (*_QUESTIONS, *_ANSWERS, *_NEGATIVES, *(name for both in _ALIKE for name in both))


def is_pair(document: str) -> bool:
    return document.startswith(MARK) and document.count(MARK) in (2, 3)


def texts_in(pair: str) -> list[str]:
    return pair.split(MARK)[1:]


def identity(document: str) -> str:
    """What decides whether a document is held out. The pairs of one question share their fate."""
    return MARK + texts_in(document)[0] if is_pair(document) else document


def joined(texts: Iterable[str]) -> str:
    """A pair must be one section. No model reads as much as is left of each text."""
    return "".join(MARK + text.replace(MARK, "").strip()[: SECTION // 4] for text in texts)


def checked(fields: str | None) -> str | None:
    names = split(fields or "")
    if fields and fields not in (AUTO, NONE) and (len(names) not in (2, 3) or len(set(names)) < len(names)):
        raise UserError(f"--pair-fields takes two or three different names, such as question,answer, not {fields!r}.")
    return None if fields == NONE else fields


def split(fields: str) -> list[str]:
    return [field.strip() for field in fields.split(",") if field.strip()]


def usual_fields(first: Row, sample: Callable[[], Sequence[Row]]) -> list[str]:
    """The fields of a pair, if there are such by their names. Where rows are judged, some may be no pairs at all."""
    if not isinstance(first.fields, dict) or sum(plain(name) in NAMES for name in first.fields) < 2:
        return []
    columns = columns_of(row.fields for row in sample())
    by_name = {plain(name): name for name, values in columns.items() if is_text(_items(values))}
    question, answer, negative = (
        next((by_name[name] for name in names if name in by_name), None) for names in (_QUESTIONS, _ANSWERS, _NEGATIVES)
    )
    if not (question and answer and has_phrases(_items(columns[answer]))):
        question, answer = next(((by_name[a], by_name[b]) for a, b in _ALIKE if {a, b} <= by_name.keys()), (None, None))
    if not (question and answer):
        return []
    judged = [name for name in columns if plain(name).endswith(_JUDGMENTS)]
    if judged and plain(question) not in _TITLES:
        raise Unreadable(
            "no_text_field",
            f"its column {judged[0]!r} may say that some rows are no pairs. Remove any such rows and give "
            f"--pair-fields '{question},{answer}', or give --text-field one of them.",
        )
    return [*filter(None, (question, answer, negative))]


def named_fields(given: str, sample: Sequence[Row]) -> list[str]:
    """A number counts a table's columns from 1."""
    names = list(columns_of(row.fields for row in sample))
    fields = [
        names[n - 1] if one not in names and 0 < (n := column_number(one)) <= len(names) else one
        for one in split(given)
    ]
    for field in fields:
        if all(look_up(row.fields, field) is ABSENT for row in sample):
            shown = ", ".join(f"{name!r:.40}" for name in names[:30]) or "none"
            raise Unreadable("no_text_field", f"it has no field {field!r}. Give --pair-fields some of these: {shown}.")
    return fields


def documents_of(fields: Sequence[str], reject: Reject, row: Row) -> list[str]:
    """A pair for each answer of a list, with the negatives in turn. A text without its partner is a plain document."""
    questions, answers, negatives = [*(_texts(row, field, reject) for field in fields), []][:3]
    if not (questions or answers):
        row.reject(reject, "empty_text", "the text is empty.")
    if not (questions and answers):
        return questions + answers
    rests = []
    if plain(fields[0]) in _TITLES:
        answers, rests = map(list, zip(*map(_opening_and_rest, answers), strict=True))
    both = ((question, answer) for question in questions for answer in answers)
    found = [joined([*pair, *negatives[n % max(1, len(negatives)) :][:1]]) for n, pair in enumerate(both)]
    return [*found, *filter(None, rests)]


def _opening_and_rest(body: str) -> tuple[str, str]:
    """No record has room for a whole article beside its title, so the rest of it is a plain document."""
    if len(opening := body.encode()[:_OPENING].decode(errors="ignore")) == len(body):
        return body, ""
    end = cut_between(body, len(opening) // 2, len(opening))
    return body[:end], body[end:].strip()


def _texts(row: Row, field: str, reject: Reject) -> list[str]:
    values = (one for one in _items([look_up(row.fields, field)]) if one is not ABSENT)
    return [text for one in values for text in texts_of(row._replace(fields=one), "text", reject)]


def _items(values: Iterable[object]) -> list[object]:
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return filled(item.get("text", item) if isinstance(item, dict) else item for item in items)
