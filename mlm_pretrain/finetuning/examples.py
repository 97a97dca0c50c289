"""The examples of a labelled file."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mlm_pretrain.common import UserError, log
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.finetuning import labels, tagging
from mlm_pretrain.formats import encodings
from mlm_pretrain.formats.columns import LABEL_NAMES, Columns, filled, is_prose, is_text, mostly, plain, repeats
from mlm_pretrain.formats.conll import are_tags
from mlm_pretrain.formats.examples import all_words, as_text, choose_texts, named, table_of, word_columns
from mlm_pretrain.formats.fields import is_unicode
from mlm_pretrain.formats.loading import BadRow, Part, apparent_format, load, refuse_bad_rows, some
from mlm_pretrain.formats.rows import Reading
from mlm_pretrain.formats.tags import Span

Kind = Literal["class", "classes", "tags"]  # what an example has

_SUREST = ("label", "labels", "ner_tags", "gold_label")
_BOOKKEEPING = re.compile(
    r"(^|[_ ])(id|idx|index|guid|uid|at|time|date)$|^(unnamed|annotator|comments|split|序号|编号)"
)
_CHUNK = re.compile(r"O|[BIES]-(NP|VP|PP|ADJP|ADVP|SBAR|PRT|INTJ|CONJP|LST|UCP|NC|VC|PC)")
_SPLIT = re.compile(r"(?i)(?<![a-z])(train|test|dev|val)")


class Example(NamedTuple):
    """A text or a pair with its labels, or a sentence with a tag for each of its words."""

    line: int
    texts: tuple[str, ...]
    labels: tuple[str, ...]
    words: tuple[Span, ...] = ()


class Labelled(NamedTuple):
    kind: Kind
    text_columns: list[str]
    label_columns: list[str]
    examples: list[Example]


class _NoExamples(UserError):
    """An archive's README, or a sheet of notes, may be passed over."""


def read_examples(path: Path, settings: TaskSettings, training: Labelled | None = None) -> Labelled:
    """What the `training` file had helps to understand a test file."""
    given = [
        one.strip() for flag in (settings.text_field, settings.label_field) if flag for one in (flag, *flag.split(","))
    ]
    reading = Reading(text_field=settings.text_field or "text", encoding=encodings.checked(settings.encoding))
    known = [*training.text_columns, *training.label_columns] if training else []
    parts = load(path, reading, lambda file: apparent_format(file) or "csv", [*given, *known])
    found, refusals = {}, []
    for part in parts:
        try:
            found[part.name] = _of_part(part, table_of(part.rows, given), settings, training)
        except _NoExamples as error:
            refusals.append(error)
    if not found:
        raise refusals[0] if refusals else UserError(f"{path} has no examples. Check the path.")
    for refusal in refusals:
        log.warning("left out %s", refusal)
    splits = {tuple(_SPLIT.findall(name.removeprefix(str(path)).lower())[-1:]) for name in found}
    if len(splits) > 1 or len({one.kind for one in found.values()}) > 1:
        raise UserError(f"{path} has several sets of examples: {some([*found])}. Save the one to use by itself.")
    return next(iter(found.values()))._replace(examples=[example for one in found.values() for example in one.examples])


def _of_part(part: Part, columns: Columns, settings: TaskSettings, training: Labelled | None) -> Labelled:
    if part.format and not part.rows:
        refuse_bad_rows(part.name, part.bad)
    try:
        if not part.format:
            raise _NoExamples(part.bad[0].reason)
        texts, label_columns = _choose(columns, settings, training)
        values = labels.joined(columns, label_columns)
        is_tagged = tagging.is_tagged(columns[texts[0]], values)
        classes = [] if is_tagged else labels.classes(values, settings.label_separator, is_training=not training)
        if (
            not is_tagged
            and training
            and all(set(one) <= labels.PLACEHOLDERS - _labels_of(training) for one in classes)
        ):
            raise _NoExamples("the test file has no labels, so there is nothing to score against. Give one that has.")
    except UserError as error:
        raise type(error)(f"{part.name}: {error}") from None
    has_several = any(len(one) > 1 for one in classes) or len(label_columns) > 1
    kind: Kind = (
        "tags" if is_tagged else "classes" if has_several or (training and training.kind == "classes") else "class"
    )
    examples, bad = [], [*part.bad]
    tagger = tagging.Tagger(values)
    for number, row in enumerate(part.rows):
        cells = [columns[name][number] for name in texts]
        try:
            if is_tagged:
                text, tags, words = tagger.tagged(cells[0], values[number])
                examples.append(_checked(Example(row.line, (text,), tags, words), kind))
            else:
                examples.append(_checked(Example(row.line, tuple(map(as_text, cells)), classes[number]), kind))
        except ValueError as error:
            row.reject(lambda _, line, message: bad.append(BadRow(line, message)), "", str(error))
    refuse_bad_rows(part.name, bad)
    if tagger.overlapping:
        log.warning("%s: %d spans overlap a longer one, and are left out", part.name, tagger.overlapping)
    if kind == "class" and not training and not settings.label_field and label_columns[0].isdecimal():
        _refuse_a_likely_header(part.name, examples, texts[0], label_columns[0])
    return Labelled(kind, texts, label_columns, examples)


def _checked(example: Example, kind: Kind) -> Example:
    if not all(example.texts):
        raise ValueError("it has no text")
    if kind == "class" and not example.labels:
        raise ValueError("it has no label")
    if not is_unicode("".join([*example.texts, *example.labels])):
        raise ValueError("it has half of a surrogate pair, or bytes that need another --encoding")
    return example


def _labels_of(labelled: Labelled) -> set[str]:
    return {labels.key(label) for example in labelled.examples for label in example.labels}


def _choose(columns: Columns, settings: TaskSettings, training: Labelled | None) -> tuple[list[str], list[str]]:
    """The columns of the texts, and those of the labels."""

    def as_in_training(names: Sequence[str]) -> str | None:
        return ",".join(names) if all(name in columns and not name.isdecimal() for name in names) else None

    text_field = settings.text_field or (training and as_in_training(training.text_columns))
    label_field = settings.label_field or (training and as_in_training(training.label_columns))
    usable = {name: values for name, values in columns.items() if not _BOOKKEEPING.search(plain(name))}
    chosen = named(columns, label_field, "--label-field") if label_field else []
    if training and training.kind != "tags" and not chosen:
        chosen = _with_labels_among(usable, _labels_of(training))
    if text_field:
        texts = choose_texts(columns, text_field)
    else:
        texts = choose_texts({n: v for n, v in usable.items() if n not in chosen or word_columns(usable)}, None)
    if not texts or not all(is_text([as_text(value) for value in columns[name]]) for name in texts):
        raise _NoExamples(f"there is no column of text among {some([*columns])}. Ids and numbers are none.")
    if len(texts) > 2 or set(texts) & set(chosen):
        raise UserError("give --text-field one column or two, and --label-field another.")
    chosen = chosen or _label_columns(usable, texts)
    if not chosen or not any(filled(columns[name]) for name in chosen):
        what = "the test file has no labels" if training else "it has no labels"
        raise _NoExamples(f"{what} among {some([*columns])}. Give a file that has, or name them with --label-field.")
    return texts, chosen


def _with_labels_among(columns: Columns, known: Collection[str]) -> list[str]:
    found = [name for name, values in columns.items() if mostly(values, lambda one: labels.key(str(one)) in known, 0.7)]
    found = [name for name in found if name.isdecimal() and not _counts(columns[name])]
    return found if len(found) == 1 else []


def _label_columns(columns: Columns, texts: list[str]) -> list[str]:
    others = {name: values for name, values in columns.items() if name not in texts}
    lists = [name for name in word_columns(columns) if name in others] if texts[0] in word_columns(columns) else []
    tags = [name for name in lists if are_tags(all_words(columns[name]))]
    tags = [
        name for name in tags if not all(map(_CHUNK.fullmatch, words := all_words(columns[name]))) or {*words} == {"O"}
    ] or tags
    usual = [name for name in others if plain(name) in LABEL_NAMES and (name in tags or name not in lists or not tags)]
    found = [name for name in usual if plain(name) in _SUREST] or [*dict.fromkeys(tags + usual)]
    if lists and not found:
        raise UserError("it has no column of tags such as O, B-PER and I-PER, which entity F1 needs.")
    left = {
        name: values for name, values in others.items() if len({*map(str, filled(values))}) > 1 and not _counts(values)
    }
    found = found or [name for name, values in left.items() if repeats(values) or tagging.has_spans(values)]
    found = found or [name for name, values in left.items() if len(values) < 10 and not is_prose(values)]
    if len(found) > 1:
        what = "the tags" if tags else "the label"
        raise UserError(f"any of {some(found)} could be {what}. Give --label-field one, or several columns of 0 and 1.")
    return found


def _counts(values: Sequence[Any]) -> bool:
    """As a row's index does."""
    numbers = [labels.key(str(value)) for value in values]
    return (
        len(numbers) > 2
        and numbers[0].isdecimal()
        and numbers == [str(int(numbers[0]) + n) for n in range(len(numbers))]
    )


def _refuse_a_likely_header(name: str, examples: list[Example], text: str, label: str) -> None:
    first, *later = (example.labels[0] for example in examples)
    if first not in later and repeats(later) and not first.isdecimal():
        raise UserError(
            f"{name}, line {examples[0].line}: no other row has the label {first!r}, so this may be a header. If it "
            f"is, add --label-field {first!r}. If not, add --text-field {text} --label-field {label}."
        )
