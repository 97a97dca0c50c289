"""Tell a file's format, from its name and its beginning. Prose, Markdown and source code must stay plain text."""

import os
import re

from mlm_pretrain.config.produce import Format
from mlm_pretrain.formats import conll, markup, subtitles, tables, tagged
from mlm_pretrain.formats.columns import NAME, NUMBER, USUAL_NAMES, is_prose, mostly, repeats, sample_of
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
_SOURCE_CODE = re.compile(
    r"\.(py[ix]?|[cm]?[jt]sx?|[ch](c|pp)?|java|kt|scala|cs|go|rs|swift|rb|lua|pl|jl|sh|sql|s?css|ya?ml|toml|tex|rst"
    r"|vue|svelte|astro|php|jsp|erb|xslt?)"
)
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
_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")
_HTML_TAG = re.compile(r"</(?:p|div|a|li|td|span|h\d)>", re.IGNORECASE)
_SEPARATOR = re.compile(r"\S\t|\||_!_|^.{0,60}(?:[;,]\S|\d,)|[;,]\S.{0,60}$")  # Prose has a space after a comma.
_LABEL = re.compile(r"\w[\w &/?-]{0,60}")
_CODE = re.compile(r'#\W|\{|/[*/]|" ')

# No flag makes text of these.
_NEEDS_CONVERTING = {
    rf"{_PROLOGUE}<mediawiki\b": "it is a wiki dump, whose text is in wiki markup. Run wikiextractor on it first.",
    r"(?s)\s*<.{0,3000}?(?:DTD JATS|//NLM//DTD Journal|<(?:journal|article)-meta>)": (
        "it is a JATS article, whose text is among metadata, tables and formulas. Convert it, as pandoc does."
    ),
    r"WARC/\d": "it is a web archive (WARC). Convert its pages to JSONL.",
    r"\{\\rtf": "it is RTF. Save it as plain text.",
    r"\[Script Info\]": "it is SubStation subtitles. Convert them to SRT.",
}
_WIKI_MARKUP = re.compile(r"\[\[[^\W\d][^][|\n]*\|[^][\n]+\]\]|\{\{(?i:infobox|cite )|<ref[ >]")
_AS_IT_IS = "To train it as it is, give --format text."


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


def _suffix_of(name: str) -> str:
    return os.path.splitext(before_rotation(name))[1]


def by_name(name: str) -> Format | None:
    return _SUFFIXES.get(_suffix_of(name))


def by_bytes(head: bytes) -> Format | None:
    return "parquet" if _PARQUET.match(head) else "arrow" if _ARROW.match(head) else None


def by_fields(head: str, field: str) -> Format | None:
    """For pipes, and for names that say little: a `.txt` may hold JSONL, or a table that a spreadsheet saved."""
    if re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
        return "jsonl"
    start = head[:1000].lower()
    if field.lower() in start and re.search(rf'(?im)(^|[,;\t"]){re.escape(field)}($|[,;\t"])', start):
        layout = tables.find_layout(head, [field])
        return "csv" if matching(layout.names, field) and _has_header(layout) else None
    return None


def by_start(name: str, head: str, field: str) -> Format | None:
    """Markup that announces itself, and JSON without fields."""
    if _DOCS.match(head) and _DOC_IS_A_TAG.search(head):
        return "xml"
    if (suffix := _suffix_of(name)) in _SUFFIXES_OF_MARKUP:
        return _SUFFIXES_OF_MARKUP[suffix]
    if _HTML.match(head) and not (_SOURCE_CODE.fullmatch(suffix) and _SERVER_CODE.search(head)):
        return "html"
    if _ARRAY_OF_STRINGS.fullmatch(head):
        return "json"
    if _LINES_OF_STRINGS.fullmatch(head) and (_ESCAPE.search(head) or "\\n" in head):  # Else it may be speech.
        return "jsonl"
    return "csv" if column_number(field) and len(tables.find_layout(head, []).names) > 1 else None


def by_lines(name: str, head: str) -> Format | None:
    """Labels and markup that only the shape of the lines shows. What cannot be read rightly is refused."""
    if not (lines := sample_of(head)) or _SOURCE_CODE.fullmatch(_suffix_of(name)):
        return None
    if subtitles.START.match(head):
        return "subtitles"
    if re.match(r"""\s*\[\s*\[?\s*"[^\n]*?"\s*,\s*["\d{]""", head):
        return "json"
    if head.count("\n</doc>\n<doc ") > 1:  # It was split off a larger file.
        return "xml"
    if _has_elements(head, lines):
        if _HTML_TAG.search(head) and "<?xml" not in lines[0]:
            return "html"
        raise Unreadable("markup", f"it is XML. To take the text of its elements, give --format xml. {_AS_IT_IS}")
    if "[[" in head and len(_WIKI_MARKUP.findall(head)) > max(1, len(head) / 2000):
        raise Unreadable("markup", f"it is in wiki markup. Convert it, as wikiextractor or pandoc do. {_AS_IT_IS}")
    if head.count("\\u") * 6 > max(24, len(head) / 2) and _ESCAPE.search(head):
        raise Unreadable("markup", f"most of it is \\u escapes. If it is JSON, give --format json. {_AS_IT_IS}")
    if mostly(lines, lambda line: len(line) < 300 and len(line.split()) < 16, 0.7) and is_conll(head):
        return "conll"
    is_tagged = tagged.is_tagged(head)
    if "__label__" not in lines[-1] and _is_table(head, lines, agreement=1 if is_tagged else 0.8):
        return "csv"
    return "tagged" if is_tagged else None


def is_conll(head: str) -> bool:
    return head.startswith("#begin document") or conll.find_layout(head, "")[0].is_tagged


def refuse_what_needs_converting(head: str) -> None:
    for pattern, message in _NEEDS_CONVERTING.items():
        if re.match(pattern, head):
            raise Unreadable("markup", f"{message} {_AS_IT_IS}")
    if head.lstrip().startswith("<") and not _HTML.match(head) and markup.has_its_text_in_attributes(head):
        raise Unreadable("markup", "it is XML with its text in attributes. Convert it to JSONL or CSV.")


def _has_elements(head: str, lines: list[str]) -> bool:
    if (first := lines[0].lstrip()).startswith(("<?xml", "<!DOCTYPE")):
        return True
    opens = re.match(r"<[^\W\d][\w:.-]*[\s>][^\t]*$", first)  # With a tab, it is a row whose text has markup.
    return bool(opens and re.search(r"</[\w:.-]+>|/>", head)) and mostly(lines, re.compile(r"</?\w").search, 0.6)


def _has_header(layout: tables.Layout) -> bool:
    if not layout.header or len(layout.names) < 2 or layout.agreement < 0.8:
        return False
    # What is above a header is left out as its title, so it must not be most of the file.
    has_rows = len(layout.rows) >= max(1, layout.header.line - 1)
    return has_rows and all(NAME.fullmatch(name) or name.isdecimal() for name in layout.names)


def _is_table(head: str, lines: list[str], agreement: float) -> bool:
    """Without a header, it has a column of phrases and one of labels. Prose has commas too, and code has tabs."""
    if len(lines) < 2 or _CODE.match(lines[0]) or not mostly(lines, _SEPARATOR.search, 0.7):
        return False
    layout = tables.find_layout(head, USUAL_NAMES)
    if layout.known and _has_header(layout):
        return True
    columns = layout.columns().values()
    if layout.agreement < agreement or len(layout.rows) < 2 or not (prose := list(filter(is_prose, columns))):
        return False
    others = [column for column in columns if column is not prose[0] and mostly(column, bool)]
    if layout.separator in tables.NOT_IN_PROSE:
        return bool(others)
    are_labels = (mostly(one, NUMBER.fullmatch) or (repeats(one) and mostly(one, _LABEL.fullmatch)) for one in others)
    return len(layout.rows) > 3 and any(are_labels)
