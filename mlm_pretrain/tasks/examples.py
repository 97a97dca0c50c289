"""The examples of a labelled file."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from mlm_pretrain.common import UserError, log
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.formats import encodings
from mlm_pretrain.formats.columns import USUAL_NAMES, Columns, repeats
from mlm_pretrain.formats.examples import as_text, table_of
from mlm_pretrain.formats.fields import is_unicode
from mlm_pretrain.formats.loading import BadRow, Part, load, refuse_bad_rows, some
from mlm_pretrain.formats.rows import Reading
from mlm_pretrain.formats.tags import Span
from mlm_pretrain.tasks import labels, tagging
from mlm_pretrain.tasks.choosing import Choice, NoExamples, choose

Kind = Literal["class", "classes", "tags"]  # what an example has

_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val)")


class Example(NamedTuple):
    """A text or a pair with its labels, or a sentence with a tag for each of its words."""

    line: int
    texts: tuple[str, ...]
    labels: tuple[str, ...]
    words: tuple[Span, ...] = ()


class Labelled(NamedTuple):
    kind: Kind
    columns: Choice
    examples: list[Example]


def read_examples(path: Path, settings: TaskSettings, training: Labelled | None = None) -> Labelled:
    """What the `training` file had helps to understand a test file."""
    flags = filter(None, (settings.text_field, settings.label_field))
    given = [name.strip() for flag in flags for name in (flag, *flag.split(","))]
    known = training.columns.texts + training.columns.labels if training else []
    reading = Reading(text_field=settings.text_field or "text", encoding=encodings.checked(settings.encoding))
    found, refusals = {}, []
    for part in load(path, reading, "csv", [*given, *known, *USUAL_NAMES]):
        try:
            found[part.name] = _of_part(part, table_of(part.rows, given), settings, training)
        except NoExamples as error:
            refusals.append(f"{part.name}: {error}")
        except UserError as error:
            raise UserError(f"{part.name}: {error}") from None
        else:
            refuse_bad_rows(part.name, part.bad)
    if not found:
        raise UserError(refusals[0] if refusals else f"{path} has no examples. Check the path.")
    for refusal in refusals:
        log.warning("left out %s", refusal)
    splits = {tuple(_SPLIT.findall(name.removeprefix(str(path)).lower())[-1:]) for name in found}
    if len(splits) > 1 or len({one.kind for one in found.values()}) > 1:
        raise UserError(f"{path} has several sets of examples: {some([*found])}. Save the one to use by itself.")
    return next(iter(found.values()))._replace(examples=[example for one in found.values() for example in one.examples])


def _of_part(part: Part, columns: Columns, settings: TaskSettings, training: Labelled | None) -> Labelled:
    """Rows that are no examples are added to the part's bad ones."""
    known = {labels.key(label) for one in training.examples for label in one.labels} if training else set()
    chosen = choose(columns, settings, training.columns if training else None, known)
    texts, values = [columns[name] for name in chosen.texts], labels.joined(columns, chosen.labels)
    if {"reject", "ignore"} & {*map(str, columns.get("answer", ()))} and "answer" in chosen.unused:  # Prodigy's
        raise UserError("its column 'answer' rejects or ignores some rows. Remove them, or give --label-field answer.")
    if tagging.is_tagged(texts[0], values):
        return Labelled("tags", chosen, _sentences(part, tagging.Tagger(texts[0], values)))

    classes = labels.classes(values, settings.label_separator, is_training=not training)
    if training and {labels.key(label) for row in classes for label in row} <= labels.PLACEHOLDERS - known:
        raise NoExamples("the test file has no labels, so there is nothing to score against. Give one that has.")
    has_several = max(map(len, classes)) > 1 or len(chosen.labels) > 1 or (training and training.kind == "classes")
    examples = []
    for row, its_labels, *cells in zip(part.rows, classes, *texts, strict=True):
        examples.append(example := Example(row.line, tuple(map(as_text, cells)), its_labels))
        if fault := _fault(example, needs_a_label=not has_several):
            part.bad.append(BadRow(row.line, row.about(fault)))
    if not (has_several or training or settings.label_field or part.bad):
        _refuse_a_likely_header(examples, chosen)
    return Labelled("classes" if has_several else "class", chosen, examples)


def _sentences(part: Part, tagger: tagging.Tagger) -> list[Example]:
    examples = []
    for number, row in enumerate(part.rows):
        try:
            text, tags, words = tagger.tagged(number)
            examples.append(Example(row.line, (text,), tags, words))
            fault = _fault(examples[-1], needs_a_label=True)
        except ValueError as error:
            fault = str(error)
        except (TypeError, OverflowError):
            fault = "its entities are no list of spans, each with a start, an end and a type"
        if fault:
            part.bad.append(BadRow(row.line, row.about(fault)))
    tagger.check_spans(part.name)
    return examples


def _fault(example: Example, *, needs_a_label: bool) -> str | None:
    if not all(map(str.strip, example.texts)):
        return "it has no text"
    if needs_a_label and not example.labels:
        return "it has no label"
    if not is_unicode("".join([*example.texts, *example.labels])):
        return "it has half of a surrogate pair, or bytes that need another --encoding"
    return None


def _refuse_a_likely_header(examples: list[Example], columns: Choice) -> None:
    first, *later = (example.labels[0] for example in examples)
    if columns.labels[0].isdecimal() and first not in later and repeats(later) and not first.isdecimal():
        raise UserError(
            f"only line {examples[0].line} has the label {first!r}, so it may be a header. If it is, add --label-field "
            f"{first!r}. If not, add --text-field {','.join(columns.texts)} --label-field {columns.labels[0]}."
        )
