"""Tell which encoding some bytes are in, and admit it when they do not say.

charset-normalizer only suggests a name for a file that is refused. It has no answer once a line is damaged. Even given
only the undamaged runs beyond ASCII, it takes a few words of Chinese for Korean or Japanese if it may choose those, and
those for Chinese if it may not. Without a mark, it takes short texts in many encodings for UTF-16.
"""

import codecs
import functools
import re
from collections.abc import Callable
from contextlib import suppress

from mlm_pretrain.formats.problems import Unreadable

BAD = "\udcff"  # Stands for bytes that do not decode. No valid text has a lone surrogate.
MARK_BAD = "producer.mark_bad"
codecs.register_error(MARK_BAD, lambda error: (BAD, getattr(error, "end", 0)))

_MARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "gb18030")
_CHINESE = ("gb18030", "cp950")  # cp950 is Big5 as Windows writes it.
_CONTROLS = bytes([*range(0x08), *range(0x0E, 0x1A), *range(0x1C, 0x20)])
_CONTAINERS = re.compile(rb"%PDF-|PK\x03\x04|\x89PNG|\xff\xd8\xff|.{257}ustar[\0 ]", re.DOTALL)
_DECLARATION = re.compile(
    rb"""\s*(?=<).{0,2000}?<(?:\?xml|meta)\s[^>]*(?:encoding|charset)=["']?([\w-]+)""", re.I | re.S
)
# Files that people call GBK or Big5 often use later extensions. A byte-order mark decides for itself.
WIDER = {"gbk": "gb18030", "gb2312": "gb18030", "big5": "cp950", "utf-8-sig": "utf-8", "utf-32": "utf-32-le"}
_AS_BROWSERS_READ = WIDER | {"iso8859-1": "cp1252", "shift_jis": "cp932", "euc_kr": "cp949"}
_SURELY_UTF8 = 8  # characters beyond ASCII. So many of another encoding are UTF-8 too about once in a million times.
_NOT_ASCII = re.compile(r"[^\0-\x7f]")


def marked(head: bytes) -> str | None:
    """The encoding that a byte-order mark declares."""
    return next((name for name in _MARKED if head.startswith("\ufeff".encode(name))), None)


def declared(head: bytes) -> str | None:
    """The encoding that HTML or XML names. Converting a file leaves that as it was, so the bytes count for more."""
    with suppress(LookupError, UnicodeError):
        if (found := _DECLARATION.match(head)) and b"<a>".decode(named := found[1].decode()) == "<a>":
            name = codecs.lookup(named).name
            return None if name.startswith(("utf", "ascii", "idna")) else _AS_BROWSERS_READ.get(name, name)
    return None


def overruled(head: bytes, named: str) -> str:
    """The encoding of a file under --encoding. One folder may also hold UTF-8, or files that are not text."""
    if not named.startswith(("utf-16", "utf-32")) and (b"\0" in head or _CONTAINERS.match(head)):
        refuse_binary(head)
    good, bad = _utf8_counts(_decode(head, "utf-8"))
    if good >= _SURELY_UTF8 * (1 + bad):
        return "utf-8"
    return detect_utf16(head) or "utf-16-le" if named == "utf-16" else named  # That name leaves the byte order open.


def detect_utf16(head: bytes) -> str | None:
    head = head[:4096]
    if len(head) < 4 or not head.strip(b"\0"):
        return None
    for name, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if _control_share(high) > 0.8 and _control_share(low) < 0.4:  # An alphabet: its high bytes are small.
            return name
    if b"\0" in head or BAD in _decode(head, "utf-8"):
        for name in ("utf-16-le", "utf-16-be"):
            text = _decode(head, name)
            if sum(c in _common() or c.isspace() or " " < c <= "~" for c in text) > 0.85 * len(text):
                return name
    return None


def refuse_binary(head: bytes) -> None:
    noisy = _control_share(head) > 0.05 and not _few_lines(head, _control_share)
    if noisy or _CONTAINERS.match(head):
        raise Unreadable("binary_file", "it is not text. Unpack or convert it; if it is text, give --encoding.")


def detect(sample: bytes, declared: str | None = None) -> str | None:
    """UTF-8, GB18030 or Big5. None if the sample is ASCII but for a few stray bytes, which cost only their lines."""
    if sample.isascii():
        return None
    text = _decode(sample, "utf-8")
    good, bad = _utf8_counts(text)
    if good > bad:
        return "utf-8"
    if not bad:
        return None
    # Most GB18030 is valid Big5, and the other way round. The wrong one gives rare characters.
    (second, _), (best, name) = sorted((_everyday_share(_decode(sample, name)), name) for name in _CHINESE)
    if best >= 0.8 and best - second >= 0.12:
        return name
    if declared and BAD not in _decode(sample, declared):
        return declared
    if _few_lines(sample, lambda line: BAD in _decode(line, "utf-8")) or (best < 0.8 and bad < max(9, len(text) / 10)):
        return None
    likely = "gb18030 or big5" if second >= 0.8 and bad < 200 else _guess(sample)
    hint = f"; it may be {likely}" if likely else ""
    raise Unreadable("unknown_encoding", f"its encoding is in doubt: it is not UTF-8{hint}. Name it with --encoding.")


def _utf8_counts(text: str) -> tuple[int, int]:
    """The characters beyond ASCII that decoded, and those that did not."""
    bad = text.count(BAD)
    return len(text) - len(text.encode("ascii", "ignore")) - bad, bad


def _few_lines(sample: bytes, is_bad: Callable[[bytes], object]) -> bool:
    """Whether the fault is in a third of the lines at most, so that the others are worth reading."""
    lines = [line for line in sample.splitlines() if line.strip()]
    return 3 * sum(bool(is_bad(line)) for line in lines) <= len(lines)


def _decode(sample: bytes, name: str) -> str:
    return codecs.getincrementaldecoder(name)(MARK_BAD).decode(sample)  # The sample may end inside a character.


def _control_share(data: bytes) -> float:
    return 1 - len(data.translate(None, _CONTROLS)) / len(data) if data else 0.0


def _everyday_share(text: str) -> float:
    if not re.search(r"[\u3000-\u9fff]{2}", text):  # An accented letter and its neighbour make one such character.
        return 0.0
    characters = _NOT_ASCII.findall(text)
    return sum(map(_common().__contains__, characters)) / len(characters)


@functools.cache
def _common() -> frozenset[str]:
    """The punctuation and the frequent characters of both standards, which each lists in a block of its own."""
    blocks = {
        "gb2312": [(0xA1A1, 0xA1FE), (0xA3A1, 0xA3FE), (0xB0A1, 0xD7F9)],
        "cp950": [(0xA140, 0xA17E), (0xA440, 0xC67E)],
    }
    codes = ((name, code) for name, ranges in blocks.items() for low, high in ranges for code in range(low, high + 1))
    return frozenset(_NOT_ASCII.findall("".join(code.to_bytes(2).decode(name, "ignore") for name, code in codes)))


def _guess(sample: bytes) -> str | None:
    import charset_normalizer

    match = charset_normalizer.from_bytes(sample[: sample.rfind(b"\n") + 1] or sample).best()
    return match.encoding if match else None
