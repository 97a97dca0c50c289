"""Which encoding a file is in: the one that is named or declared, or else the one that chardet finds."""

import codecs
import re
import string

from mlm_pretrain.common import UserError
from mlm_pretrain.formats.problems import Unreadable

BAD = "\udcff"  # Stands for bytes that do not decode. No valid text has a lone surrogate.
BAD_BYTES = "it has bytes that do not fit the file's encoding. If that was mistaken, give --encoding."
MARK_BAD = "mlm_pretrain.mark_bad"
codecs.register_error(MARK_BAD, lambda error: (BAD, getattr(error, "end", 0)))

# Not all that chardet knows: some code pages take any bytes, and damaged UTF-8 would then pass for one of them.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WINDOWS = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254")
_CANDIDATES = ("ascii", *_UNICODE, "gb18030", "big5", "cp932", "euc-jp", "cp949", *_WINDOWS)
_UNSURE, _SURE = 0.02, 0.8  # of chardet's confidence
_LIKE_UTF8 = re.compile(rb"\xc3[\xa0-\xbc]|(?:[\xce-\xd9][\x80-\xbf]){3}|\xe2\x80|(?:[\xe3-\xec][\x80-\xbf]{2}){2}")
_PRINTABLE = string.printable.encode()
_ASCII_RUN = re.compile(rb"([\t-~]{12})[\t-~]+([\t-~]{12})")
_DECLARATION = re.compile(
    rb"""\s*(?=<).{0,2000}?<(?:\?xml|meta)\s[^>]*(?:encoding|charset)=["']?([\w-]+)""", re.I | re.S
)
# Files that go by the first name often use the extensions of the second.
_WIDER = {"gbk": "gb18030", "gb2312": "gb18030", "big5": "cp950", "utf-8-sig": "utf-8"}
_AS_BROWSERS_READ = _WIDER | {"iso8859-1": "cp1252", "shift_jis": "cp932", "euc_kr": "cp949", "ascii": None}


def checked(name: str | None) -> str | None:
    """The codec that --encoding names."""
    if name and not _codec(name):
        raise UserError(f"--encoding {name!r} is unknown. Use a name such as utf-8, gb18030 or big5.")
    return name and _WIDER.get(codec := _codec(name) or "", codec)


def of_charset(charset: str | None) -> str | None:
    """The codec of a charset that a page or a mail declares."""
    return _AS_BROWSERS_READ.get(codec := _codec(charset or "") or "ascii", codec)


def declared(head: bytes) -> str | None:
    if head.startswith("\ufeff".encode("gb18030")):
        return "gb18030"
    codec = of_charset(found[1].decode()) if (found := _DECLARATION.match(head)) else None
    return None if codec and codec.startswith("utf") else codec  # Editors write that, whatever they then save.


def detect(sample: bytes, named: str | None) -> str | None:
    """None while there is only ASCII. What is plainly Unicode overrules `named`, since one folder may hold both."""
    if not named and not sample.translate(None, _PRINTABLE) and not sample.startswith(b"%PDF"):
        return None
    import chardet

    # Long runs of ASCII fit every encoding, and would outvote the few bytes that tell. Only UTF-16 has zeros.
    evidence = sample if b"\0" in sample else _ASCII_RUN.sub(rb"\1 \2", sample.translate(None, b"\x02\x1a\x1b"))
    found = chardet.detect(evidence, include_encodings=_CANDIDATES, no_match_encoding="utf-8")
    name, confidence = checked(found["encoding"]), found["confidence"]
    if named and not (name in _UNICODE and confidence >= _SURE):
        is_binary = found["mime_type"] != "application/octet-stream" or sample.count(0) > 2  # A damaged line has few.
        name = named if name or not is_binary or named[:6] in ("utf-16", "utf-32") else None
    elif name and confidence < _UNSURE:
        raise _in_doubt()
    if not name:
        raise Unreadable("binary_file", "it is not text. Unpack or convert it; if it is text, give --encoding.")
    if name in ("utf-16", "utf-32"):  # These codecs would swallow the byte-order mark, which a place in a file counts.
        return name + ("-be" if sample.startswith((b"\xfe\xff", b"\0\0\xfe")) else "-le")
    return None if name == "ascii" and not named else name


def refuse_mojibake(data: bytes, detected: str | None) -> None:
    """One damaged line makes chardet take UTF-8 for a code page of Windows, in which all its other lines go wrong."""
    if detected in _WINDOWS and _LIKE_UTF8.search(data):
        raise _in_doubt()


def _in_doubt() -> Unreadable:
    return Unreadable("unknown_encoding", "its encoding is in doubt. Name it with --encoding, such as utf-8.")


def _codec(name: str) -> str | None:
    try:
        "a".encode(name).decode(name, errors="replace")  # Some codecs, such as idna, are not for files.
    except (LookupError, ValueError):
        return None
    return codecs.lookup(name).name
