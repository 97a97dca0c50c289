"""All the rows of a small file at once: a labelled file, a test file or a list of words."""

import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from mlm_pretrain.common import UserError, counted, formatting, log
from mlm_pretrain.config.produce import Format
from mlm_pretrain.formats import archives, detection
from mlm_pretrain.formats.columns import has_phrases
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.problems import Report, Unreadable, contained
from mlm_pretrain.formats.rows import File, Reading
from mlm_pretrain.formats.streams import Stream, Unpacked

_SHOWN = 5


class BadRow(NamedTuple):
    line: int  # 0 stands for all of a part.
    reason: str


class Part(NamedTuple):
    """A file, a member of an archive or a sheet of a workbook."""

    name: str
    format: Format
    rows: list[Row]
    bad: list[BadRow]


class _BadRows(Report):
    def __init__(self) -> None:
        super().__init__()
        self.by_member: dict[str, list[BadRow]] = {}

    def reject(self, reason: str, line: int, message: str) -> None:
        if reason == "binary_file":  # An archive may hold a picture too.
            log.warning("left out %s: %s", self.member, message)
        else:
            self.by_member.setdefault(self.member, []).append(BadRow(line, message))


def load(
    path: Path,
    reading: Reading,
    otherwise: Format | None,
    names: Sequence[str],
    opener: Callable[[Path], IO[bytes]] = lambda path: path.open("rb", buffering=0),
) -> list[Part]:
    """A file that shows no format is in the format `otherwise`. With None, only its name can make it more than text.

    A row that has one of `names` may be a header.
    """
    report = _BadRows()

    def name_of(member: str) -> str:
        return f"{path} > {member}" if member else str(path)

    def parts(contents: Unpacked, name: str) -> Iterator[Part]:
        file = File(contents, name, reading, report, others=tuple(names))
        kind = file.stated_format()
        if otherwise and not kind:
            kind = detection.by_fields(file.lines.head, reading.text_field) or file.apparent_format() or otherwise
        for table in file.parts(kind := kind or "text", reading.document or "paragraph"):
            rows = [row if row.text is None else row._replace(text="".join(row.text)) for row in table]
            yield Part(name_of(report.member), kind, _unfolded(rows), report.by_member.pop(report.member, []))

    try:
        with opener(path) as file, contained():
            contents = Unpacked(Stream(file, threading.Event()))
            is_archive = archives.is_archive(contents.head, path.name)
            found = list(archives.Archive(contents, parts, report) if is_archive else parts(contents, path.name))
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Check the path.") from None
    except (Unreadable, OSError) as error:
        raise UserError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    unread = {name_of(member): bad for member, bad in report.by_member.items()}
    for name, bad in (unread | {part.name: part.bad for part in found if not part.rows}).items():
        refuse_bad_rows(name, bad)
    return [part for part in found if part.rows]


def _unfolded(rows: list[Row]) -> list[Row]:
    """One JSON object with a list for each column is a table, unless the lists are a sentence's words and tags."""
    columns = rows[0].fields if len(rows) == 1 and isinstance(rows[0].fields, dict) else {}
    sizes = {len(cells) if isinstance(cells, list) else 0 for cells in columns.values()}
    if len(sizes) != 1 or 0 in sizes or not (len(columns) == 1 or any(map(has_phrases, columns.values()))):
        return rows
    table = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return [Row(rows[0].line, fields, element=number) for number, fields in enumerate(table, 1)]


def refuse_bad_rows(name: str, bad: Sequence[BadRow]) -> None:
    """No row is skipped, since a score, or a promise to keep a text out, is of the whole file."""
    if bad:
        listed = [f"  {name}{f', line {line}' if line else ''}: {reason}" for line, reason in sorted(bad)[:_SHOWN]]
        more = [f"  and {len(bad) - _SHOWN:,} more"] * (len(bad) > _SHOWN)
        remedy = f"Correct or remove {'it' if len(bad) == 1 else 'them'}."
        raise UserError(formatting.lines([f"{name} has {counted(len(bad), 'bad row')}. {remedy}", *listed, *more]))


def some(names: Sequence[str]) -> str:
    """The first few, for a message."""
    shown = ", ".join(repr(name if len(name) <= 40 else f"{name[:37]}...") for name in names[:_SHOWN])
    return shown + f" and {len(names) - _SHOWN:,} more" * (len(names) > _SHOWN)
