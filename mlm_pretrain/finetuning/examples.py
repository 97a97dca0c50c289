"""What every reader of a labelled file gives, and how it refuses bad rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlm_pretrain.common import UserError, counted, formatting

_SHOWN = 5


class Example(NamedTuple):
    """One text with its label, or a sentence's words with a tag each."""

    line: int
    texts: tuple[str, ...]
    labels: tuple[str, ...]


class BadRow(NamedTuple):
    line: int
    reason: str


def require_good(path: Path, rows: Sequence[Example | BadRow]) -> list[Example]:
    """No row is skipped: a score is of the whole file."""
    if bad := [row for row in rows if isinstance(row, BadRow)]:
        listed = [f"  {path}, line {line}: {reason}" for line, reason in bad[:_SHOWN]]
        more = [f"  and {len(bad) - _SHOWN:,} more"] * (len(bad) > _SHOWN)
        remedy = f"Correct or remove {'it' if len(bad) == 1 else 'them'}."
        raise UserError(formatting.lines([f"{path} has {counted(len(bad), 'bad row')}. {remedy}", *listed, *more]))
    return [row for row in rows if isinstance(row, Example)]


def some(names: Sequence[str]) -> str:
    """The first few, for a message."""
    shown = ", ".join(repr(name if len(name) <= 40 else f"{name[:37]}...") for name in names[:_SHOWN])
    return shown + f" and {len(names) - _SHOWN:,} more" * (len(names) > _SHOWN)
