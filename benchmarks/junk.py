"""Kinds of junk for screening.py, made from nothing or from English, Chinese and Russian text.

The screen's signs may be chosen on any kind but those in SET_ASIDE. A kind that has been used so must leave that set.
"""

import base64
import binascii
import codecs
import gzip
import quopri
import re
import string
import uuid
from pathlib import Path
from urllib.parse import quote

import numpy as np

CHARACTERS = 400_000
# Drawn by lot, as half of the further kinds, before any of those was screened.
SET_ASIDE = {
    "mashed keys",
    "DNA",
    "protein",
    "uuencode",
    "percent-encoded Chinese",
    "escaped Russian",
    "quoted-printable Russian",
    "Chinese as character references",
    "gzip read as cp437",
    "printable bytes of gzip",
    "machine code read as Latin-1",
    "letters shuffled in words",
    "Chinese characters shuffled",
    "SVG paths",
    "random Hangul",
    "Russian in UTF-8 read as cp866",
}


def kinds(english, chinese, russian, rng):
    """The common kinds and the further ones: by name, a function that makes the text."""

    def lines(make):
        return "\n".join(make() for _ in range(CHARACTERS // 20))

    def drawn(items, fewest, most=0, between=""):
        return between.join(rng.choices(items, k=rng.randint(fewest, most or fewest)))

    def words(letters):
        return lines(lambda: " ".join(drawn(letters, 2, 9) for _ in range(8)))

    def shuffled(items, between):
        return between.join(rng.sample(items, len(items)))

    def misread(text, written, read):
        return lambda: text.encode(written, "ignore").decode(read, "replace")

    def block(first, last):
        return [*map(chr, range(first, last))]

    def mashed():
        row = rng.choice(["qwertyuiop", "asdfghjkl", "asdfghjkl", "zxcvbnm"])
        return "".join(row[rng.randrange(len(row) - 2) :][: rng.randint(2, 4)] for _ in range(rng.randint(1, 4)))

    def point():
        return f"{rng.uniform(0, 600):.2f} {rng.uniform(0, 600):.2f}"

    def noisy(match):
        return rng.choice("il1|.,'~oc0mnrt;") if rng.random() < 0.5 else match[0]

    def enciphered(match):
        return chr(97 + (ord(match[0]) + key[match.start() % len(key)]) % 26)

    stock = rng.sample([line[:80] for line in english.splitlines() if len(line) > 30], 12)
    noise, key, prose = rng.randbytes(CHARACTERS), rng.randbytes(11), english.split()
    packed, start = gzip.compress(english.encode(), mtime=0), rng.randrange(10**6)
    keywords = rng.sample(prose, 150)
    common = {
        "base64": lambda: base64.encodebytes(noise).decode(),
        "base64 of text": lambda: base64.encodebytes(english.encode()).decode(),
        "hex dump": lambda: lines(lambda: rng.randbytes(16).hex(" ")),
        "identifiers": lambda: lines(lambda: str(uuid.UUID(bytes=rng.randbytes(16)))),
        "table of numbers": lambda: lines(lambda: ", ".join(f"{rng.gauss(0, 50):.3f}" for _ in range(8))),
        "counting": lambda: " ".join(map(str, range(start, start + CHARACTERS // 4))),
        "one line repeated": lambda: lines(lambda: stock[0]),
        "boilerplate": lambda: lines(lambda: rng.choice(stock)),
        "shuffled words": lambda: "\n".join(shuffled(line.split(), " ") for line in english.splitlines()),
        "Chinese in UTF-8 read as cp1252": misread(chinese, "utf-8", "cp1252"),
        "Chinese in GB18030 read as Latin-1": misread(chinese, "gb18030", "latin-1"),
        "Chinese in GB18030 read as UTF-8": misread(chinese, "gb18030", "utf-8"),
        "Chinese in UTF-8 read as GBK": misread(chinese, "utf-8", "gbk"),
        "Russian in cp1251 read as Latin-1": misread(russian, "cp1251", "latin-1"),
        "Russian in UTF-8 read as cp1251": misread(russian, "utf-8", "cp1251"),
    }
    return common, {
        "random letters": lambda: words(string.ascii_lowercase),
        "mashed keys": lambda: lines(lambda: " ".join(mashed() for _ in range(5))),
        "DNA": lambda: lines(lambda: drawn("ACGT", 70)),
        "protein": lambda: lines(lambda: drawn("AACDEEFGGHIKLLLMNPQRSSTVVWY", 60)),
        "ROT13": lambda: codecs.encode(english, "rot13"),
        "Vigenère cipher": lambda: re.sub("[a-z]", enciphered, english.lower()),
        "base85": lambda: "\n".join(re.findall(".{76}", base64.b85encode(noise).decode())),
        "base32": lambda: "\n".join(re.findall(".{64}", base64.b32encode(noise).decode())),
        "uuencode": lambda: lines(lambda: binascii.b2a_uu(rng.randbytes(45)).decode().strip()),
        "percent-encoded Chinese": lambda: quote(chinese, safe="\n"),
        "escaped Russian": lambda: russian.encode("ascii", "backslashreplace").decode(),
        "quoted-printable Russian": lambda: quopri.encodestring(russian.encode()).decode(),
        "Chinese as character references": lambda: chinese.encode("ascii", "xmlcharrefreplace").decode(),
        "gzip read as cp437": lambda: packed.decode("cp437"),
        "gzip read as UTF-16": lambda: packed.decode("utf-16-le", "replace"),
        "printable bytes of gzip": lambda: b"\n".join(re.findall(rb"[ -~]{2,}", packed + noise)).decode(),
        "machine code read as Latin-1": lambda: Path(np.random.mtrand.__file__).read_bytes().decode("latin-1"),
        "letters shuffled in words": lambda: re.sub("[A-Za-z]+", lambda word: shuffled(word[0], ""), english),
        "Chinese characters shuffled": lambda: "\n".join(shuffled(line, "") for line in chinese.splitlines()),
        "keyword stuffing": lambda: lines(lambda: drawn(keywords, 5, 20, " ")),
        "stuck generation": lambda: lines(lambda: f"{' '.join(prose[(at := rng.randrange(9999)) : at + 4])} " * 40),
        "OCR noise": lambda: re.sub("[A-Za-z]", noisy, english),
        "SVG paths": lambda: lines(lambda: f'<path d="M{" C".join(point() for _ in range(20))} Z"/>'),
        "PDF operators": lambda: lines(lambda: f"{point()} {rng.choice(['m', 'l', 'l', 'Td', 're f', 'cm', 'l S'])}"),
        "ASCII art": lambda: lines(lambda: "".join(rng.choice("  .:-=+*#%@oOMW") * rng.randint(1, 6) for _ in key)),
        "Morse code": lambda: re.sub(r"\w", lambda it: f"{ord(it[0]) % 31:b} ".translate({48: ".", 49: "-"}), english),
        "random Hangul": lambda: words(block(0xAC00, 0xD7A4)),
        "random emoji": lambda: lines(lambda: drawn(block(0x1F600, 0x1F650), 5, 30)),
        "Russian in cp1251 read as KOI8-R": misread(russian, "cp1251", "koi8-r"),
        "Russian in UTF-8 read as Mac Roman": misread(russian, "utf-8", "mac-roman"),
        "Russian in UTF-8 read as cp866": misread(russian, "utf-8", "cp866"),
        "Chinese in GBK read as Shift JIS": misread(chinese, "gbk", "sjis"),
    }
