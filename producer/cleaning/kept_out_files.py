"""Read the test files that --keep-out names. They need not have the corpus's format, or its fields, or any labels."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError, counted, log
from mlm_pretrain.config.produce import Format, ReadingSettings
from mlm_pretrain.formats.columns import LABEL_NAMES, USUAL_NAMES, is_text, plain
from mlm_pretrain.formats.examples import as_text, choose_texts, table_of
from mlm_pretrain.formats.fields import matching
from mlm_pretrain.formats.loading import Part, load, refuse_bad_rows
from producer.sources.inputs import Source, label, sources_of


def texts_to_keep_out(paths: Sequence[Path], corpus: Sequence[Source]) -> Iterator[str]:
    fields = [source.reading.text_field for source in corpus if not source.reading.text_field.isdecimal()]
    for named in paths:
        (source,) = sources_of(ReadingSettings(inputs=(named,), encoding=corpus[0].reading.encoding), [], watch=False)
        if source.pipes:
            raise UserError(f"--keep-out cannot read {label(source.pipes[0])}. Save the test texts in a file.")
        try:
            texts = [text for path in source.files() for text in _of_file(source, path, fields)]
        except UserError as error:
            raise UserError(f"not all of --keep-out {named} can be read. {error}") from None
        if not texts:
            raise UserError(f"--keep-out {named} has no text. Name a file of test texts, not of ids or numbers.")
        count = len(texts) if len(texts) > 1 else len(texts[0].splitlines())  # Without paragraphs, each line is one.
        log.info("--keep-out %s has %s", named, counted(count, "text"))
        yield from texts


def _of_file(source: Source, path: Path, fields: list[str]) -> Iterator[str]:
    def parts(otherwise: Format) -> list[Part]:
        return load(path, source.reading, otherwise, [*fields, *USUAL_NAMES], source.open)

    found = parts("text")
    if plain_text := {part.name for part in found if part.format == "text"}:
        with suppress(UserError):  # A few lines cannot show whether they are prose or a table, so they count as both.
            found += [part for part in parts("csv") if part.name in plain_text and _is_table(part)]
    for part in found:
        refuse_bad_rows(part.name, part.bad)
        yield from filter(None, _texts(part, fields))


def _is_table(part: Part) -> bool:
    return not part.bad and len(table_of(part.rows)) > 1


def _texts(part: Part, fields: list[str]) -> Iterator[str]:
    if part.rows[0].text is not None:
        return (str(row.text).strip() for row in part.rows)
    columns = table_of(part.rows, fields)
    try:
        chosen = choose_texts(columns)
    except UserError:
        chosen = []
    if not chosen:  # `finetune` would ask.
        strings = ([*_strings(values)] for name, values in columns.items() if plain(name) not in LABEL_NAMES)
        return (text for texts in strings if is_text(texts) for text in texts)
    names = dict.fromkeys([*chosen, *(name for field in fields for name in matching(columns, field))])
    return (as_text(value) for name in names for value in columns[name])


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings(part)
