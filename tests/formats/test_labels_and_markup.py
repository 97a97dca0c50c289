"""Labels and markup are never trained: such a file is read rightly, or refused. Prose and code stay as they are."""

import gzip
import json
import sysconfig
import textwrap
from pathlib import Path

import pytest

from tests.formats.reading import read_file, texts_in, zipped
from tests.producer.shards import tokens_in, tokens_of, write
from tests.support import ROOT
from tests.text.samples import chinese, documents

ENGLISH, CHINESE = documents(6, 1), documents(6, 2, chinese)
TAGGED = "Oslo\tB-LOC\nhas\tO\nrain\tO\n.\tO\n\n" * 3
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"


def labelled(texts, mark="\t"):
    return "".join(f"{number % 2}{mark}{text}\n" for number, text in enumerate(texts))


WORD_ROWS = [(number, *row.split()) for number in range(3) for row in TAGGED.split("\n")[:4]]
SUBRIP = (
    "1\n00:00:01,000 --> 00:00:02,500\n<i>Ba da</i>\n{\\an8}ki.\n\n2\n00:00:03,000 --> 00:00:04,000\nMo &amp; nu.\n"
)
WEBVTT = (
    "WEBVTT - Film\n\nNOTE No.\n\nSTYLE\n::cue { color: red }\n\nintro\n00:01.000 --> 00:02.000 align:start\n"
    "<v Bo>Ba<00:01.500><c> da</c>\n\n00:02.000 --> 00:03.000\nBa da\nki.\n\n00:03.000 --> 00:04.000\nMo & nu.\n"
)
READ_RIGHTLY = {
    "tabs": (labelled(CHINESE), CHINESE),
    "commas": (labelled(ENGLISH, ","), ENGLISH),
    "a number and a space": (labelled(ENGLISH, " "), ENGLISH),
    "a number and unquoted commas": (labelled([*ENGLISH, "Ba, da, ki."], ","), [*ENGLISH, "Ba, da, ki."]),
    "a space and a number": ("".join(f"{text} {n % 2}\n" for n, text in enumerate(ENGLISH)), ENGLISH),
    "sorted by label": ("".join(f"0 {text}\n" for text in ENGLISH * 4), ENGLISH * 4),
    "a word before Chinese": ("".join(f"{'体财'[n % 2]} {text}\n" for n, text in enumerate(CHINESE)), CHINESE),
    "phrases as labels": ("".join(f'"{text}",top up failed\n' for text in ENGLISH), ENGLISH),
    "Weibo": ("北0\tB-LOC\n京1\tI-LOC\n好0\tO\n\n" * 2, ["北京好"] * 2),
    "tokens": ('{"tokens": ["It", "fell"], "ner_tags": [0, 0]}\n' * 2, ["It fell"] * 2),
    "sbv": ("0:00:00.599,0:00:04.160\nIn\n1984\n\n0:00:04.160,0:00:06.770\n\nit fell\n", ["In\n1984\nit fell"]),
    "bars": (labelled(ENGLISH, " ||| "), ENGLISH),
    "Toutiao": ("".join(f"65{n}_!_news_!_{text}\n" for n, text in enumerate(CHINESE)), CHINESE),
    "label last": ("".join(f"{text}\tsport\n" for text in ENGLISH), ENGLISH),
    "header": ("label\ttext_a\n" + labelled(CHINESE), CHINESE),
    "fastText": ("".join(f"__label__a __label__{n} {text}\n" for n, text in enumerate(ENGLISH)), ENGLISH),
    "fastText, label last": ("".join(f"{text}\t__label__a\n" for text in CHINESE), CHINESE),
    "entities": (TAGGED, ["Oslo has rain ."] * 3),
    "entities by sentence id": ("".join("{},{},{}\n".format(*row) for row in WORD_ROWS), ["Oslo has rain ."] * 3),
    "parts of speech": ("It PRP\nfell VBD\n. .\n\n" * 3, ["It fell ."] * 3),
    "word/tag": ("The/at 1/2/cd rain/nn fell/vbd ./.\n\n" * 2, ["The 1/2 rain fell ."] * 2),
    "word_TAG": ("The_DT rain_NN fell_VBD ._.\n" * 2, ["The rain fell ."] * 2),
    "Chinese word/tag": ("19980101-01-001-001/m  [北京/ns  大学/n]nt  好/a  。/w\n" * 2, ["北京大学好。"] * 2),
    "html": ("<div>\n<p>Ba.</p>\n<p>Da.</p>\n</div>\n", ["Ba.\nDa."]),
    "json": ('[["Ba.", "Da."], ["Ki.", "Mo."]]', ["Ba.\nDa.", "Ki.\nMo."]),
    "srt": (SUBRIP, ["Ba da\nki.\nMo & nu."]),
    "vtt": (WEBVTT, ["Ba da\nki.\nMo & nu."]),
}


@pytest.mark.parametrize("kind", READ_RIGHTLY)
def test_only_the_text_is_taken_unless_the_user_wants_it_all(kind):
    contents, texts = READ_RIGHTLY[kind]
    assert texts_in("a.txt", contents) == texts_in("a.zip", zipped({"a": contents.encode("utf-16")})) == texts
    assert texts_in("a.txt", contents, format="text", document="file") == [contents.strip()]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ('<mediawiki xmlns="a"><page><text>{{A}} [[b|c]]</text></page></mediawiki>', "wikiextractor"),
        ('<?xml version="1.0"?>\n<article><front><article-meta>7</article-meta></front><p>Ba.</p></article>', "JATS"),
        ('<?xml version="1.0"?>\n<posts>\n<row Id="1" Body="Ba da." />\n</posts>', "in attributes"),
    ],
)
@pytest.mark.parametrize("format", [None, "xml"])
def test_xml_that_no_flag_makes_text_of(contents, cause, format):
    result = read_file("a.xml", contents, format=format)
    assert (result.texts, result.rejected) == ([], ["markup"]) and cause in result.said


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("WARC/1.0\nWARC-Type: response\n\nBa da.", "WARC"),
        ("{\\rtf1\\ansi Ba da.}", "RTF"),
        ("{{Infobox tea}}\nIt is a [[beverage|drink]].<ref>Ba</ref>", "wiki markup"),
        ("".join(f"{one}\t{other}\n" for one, other in zip(ENGLISH, CHINESE, strict=True)), "--text-field"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(contents, cause):
    result = read_file("a.txt", contents)
    assert result.texts == [] and cause in result.said


def test_conll_that_is_called_a_table():
    assert texts_in("a.tsv", TAGGED) == ["Oslo has rain ."] * 3


def test_code_is_no_table_whatever_its_lines_look_like():
    code = "\n".join(f'Name{n}\t= "{text}"' for n, text in enumerate(ENGLISH))
    assert texts_in("a.go", code, document="file") == [code]


def test_a_header_above_a_row_that_is_longer_than_the_sample():
    assert read_file("a.csv", f'text,label\n"{"Ba da. " * 10_000}",x\n').texts[0].startswith("Ba da.")


def test_the_field_that_was_found_stays_when_the_file_grows():
    rows = [json.dumps({"id": number, "abstract": text}) + "\n" for number, text in enumerate(ENGLISH)]
    first, late = read_file("a.jsonl", "".join(rows)), '{"title": "Zu zu.", "abstract": "Ok"}\n'
    assert read_file("a.jsonl", "".join(rows) + late, first.cursors[-1]).texts == ["Ok"]


def test_the_column_is_named_once_for_all_files_and_passes(tmp_path, produce):
    for name in "abc":
        write(tmp_path / "texts" / f"{name}.txt", labelled(CHINESE))
    result = produce(tmp_path / "texts", "--passes", 2, "--tokenizer", tmp_path / "new", "--train-tokenizer", 100)
    [line] = [line for line in result.log.splitlines() if "taken from '2'" in line]
    assert "warning" in line.lower() and ".txt: " in line


@pytest.mark.parametrize(
    "text",
    [
        "\n\n".join(ENGLISH),
        textwrap.fill(" ".join(documents(40))),
        "\n\n".join(f"\t{text}" for text in ENGLISH),
        "\n\n".join(f"Well, {text}" for text in ENGLISH),
        "\n\n".join(f'"{text}"' for text in ENGLISH),
        "[1] Ba da.\n\n<Ki> mo.\n\nThe <doc> tag.",
        "".join(f"{number}. {text}\n\n" for number, text in enumerate(ENGLISH)).strip(),
        "src/a.py src/b.py tests/test_a.py\n\nuser_id user_name last_login first_seen and/or his/her",
        "Notes\n10:30 --> 11:00 with Bo\n\nIt grows.",
        "Subject: tea\n\nIt grows.",
        "all: a.o\n\tcc -o a a.o\n\tstrip a\n\tls -l a\n\techo it is done\n",
    ],
    ids=["paragraphs", "wrapped", "indented", "commas", "speech", "brackets", "list", "paths", "times", "note", "make"],
)
def test_prose_is_taken_as_it_is_without_a_word(text):
    assert texts_in("a.txt", text) == [paragraph.strip() for paragraph in text.split("\n\n")]


def test_real_code_and_prose_are_plain_text():
    paths = [*Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"), *ROOT.glob("docs/*.md"), ROOT / "run.sh"]
    assert len(paths) > 50
    for path in paths:
        result = read_file("unnamed", path.read_bytes()[:20_000], document="paragraph")
        assert (result.advice, result.cursors[-1].apparent) == ([], None), path


@pytest.mark.parametrize(
    "contents",
    [json.dumps(CHINESE), json.dumps(CHINESE, ensure_ascii=False, indent=1), "\n".join(map(json.dumps, CHINESE))],
    ids=["array", "indented", "lines"],
)
def test_json_strings_are_read_under_any_name(contents):
    assert texts_in("a.txt", contents) == CHINESE


def test_a_long_array_of_strings_is_known_wherever_its_head_ends():
    for shift in range(7):
        texts = ["b" * shift + "a", *CHINESE * 90]
        assert read_file("a.txt", json.dumps(texts)).texts == texts


def test_git_lfs_pointers_are_refused_until_they_are_pulled(tmp_path, produce):
    folder = tmp_path / "texts"
    for name in ("a.txt", "b.txt.gz", "c.parquet"):
        write(folder / name, POINTER.replace("\n", "\r\n") if name == "a.txt" else POINTER)
    refused = produce(folder, status=2)
    assert "git lfs pull" in refused.log.splitlines()[-1] and not refused.records
    write(folder / "b.txt.gz", gzip.compress(ENGLISH[0].encode()))
    pulled = produce(folder, spool=refused.spool)
    assert tokens_in(pulled.records) == tokens_of(ENGLISH[:1]) and pulled.summary["rejected"] == {"lfs_pointer": 2}


def test_a_program_is_not_taken_for_utf_16():
    assert read_file("a.so", b"\x7fELF\2\1\1" + bytes(2000) + b"@\0" * 50).rejected == ["binary_file"]
