"""XML with a document in each element, as wikiextractor and news corpora write it.

No XML parser takes these files: they have no root, and their text has bare `&` and `<`. A parser of HTML takes "x<y"
for the start of a tag, and loses the text up to the next ">". So only what is plainly a tag counts as one here.
"""

import html
import re
from collections.abc import Iterator

from mlm_pretrain.formats.encodings import BAD, BAD_BYTES
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.problems import MAX_RECORD, TOO_LARGE, Reject

_BLOCKS = (
    "address article aside blockquote body br button caption center dd details div dl dt fieldset figcaption figure "
    "footer form h1 h2 h3 h4 h5 h6 header hr legend li main nav ol option p pre section summary table title tr ul"
)
_INLINE = "a abbr b big cite code em font i mark q s small span strong sub sup tt u"
BLOCKS, INLINE = frozenset(_BLOCKS.split()), frozenset(_INLINE.split())

_NAME = r"[^\W\d][\w:.-]*+"
_ATTRIBUTES = rf"""(?:\s+{_NAME}\s*=\s*(?:"[^"]*+"|'[^']*+'|[^\s<>"']++)){{0,100}}+\s*"""
_WIKI_START = r'<doc id="\d+" url="[^"]*" title="[^\n]{0,1000}">(?= *\n)'  # Quotes in its title are not escaped.
_LONGEST_TAG = 4096
_BREAK = "\udcfe"  # No text has a lone surrogate.

_ABOUT_THE_TEXT = (
    "url|link|links|docno|docoldno|docid|id|fileid|dochdr|header|doctype|date|date_time|datetime|time|timestamp|pubdate"
    "|dateline|byline|author|slug|trailer|script|style"
)
_BODIES = "text|content|body"
_TITLES = re.compile(r".*title|head|headline|hl|h\d|p|summary|abstract|lead|description", re.IGNORECASE)
_SHORT = 100  # characters. An element beside the body that is shorter, and no title, is a field such as <source>.

# What is never closed ends where the next of its kind opens. Else each would be searched to the document's end.
_UNSEEN = re.compile(
    r"<!--(?:[^<-]++|(?!<!--|-->).)*+-->|<\?xml(?:[^<?]++|(?!<\?xml|\?>).)*+\?>"
    r"|<!DOCTYPE[^<>\[]*+(?:\[(?:[^<\]]++|(?!<!DOCTYPE|\]\s*>).)*+\]\s*)?>|<!\[CDATA\[|\]\]>(?=\s*<)",
    re.DOTALL | re.IGNORECASE,
)
# Within a sentence, even a <date> is text.
_METADATA = re.compile(
    rf"(?<![^>\n])[ \t]*+<({_ABOUT_THE_TEXT}){_ATTRIBUTES}>(?:[^<]++|(?!</?\1[\s>])<)*+</\1\s*>(?=[ \t]*(?:[<\n]|\Z))",
    re.IGNORECASE,
)
_BODY_START = re.compile(rf"<({_BODIES}){_ATTRIBUTES}>", re.IGNORECASE)
_BODY_END = re.compile(rf"</({_BODIES})\s*>", re.IGNORECASE)
_FIELD = re.compile(rf"<({_NAME}){_ATTRIBUTES}>[^<]{{0,{_SHORT}}}</\1\s*>")
_TAG = re.compile(rf"</?({_NAME}){_ATTRIBUTES}/?>")
_GOES_ON = re.compile(r"[^\w\s<]| +[^\s<]")
_ENTITY = re.compile(r"&#?\w{1,31};")


def rows(lines: Lines, reject: Reject) -> Iterator[Row]:
    """Text between the elements is a document too."""
    element = re.escape(_element(lines.head))
    boundary = re.compile(rf"{_WIKI_START}|</?{element}{_ATTRIBUTES}/?>", re.IGNORECASE)
    parts: list[str] = []
    size = 0
    for line in _with_whole_tags(lines, reject):
        *ended, rest = boundary.split(line) if "<" in line else (line,)
        texts = []
        for part in ended:
            if size + len(part) > MAX_RECORD:
                reject("too_large", lines.number, TOO_LARGE)
            elif text := _text("".join([*parts, part])):
                texts.append(text)
            parts, size = [], 0
        if (size := size + len(rest)) <= MAX_RECORD:
            parts.append(rest)
        while texts:
            yield Row(lines.number, text=texts.pop(0), ends_line=not texts and rest.isspace() and rest[-1] == "\n")
    if lines.damage or not lines.finished():
        return
    if size > MAX_RECORD:
        reject("too_large", lines.number, TOO_LARGE)
    elif text := _text("".join(parts)):
        yield Row(lines.number, text=text)


def has_its_text_in_attributes(head: str) -> bool:
    """As Stack Exchange's dumps do."""
    return bool(re.search(r'"\s*/>', head)) and not _TAG.sub("", _UNSEEN.sub("", head[: head.rfind(">") + 1])).strip()


def _element(head: str) -> str:
    """The name of the element that is a document: `doc`, or else the outermost that comes twice in a row."""
    if re.search(r"(?i)<doc[\s>]", head):
        return "doc"
    repeated = set(re.findall(rf"</({_NAME})>\s*<\1[\s>]", head)) - BLOCKS
    return next((name for name in _TAG.findall(head) if name in repeated), "doc")


def _with_whole_tags(lines: Lines, reject: Reject) -> Iterator[str]:
    """The lines. A very long one comes in fragments, of which none ends inside a tag."""
    carried = ""
    for line in lines:
        if BAD in line:  # The line may have a tag that is needed.
            reject("bad_bytes", lines.number, BAD_BYTES)
            line = line.replace(BAD, "")
        line, carried = carried + line, ""
        if not line.endswith("\n") and (start := line.rfind("<", -_LONGEST_TAG)) >= 0:
            line, carried = line[:start], line[start:]
        yield line


def _text(markup: str) -> str:
    if "<" in markup:
        markup = _METADATA.sub(_BREAK, _UNSEEN.sub("", markup))
        if body := _body(markup):
            before, after = (_FIELD.sub(_if_title, part) for part in (markup[: body.start], markup[body.stop :]))
            markup = before + markup[body] + after
        parts = _TAG.sub(_in_place_of, markup).split(_BREAK)
        markup = "\n".join(filter(None, map(str.strip, parts)))
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), markup).strip()


def _body(markup: str) -> slice | None:
    """From the first start tag of a body to the last end tag of that name."""
    ends = {end[1].lower(): end.end() for end in _BODY_END.finditer(markup)}
    bodies = (slice(start.start(), ends.get(start[1].lower(), 0)) for start in _BODY_START.finditer(markup))
    return next((body for body in bodies if body.start < body.stop), None)


def _if_title(field: re.Match[str]) -> str:
    return field[0] if _TITLES.fullmatch(field[1]) or field[1].lower() in INLINE else _BREAK


def _in_place_of(tag: re.Match[str]) -> str:
    """A tag in the middle of a sentence leaves nothing, and any other ends a line."""
    name, text = tag[1], tag.string
    if name in INLINE or (name.lower() in INLINE and len(name) > 1):
        return ""
    if name.lower() in BLOCKS:
        return _BREAK
    if tag[0][1] == "/":
        return "" if _GOES_ON.match(text, tag.end()) else _BREAK
    if text[max(0, tag.start() - 100) : tag.start()].rstrip(" \t")[-1:] in ("", "\n", ">", _BREAK):
        return _BREAK
    if tag[0] == f"<{name}>" and text.find(f"</{name}>", tag.end(), tag.end() + _LONGEST_TAG) < 0:
        return tag[0]  # as in List<String>
    return _BREAK if tag[0][-2] == "/" else ""
