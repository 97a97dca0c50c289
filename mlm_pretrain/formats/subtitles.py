"""SubRip and WebVTT, as the spoken text."""

import html
import re
from collections.abc import Iterator

from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.plain import without_bad_bytes
from mlm_pretrain.formats.problems import Reject

_TIMES = r"[ \t]*\d+(?::\d\d?){1,2}(?:[:.,]\d+ *--> *|\.\d{3},)\d+:\d\d?[:.,]\d"  # The comma is YouTube's.
START = re.compile(rf"\s*(?:WEBVTT\b|(?:.*\n){{0,4}}{_TIMES})")
_TIMING = re.compile(_TIMES)
_STYLING = re.compile(r"</?[A-Za-z\d][^<>]*>|\{\\[^{}]*\}")
_LINES = 500  # of a document


def rows(lines: Lines, reject: Reject) -> Iterator[Row]:
    """A cue is a piece of a sentence, so many make a document."""
    spoken: list[str] = []
    has_text = in_cue = False
    for line in without_bad_bytes(lines, reject):
        if _TIMING.match(line):
            if in_cue and spoken and spoken[-1].isdecimal():  # Not every file has a blank line before a cue's number.
                spoken.pop()
            in_cue, has_text = True, False
        elif line == "\n" and has_text:
            in_cue = False
            if len(spoken) >= _LINES:
                yield Row(lines.number, text="\n".join(spoken))
                spoken = []
        elif in_cue and (text := html.unescape(_STYLING.sub("", line)).strip()):
            has_text = True
            if [text] != spoken[-1:]:  # Captions that scroll show each line several times.
                spoken.append(text)
    if not lines.damage and lines.finished():
        yield Row(lines.number, text="\n".join(spoken))
