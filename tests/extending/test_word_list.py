"""A words file, as people type and save it."""

import pytest

from mlm_pretrain.common import UserError
from mlm_pretrain.extending.word_list import read_words

WORDS = ["IL-6", "C#", "#tag", "1,25-dihydroxyvitamin", "naïve", "atrial fibrillation", "interleukin 6", "心肌梗死"]


def read(tmp_path, data):
    (path := tmp_path / "words.txt").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_words(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, end):
    assert read(tmp_path, end.join(WORDS).encode(encoding)) == WORDS


def test_what_surrounds_a_word_is_not_part_of_it(tmp_path):
    lines = ["# drugs", "", "  IL-6\t", "- C#", '"#tag",,', "1,25-dihydroxyvitamin;", "2. nai\u0308ve\u200b", "IL-6"]
    lines += ["atrial\xa0 fibrillation", "“interleukin 6”", "心肌梗死 100 n", ",,"]
    assert read(tmp_path, "\n".join(lines)) == WORDS


@pytest.mark.parametrize("line", ["aspirin, statin", "a,b,c", "aspirin\t12", "aspirin,12", "心肌、梗死", "word " * 30])
def test_a_line_with_more_than_a_word_is_named(tmp_path, line):
    with pytest.raises(UserError, match="line 2 is not one word"):
        read(tmp_path, f"fine\n{line}\n")


@pytest.mark.parametrize(
    ("data", "cause"), [("心肌梗死".encode("gbk"), "Save it as UTF-8"), (b"\n# none\n", "no words")]
)
def test_a_file_without_readable_words_is_refused(tmp_path, data, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, data)
