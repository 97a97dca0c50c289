"""Plain text and Markdown."""

import itertools
from collections.abc import Iterable, Iterator

from mlm_pretrain.config.produce import Document
from mlm_pretrain.formats.encodings import BAD, BAD_BYTES
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.problems import Reject
from mlm_pretrain.formats.sections import SECTION


def documents(lines: Lines, unit: Document, reject: Reject) -> Iterator[Iterable[str]]:
    """Each document as a stream of its lines, which must be used up before the next document is asked for."""
    texts = without_bad_bytes(lines, reject)
    for first in texts:
        if unit == "line" and first[-1] == "\n":
            yield first
        elif not first.isspace():
            yield itertools.chain([first], texts if unit == "file" else _rest(first, texts, unit))


def _rest(previous: str, texts: Iterator[str], unit: Document) -> Iterator[str]:
    for text in texts:
        if unit == "paragraph" and previous[-1] == text[-1] == "\n" and text.isspace():
            return
        yield text
        if unit == "line" and text[-1] == "\n":
            return
        previous = text


def without_bad_bytes(lines: Lines, reject: Reject) -> Iterator[str]:
    """Drop a line that has bad bytes. Of a very long line, which may be the whole corpus, drop only the bytes."""
    whole = True
    for text in lines:
        if BAD not in text:
            yield text
        else:
            reject("bad_bytes", lines.number, BAD_BYTES)
            if (not whole or len(text) > SECTION) and (kept := text.replace(BAD, "")):
                yield kept
        whole = text[-1] == "\n"
