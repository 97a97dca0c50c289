"""Mail, as each message's subject and body. A file is one message, or an mbox of many."""

import email
import email.policy
import re
from collections.abc import Iterator
from email.message import MIMEPart

from mlm_pretrain.formats import encodings, pages
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.lines import Lines
from mlm_pretrain.formats.problems import MAX_RECORD, Reject, Unreadable

AS_BYTES = "iso8859-1"  # Each message has its own charset, so the file's lines are decoded in a way that loses nothing.
_SEPARATOR = re.compile(r"From \S.*? +[A-Z][a-z]{2},? +\w+ +\w+ .*\d:\d\d")  # the sender, the day and the time
_HEADERS = re.compile(rb"(?:\xef\xbb\xbf)?(?:From .*\n)?(?:[A-Za-z][\w-]*:.*\n(?:[ \t].*\n)*)+")
_OF_MAIL = re.compile(rb"(?im)^(from|subject|received|return-path|delivered-to|message-id|mime-version|x-[\w-]+):")


def is_mail(head: bytes, name: str) -> bool:
    if name.lower().endswith((".eml", ".mbox")):
        return True
    return (headers := _HEADERS.match(head)) is not None and len(set(_OF_MAIL.findall(headers[0]))) > 1


def rows(lines: Lines, encoding: str | None, reject: Reject) -> Iterator[Row]:
    parts: list[str] = []
    size = 0
    for line in lines:
        if _SEPARATOR.match(line):
            yield from _message(parts, lines.number, encoding, reject)
            parts, size = [], 0
        elif (size := size + len(line)) <= MAX_RECORD:
            parts.append(line[1:] if line.startswith(">From ") else line)
        elif size - len(line) <= MAX_RECORD:  # The text comes before the attachments.
            reject("too_large", lines.number, f"only the first {MAX_RECORD:,} bytes of this message are read.")
    if not lines.damage and lines.finished():
        yield from _message(parts, lines.number, encoding, reject)


def _message(parts: list[str], line: int, encoding: str | None, reject: Reject) -> Iterator[Row]:
    data = "".join(parts).encode(AS_BYTES).removeprefix(b"\xef\xbb\xbf")
    try:
        message = email.message_from_bytes(data, policy=email.policy.default)
        body = message.get_body(("plain", "html"))
        yield Row(line, text=f"{message.get('subject', '')}\n{_text(body, encoding, line, reject) if body else ''}")
    except (Unreadable, ValueError, LookupError, AttributeError) as error:  # `email` raises these on broken headers.
        reject("bad_row", line, f"cannot decode the message that ends here: {error}")


def _text(body: MIMEPart, encoding: str | None, line: int, reject: Reject) -> str:
    data = body.get_payload(decode=True)
    assert isinstance(data, bytes)
    codec = encodings.of_charset(body.get_content_charset()) or encodings.detect(data, encoding) or "ascii"
    if encodings.BAD in (text := data.decode(codec, encodings.MARK_BAD)):
        reject("bad_bytes", line, f"the message that ends here has bytes that are not {codec}, which are left out.")
    text = text.replace(encodings.BAD, "").replace("\r\n", "\n")
    return pages.main_text(text) if body.get_content_subtype() == "html" else text
