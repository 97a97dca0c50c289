"""Say so when a file that is read as plain text looks like something else. Prose and source code must not."""

import re
from collections.abc import Callable, Sequence

from mlm_pretrain.formats import tables
from mlm_pretrain.formats.detection import ESCAPE, TEMPLATES
from mlm_pretrain.formats.fields import column_number, no_such_field
from mlm_pretrain.formats.problems import Report
from mlm_pretrain.formats.tables import NAME

_SAMPLE = 100  # lines

_ENTITY_OR_TREE = re.compile(r"[ \t](?:O|[BIESMLU](?:[-_]\S+)?)\s*$|^[\d.-]+(?:\t[^\t]+){9}$")
_TAGGED = re.compile(r"\S++(?:[ \t]\S+){0,9}[ \t](?:[A-Z][\w$-]*|[a-z]{1,3}|[.,:`'$]+)\s*|[\d.-]+(?:\t[^\t]+){9}")
_START_TAG = re.compile(r"<([^\W\d][\w:.-]*)[\s>]")
_HTML_TAG = re.compile(r"</(?:p|div|a|li|td|span|h\d)>", re.IGNORECASE)
_SEPARATOR = re.compile(r"[;,](?:\S|(?<=\d,))")  # Prose has a space after these.
_NUMBER = re.compile(r"[-+]?[\d.]+")
_WORDS = re.compile(r"[^\W\d_]+ [^\W\d_]+|[\u3040-\u9fff]{2}")
_COMMENT = re.compile(r'[#{]|/[*/]|" ')
_CODE = re.compile(r"[{}=_<>#*\\]|//|^\s*- ")


def on_format(head: str, suffix: str, field: str, report: Report) -> None:
    lines = _sample(head)
    for topic, advice_on in _LOOKS.items():
        if lines and (topic != "markup" or suffix not in TEMPLATES) and (advice := advice_on(head, lines, field)):
            report.advise(topic, f"{advice} To train it as it is, give --format text.")
            return


def on_table(head: str, report: Report) -> None:
    if _is_conll(head, _sample(head)) and "\n\n" in head:
        report.advise("conll", "it looks like CoNLL columns. To take its sentences, give --format conll.")


def _sample(head: str) -> list[str]:
    lines = head.split("\n", _SAMPLE)
    return [line for line in (lines[:-1] or lines) if line.strip()]  # The last may be cut.


def _mostly(items: Sequence[str], holds: Callable[[str], object], share: float = 0.9) -> bool:
    """It gives up early, as it must for nearly every file."""
    allowed = round(len(items) * (1 - share), 6)
    return bool(items) and all(holds(item) or (allowed := allowed - 1) >= 0 for item in items)


def _crawl(head: str, lines: list[str], field: str) -> str | None:
    if not head.startswith("WARC/"):
        return None
    return "it is a web archive (WARC), whose headers are trained as text. Convert it to JSONL."


def _markup(head: str, lines: list[str], field: str) -> str | None:
    has_documents = head.count("\n</doc>\n<doc ") > 1  # It was split off a larger file.
    if not has_documents and not (lines[0].lstrip().startswith(("<?xml", "<!DOCTYPE")) or _has_elements(head, lines)):
        return None
    kind = "html" if _HTML_TAG.search(head) and not has_documents and "<?xml" not in lines[0] else "xml"
    return f"it looks like {kind.upper()}, whose tags are trained as text. To take its text, give --format {kind}."


def _has_elements(head: str, lines: list[str]) -> bool:
    first = _START_TAG.match(lines[0].lstrip())
    return bool(first) and ("</" in head or "/>" in head) and _mostly(lines, re.compile(r"</?\w").search, 0.6)


def _json(head: str, lines: list[str], field: str) -> str | None:
    if head.count("\\u") * 6 > max(24, len(head) / 2) and ESCAPE.search(head):
        return "most of it is \\u escapes, which are trained as they stand. If it is JSON, give --format json."
    if re.match(r"""\s*\[\s*\[?\s*"[^\n]*?"\s*,\s*["\d]""", head):
        return "it looks like JSON, whose quotes and escapes are trained. To take its strings, give --format json."
    return None


def _is_conll(head: str, lines: list[str]) -> bool:
    tokens = [line for line in lines if not line.startswith("# ")]
    if len(tokens) < 5 or not _mostly(tokens, lambda line: len(line) < 300 and _TAGGED.fullmatch(line)):
        return head.startswith("#begin document")
    rows = [line.split() for line in tokens]
    labels = [row[-1] for row in rows]
    are_parts_of_speech = "\n\n" in head and len(set(labels)) <= len(labels) / 2 and not _CODE.match(tokens[0])
    return len(set(map(len, rows))) <= 2 and (are_parts_of_speech or _mostly(tokens, _ENTITY_OR_TREE.search))


def _conll(head: str, lines: list[str], field: str) -> str | None:
    if not _is_conll(head, lines):
        return None
    return "it looks like CoNLL columns, whose labels are trained as text. To take its sentences, give --format conll."


def _table(head: str, lines: list[str], field: str) -> str | None:
    if len(lines) < 2 or not _mostly(lines, _has_separator, 0.7):
        return None
    layout = tables.find_columns(head)
    rows = layout.rows
    if layout.agreement < 0.7 or len(rows) < 2:
        return None
    names, columns = rows[0], [[cell.strip() for cell in column] for column in zip(*rows[1:], strict=True)]
    text = max(columns, key=lambda column: sum(map(len, column)))
    others = [column for column in columns if column is not text]
    has_header = all(NAME.fullmatch(name.strip()) for name in names if name) and not _mostly(text, NAME.fullmatch)
    if layout.delimiter == "\t":
        has_text = has_header or (layout.agreement >= 0.9 and _mostly(text, _WORDS.search, 0.6))
        is_table = has_text and any(_mostly(column, bool) for column in others) and not _COMMENT.match(lines[0])
    else:  # Prose has these marks too.
        is_table = len(rows) > 3 and _mostly(text, _WORDS.search, 0.7) and any(map(_are_labels, others))
    if not is_table:
        return None
    if has_header:
        return f"it looks like a table, and all of it is trained as text, since {no_such_field(names, field)}"
    return (
        "it looks like a table with no header, and all its columns are trained as text. Give the number of the one "
        f"with the text, as in --text-field {columns.index(text) + 1}."
    )


def _has_separator(line: str) -> object:
    return "\t" in line.lstrip() or "|" in line or _SEPARATOR.search(line[:60]) or _SEPARATOR.search(line[-60:])


def _are_labels(column: list[str]) -> bool:
    repeats = len(set(column)) <= len(column) * 0.8
    return _mostly(column, _NUMBER.fullmatch) or (repeats and _mostly(column, re.compile(r"[\w-]{1,30}").fullmatch))


def _no_columns(head: str, lines: list[str], field: str) -> str | None:
    if not column_number(field):
        return None
    return f"--text-field {field} finds no tabs, commas, semicolons or bars that make columns, so all of it is trained."


_LOOKS = {"columns": _no_columns, "crawl": _crawl, "markup": _markup, "json": _json, "conll": _conll, "table": _table}
