"""A file is read in its own encoding or refused, and never as something else."""

import pytest

from tests.formats.reading import read_file, texts_in
from tests.text.samples import chinese, documents

ENGLISH = documents(600)  # more than is looked at first
RUSSIAN = "Москва является столицей России и самым большим городом страны."


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RUSSIAN, "cp1251"),
        ("東京は日本の首都であり、多くの人が住んでいます。", "shift_jis"),
        ("대한민국의 수도는 서울이다.", "cp949"),
        ("我们喜欢学习历史和文化。", "gbk"),
        ("我們今天在圖書館學習歷史和文化。", "big5"),
        ("Le café de la gare est très bon, même en été.", "cp1252"),
        ("I can’t find my card, and it costs £5.", "cp1252"),
    ],
)
@pytest.mark.parametrize("before", [[], ENGLISH], ids=["at once", "after much ASCII"])
def test_common_encodings_are_found(text, encoding, before):
    assert read_file("a.txt", "\n\n".join([*before, text]).encode(encoding)).texts == [*before, text]


@pytest.mark.parametrize("encoding", ["koi8-r", "cp866", "iso8859-5"])
def test_what_chardet_is_unsure_of_needs_the_flag(encoding):
    result = read_file("a.txt", contents := RUSSIAN.encode(encoding))
    assert (result.texts, result.rejected) == ([], ["unknown_encoding"]) and "--encoding" in result.said
    assert texts_in("a.txt", contents, encoding=encoding) == [RUSSIAN]


def test_a_damaged_line_of_chinese_utf_8_costs_that_line():
    texts = [f"这是{text}" for text in documents(20, 0, chinese)]
    result = read_file("a.txt", b"Bad \xff byte.\n\n" + "\n\n".join(texts).encode())
    assert (result.texts, result.rejected) == (texts, ["bad_bytes"])


@pytest.mark.parametrize("between", [[], ENGLISH * 3], ids=["near", "far"])
def test_a_damaged_line_never_makes_mojibake_of_western_utf_8(between):
    contents = b"A caf\xe9 in the town.\n\n" + "\n\n".join([*between, "It’s très bon."]).encode()
    result = read_file("a.txt", contents)
    assert result.rejected == ["unknown_encoding"] and not any("Ã" in text for text in result.texts)
    assert read_file("a.txt", contents, encoding="utf-8").texts == [*between, "It’s très bon."]


def test_a_log_in_colour_is_text():
    assert texts_in("a.log", "\x1b[1mBa\x1b[0m da.") == ["\x1b[1mBa\x1b[0m da."]
