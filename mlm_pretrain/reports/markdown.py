"""Names and tables in a model card."""

import re
from collections.abc import Iterable, Sequence

from mlm_pretrain.common import formatting


def as_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *(list(map(as_text, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def as_text(text: str) -> str:
    """Keep a name from being read as Markdown or HTML. An underscore within a word is neither."""
    return re.sub(r"[\\`*|<>\[\]&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", formatting.printable(text))
