"""Tell a file's format, from its name and its first bytes."""

import os
import re

from mlm_pretrain.config.produce import Format
from mlm_pretrain.formats import tables
from mlm_pretrain.formats.fields import column_number, matching
from mlm_pretrain.formats.problems import Unreadable
from mlm_pretrain.formats.streams import COMPRESSED_SUFFIXES

_SUFFIXES: dict[str, Format] = {
    ".md": "text",
    ".markdown": "text",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_SUFFIXES_OF_MARKUP: dict[str, Format] = {
    ".html": "html",
    ".htm": "html",
    ".xhtml": "html",
    ".conll": "conll",
    ".conllu": "conll",
}
TEMPLATES = {".vue", ".svelte", ".astro", ".php", ".jsp", ".erb", ".jsx", ".tsx", ".xsl", ".xslt", ".svg"}  # code
_ROTATED = re.compile(r"(?<=[a-z])[.-]\d[\d._-]*$")  # as in a.jsonl.1 and a.jsonl-20250131
_PARQUET = re.compile(rb"PAR1[\0-\x08\x15-\x1f]")
_ARROW = re.compile(rb"ARROW1\0\0|\xff{4}...\0.\0\0\0", re.DOTALL)
_POINTER = re.compile(rb"\W*version https://git-lfs\.github\.com/spec/v1\s+(ext-.*\s+)*oid sha256:")

_PROLOGUE = r"(?:\s++|<\?xml[^>]*>|<!--.*?-->)*+"
_HTML = re.compile(rf"{_PROLOGUE}<(?:!doctype\s+html[\s>]|html(?:\s|>\s*<))", re.DOTALL | re.IGNORECASE)
_DOCS = re.compile(rf"{_PROLOGUE}(?:<[^<>]+>{_PROLOGUE}){{0,3}}<doc[\s>]", re.DOTALL | re.IGNORECASE)
_DOC_IS_A_TAG = re.compile(r"</doc>|<doc(?:\s[^<>]*=|> *[\n<])", re.IGNORECASE)  # and no word, or name in a chat
_SERVER_CODE = re.compile(r"<\?php\s|<\?=|<%[\s=@]")
_OPEN_STRING = r'"(?:[^"\\\n]++|\\.)*+'
_CUT = rf"(?:{_OPEN_STRING}\\?)?\Z"  # The head may end anywhere.
_ARRAY_OF_STRINGS = re.compile(rf'(?:\s*+\[\s*+(?=")(?:{_OPEN_STRING}"\s*+,?\s*+)*+(?:\]|{_CUT}))++\s*')
_LINES_OF_STRINGS = re.compile(rf'(?:\s*+{_OPEN_STRING}"[ \t]*+(?:\n|\Z))++\s*+{_CUT}')
ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")


def refuse_pointer(head: bytes) -> None:
    if b"v" in head[:8] and _POINTER.match(head.replace(b"\0", b"")):
        raise Unreadable(
            "lfs_pointer",
            "it is a git-lfs pointer, not the file itself. Install git-lfs and run `git lfs pull` in its repository.",
        )


def _unpacked(name: str) -> str:
    stem, suffix = os.path.splitext(name := name.lower())
    return stem if suffix in COMPRESSED_SUFFIXES else name


def is_numbered(name: str) -> bool:
    return bool(_ROTATED.search(_unpacked(name)))


def before_rotation(name: str) -> str:
    """The name in lower case, without what rotating or compressing a file adds."""
    return _ROTATED.sub("", _unpacked(name))


def suffix_of(name: str) -> str:
    return os.path.splitext(before_rotation(name))[1]


def by_name(suffix: str) -> Format | None:
    return _SUFFIXES.get(suffix)


def by_bytes(head: bytes) -> Format | None:
    return "parquet" if _PARQUET.match(head) else "arrow" if _ARROW.match(head) else None


def by_fields(head: str, field: str) -> Format | None:
    """For pipes, and for names that say little: a `.txt` may hold JSONL, or a table that a spreadsheet saved."""
    if re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
        return "jsonl"
    start = head[:1000].lower()
    if field.lower() in start and re.search(rf'(?im)(^|[,;\t"]){re.escape(field)}($|[,;\t"])', start):
        header = tables.find_header(head, field)
        labels = all(re.fullmatch(r"[\w.#-]{0,30}( \w+)?", name) for name in header.names)
        shaped = labels and len(header.names) > 1 and header.agreement >= 0.8
        # What is above a header is left out as its title, so it must not be most of the file.
        filled = [bool(line.strip()) for line in head.split("\n")]
        has_rows = sum(filled[header.line :]) >= max(1, sum(filled[: header.line - 1]))
        if matching(header.names, field) and shaped and has_rows:
            return "csv"
    return None


def by_markup(suffix: str, head: str, field: str) -> Format | None:
    """The formats that an earlier release took for plain text."""
    if _DOCS.match(head) and _DOC_IS_A_TAG.search(head):
        return "xml"
    if suffix in _SUFFIXES_OF_MARKUP:
        return _SUFFIXES_OF_MARKUP[suffix]
    if _HTML.match(head) and not (suffix in TEMPLATES and _SERVER_CODE.search(head)):
        return "html"
    if _ARRAY_OF_STRINGS.fullmatch(head):
        return "json"
    if _LINES_OF_STRINGS.fullmatch(head) and (ESCAPE.search(head) or "\\n" in head):  # Else it may be speech.
        return "jsonl"
    if column_number(field):
        return "csv" if tables.find_columns(head).width > 1 else None
    return None
