"""Which columns of a labelled file hold the texts, and which the labels. Where two could, the user is asked."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from mlm_pretrain.common import UserError
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.formats.columns import LABEL_NAMES, Columns, filled, is_prose, is_text, mostly, plain, repeats
from mlm_pretrain.formats.examples import all_words, as_text, choose_texts, word_columns
from mlm_pretrain.formats.fields import column_number, matching
from mlm_pretrain.formats.loading import some
from mlm_pretrain.formats.tags import are_tags
from mlm_pretrain.tasks import labels, tagging

_SUREST = ("label", "labels", "ner_tags", "gold_label")
_BOOKKEEPING = re.compile(
    rf"(?!{'|'.join(LABEL_NAMES)})(.*[_ ])?(id|idx|index|guid|uid|at|time|date)$|unnamed|annotator|split|序号|编号"
)
_CHUNK = re.compile(r"O|[BIES]-(NP|VP|PP|ADJP|ADVP|SBAR|PRT|INTJ|CONJP|LST|UCP|NC|VC|PC)")
_TOO_FEW_TO_REPEAT = 10  # rows


class Choice(NamedTuple):
    texts: list[str]
    labels: list[str]
    unused: list[str]


class NoExamples(UserError):
    """An archive's README, or a sheet of notes, may be passed over."""


def choose(columns: Columns, settings: TaskSettings, training: Choice | None, classes: Collection[str]) -> Choice:
    """A test file goes by the `training` file's names, or without a header by where that file's `classes` are."""
    before = training or Choice([], [], [])
    usable = {name: values for name, values in columns.items() if not _BOOKKEEPING.match(plain(name))}
    answers = (
        _named(columns, settings.label_field, "--label-field")
        or _if_present(before.labels, columns)
        or _with_classes_among(usable, classes)
    )
    texts = (
        _named(columns, settings.text_field, "--text-field")
        or _if_present(before.texts, columns)
        or choose_texts(usable, labels=answers)
    )
    if not texts or not all(is_text([as_text(value) for value in columns[name]]) for name in texts):
        raise NoExamples(f"there is no column of text among {some([*columns])}. Ids and numbers are none.")
    if len(texts) > 2 or set(texts) & set(answers):
        raise UserError("give --text-field one column or two, and --label-field another.")
    answers = answers or _label_columns({name: usable[name] for name in usable if name not in before.unused}, texts)
    if not any(filled(columns[name]) for name in answers):
        what = "the test file has no labels" if training else "it has no labels"
        raise NoExamples(f"{what} among {some([*columns])}. Give a file that has, or name them with --label-field.")
    return Choice(texts, answers, [name for name in columns if name not in texts + answers and not name.isdecimal()])


def _named(columns: Columns, given: str | None, flag: str) -> list[str]:
    """The columns that a flag names or counts from 1: one, or several with commas between them."""
    if not given:
        return []
    names = []
    for one in [given] if matching(columns, given) else map(str.strip, given.split(",")):
        if found := matching(columns, one) or [name for n, name in enumerate(columns, 1) if n == column_number(one)]:
            names.append(found[0])
        else:
            raise UserError(f"it has no field {one!r}. Give {flag} one of {some([*columns])}.")
    return names


def _if_present(names: list[str], columns: Columns) -> list[str]:
    return names if all(name in columns and not name.isdecimal() for name in names) else []


def _with_classes_among(columns: Columns, classes: Collection[str]) -> list[str]:
    unnamed = {name: values for name, values in columns.items() if name.isdecimal() and not _is_index(values)}
    found = [name for name in unnamed if mostly(unnamed[name], lambda value: labels.key(value) in classes, 0.7)]
    return found if len(found) == 1 else []


def _label_columns(columns: Columns, texts: list[str]) -> list[str]:
    others = {name: values for name, values in columns.items() if name not in (*texts, "tokens")}
    by_word = word_columns(columns)
    by_word = [name for name in by_word if name in others] if texts[0] in by_word else []
    tags = _tag_columns({name: all_words(others[name]) for name in by_word})
    usual = [name for name in others if plain(name) in LABEL_NAMES and (name in tags or name not in by_word)]
    if by_word and not (tags or usual):
        raise UserError(f"it has no column of tags. {tagging.WHAT_TAGS_ARE}")
    varied = [name for name, values in others.items() if len({*map(str, filled(values))}) > 1 and not _is_index(values)]
    likely = [name for name in varied if repeats(others[name]) or tagging.has_spans(others[name])]
    found = (
        [name for name in usual if plain(name) in _SUREST]
        or [*dict.fromkeys(usual + (tags or likely))]
        or [name for name in varied if len(others[name]) < _TOO_FEW_TO_REPEAT and not is_prose(others[name])]
    )
    if len(found) > 1:
        what = "the tags" if tags else "the label"
        raise UserError(f"any of {some(found)} could be {what}. Give --label-field one, or several columns of 0 and 1.")
    return found


def _tag_columns(words: Columns) -> list[str]:
    """CoNLL-2003 has chunks beside its entities, and they count only if there is nothing else."""
    tags = [name for name in words if are_tags(words[name])]
    chunks = [name for name in tags if all(map(_CHUNK.fullmatch, words[name])) and set(words[name]) != {"O"}]
    return [name for name in tags if name not in chunks] or chunks


def _is_index(values: Sequence[Any]) -> bool:
    first = labels.key(values[0])
    counts_up = first.isdecimal() and all(labels.key(value) == str(n) for n, value in enumerate(values, int(first)))
    return counts_up and len(values) > 2
