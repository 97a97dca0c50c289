"""A words file, as people type and save it."""

import gzip
import json

import pytest

from mlm_pretrain.common import UserError
from mlm_pretrain.formats.word_lists import read_words
from tests.formats.reading import workbook, zipped

WORDS = ["IL-6", "C#", "#tag", "1,25-dihydroxyvitamin", "naïve", "atrial fibrillation", "interleukin 6", "心肌梗死"]


def entries(tmp_path, data, name="words.txt"):
    (path := tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_words(path, "--words")


def read(tmp_path, data):
    return list(entries(tmp_path, data))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gb18030"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, end):
    assert read(tmp_path, end.join(WORDS).encode(encoding)) == WORDS


def test_what_surrounds_a_word_is_not_part_of_it(tmp_path):
    lines = ["# drugs", "", "  IL-6\t", "- C#", '"#tag",,', "1,25-dihydroxyvitamin;", "2. nai\u0308ve\u200b", "IL-6"]
    lines += ["atrial\xa0 fibrillation", "“interleukin 6”", "心肌梗死 100 n", ",,"]
    assert read(tmp_path, "\n".join(lines)) == WORDS


@pytest.mark.parametrize("line", ["aspirin, statin", "a,b,c", "心肌、梗死", "word " * 30])
def test_a_line_with_more_than_a_word_is_named(tmp_path, line):
    with pytest.raises(UserError, match="line 2 is not one word"):
        read(tmp_path, f"fine\n{line}\n")


COUNTED = {"tacrolimus": 412, "heart attack": 7, "type 2 diabetes": None, "心肌梗死": 1200, "阿司匹林": None}
SAVED = {
    "a.txt": "tacrolimus 412\nheart attack 7 n\ntype 2 diabetes\n心肌梗死 1200 n\n阿司匹林 nz\n",
    "tabs.txt": "word\tcount\n" + "".join(f"{word}\t{count or ''}\n" for word, count in COUNTED.items()),
    "a.csv": "My words\n\nTerm;Count\n" + "".join(f"{word};{count or ''}\n" for word, count in COUNTED.items()),
    "no header.csv": "".join(f"{word},{count or ''}\n" for word, count in COUNTED.items()),
    "a.xlsx": workbook({"words": [["word", "frequency"], *COUNTED.items()]}),
    "ids.csv": "id,word,n\n" + "".join(f"9,{word},{count or ''}\n" for word, count in COUNTED.items()),
    "one column.xlsx": workbook({"words": [[f"{word} {count or ''}"] for word, count in COUNTED.items()]}),
    "capitals.txt": "tacrolimus 412 NN\nheart attack 7 PROPN\ntype 2 diabetes\n心肌梗死 1200\n阿司匹林\n",
    "pairs.json": json.dumps([*COUNTED.items()]),
    "a.json": json.dumps([{"word": word, "count": count} for word, count in COUNTED.items()]),
}
SAVED |= {"a.txt.gz": gzip.compress(SAVED["a.txt"].encode()), "a.zip": zipped({"a.csv": SAVED["a.csv"]})}


@pytest.mark.parametrize("name", SAVED)
def test_a_frequency_and_a_tag_are_no_part_of_the_word(tmp_path, name):
    assert entries(tmp_path, SAVED[name], name) == COUNTED


def test_a_word_that_could_name_a_column_loses_no_words(tmp_path):
    assert list(entries(tmp_path, "aspirin\ntopic\nstatin\n", "a.csv")) == ["aspirin", "topic", "statin"]


def test_a_counter_in_json(tmp_path):
    assert entries(tmp_path, '{"heart attack": 7, "statin": 12}', "a.json") == {"heart attack": 7, "statin": 12}


def test_a_file_without_words_is_refused(tmp_path):
    with pytest.raises(UserError, match="no words"):
        read(tmp_path, "\n# none\n")
