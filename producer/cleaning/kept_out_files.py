"""Read the test files that --keep-out names. They need not have the corpus's format, or its fields."""

import dataclasses
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mlm_pretrain.common import UserError
from mlm_pretrain.config.produce import ReadingSettings
from mlm_pretrain.formats import documents
from mlm_pretrain.formats.problems import Unreadable
from mlm_pretrain.formats.streams import Stream
from producer.sources.inputs import Source, label, sources_of

_FIELDS = "text sentence sentence1 sentence2 premise hypothesis question context passage query content".split()  # noqa: SIM905


def texts_to_keep_out(paths: Sequence[Path], corpus: Sequence[Source], stop: threading.Event) -> Iterator[str]:
    fields = dict.fromkeys([*(source.reading.text_field for source in corpus), *_FIELDS])
    for named in paths:
        settings = ReadingSettings(inputs=(named,), document="paragraph", encoding=corpus[0].reading.encoding)
        (source,) = sources_of(settings, [], watch=False)
        if source.pipes:
            raise UserError(f"--keep-out cannot read {label(source.pipes[0])}. Save the test texts in a file.")
        problems, has_text = list[str](), False
        for path in source.files():
            for text in _texts(source, path, fields, stop, problems):
                has_text = True
                yield text
        if not has_text:
            raise UserError(
                f"--keep-out {named} has no text. Name a file with a test text on each line, or in a field called "
                f"'text'.{f' ({problems[0]})' if problems else ''}"
            )
        if problems:
            raise UserError(f"not all of --keep-out {named} can be read. Mend or remove this part: {problems[0]}")


def _texts(
    source: Source, path: Path, fields: Iterable[str], stop: threading.Event, problems: list[str]
) -> Iterable[str]:
    """Under all the fields. The problems that count are those under the field with the most texts."""
    readings = [_read(source, path, field, stop) for field in fields]
    problems += max(readings, key=lambda reading: len(reading[0]))[1][:1]
    # A text may stand between a label and a tab.
    return {form for texts, _ in readings for text in texts for form in (text, text.replace("\t", "\n"))}


def _read(source: Source, path: Path, field: str, stop: threading.Event) -> tuple[list[str], list[str]]:
    texts, problems, reading = [], list[str](), dataclasses.replace(source.reading, text_field=field)

    def reject(reason: str, line: int, message: str) -> None:
        if reason != "empty_text" and not problems:
            problems.append(f"{label(path)}:{line}: {message}")

    try:
        with source.open(path) as file:
            for section, _ in documents.read(Stream(file, stop), path.name, reading, documents.Cursor(), reject):
                texts.append(section.text)  # With its context, which has the phrases that span two sections.
    except (Unreadable, OSError) as error:
        problems.append(f"{label(path)}: {error}")
    return texts, problems
