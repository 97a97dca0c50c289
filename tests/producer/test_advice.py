"""A file that only looks like something else gets one warning that names a flag. Prose and code get none."""

import gzip
import json
import sysconfig
import textwrap
from pathlib import Path

import pytest

from tests.producer.reading import read_file, texts_in
from tests.producer.shards import tokens_in, tokens_of, write
from tests.support import ROOT
from tests.text.samples import chinese, documents

ENGLISH, CHINESE = documents(6, 1), documents(6, 2, chinese)
TAGGED = "Oslo\tB-LOC\nhas\tO\nrain\tO\n.\tO\n\n" * 3
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"


def labelled(texts, mark="\t"):
    return "".join(f"{number % 2}{mark}{text}\n" for number, text in enumerate(texts))


@pytest.mark.parametrize(
    ("contents", "flag", "settings", "texts"),
    [
        (labelled(CHINESE), "--text-field 2", {"text_field": "2"}, CHINESE),
        (labelled(ENGLISH, ","), "--text-field 2", {"text_field": "2"}, ENGLISH),
        ("".join(f"{text}\tsport\n" for text in ENGLISH), "--text-field 1", {"text_field": "1"}, ENGLISH),
        ("label\ttext_a\n" + labelled(CHINESE), "'label', 'text_a'. Name", {"text_field": "text_a"}, CHINESE),
        (TAGGED, "--format conll", {"format": "conll"}, ["Oslo has rain ."] * 3),
        ("It PRP\nfell VBD\n. .\n\n" * 3, "--format conll", {"format": "conll"}, ["It fell ."] * 3),
        ("<div>\n<p>Ba.</p>\n<p>Da.</p>\n</div>\n", "--format html", {"format": "html"}, ["Ba.\nDa."]),
        ('[["Ba.", "Da."], ["Ki.", "Mo."]]', "--format json", {"format": "json"}, ["Ba.\nDa.", "Ki.\nMo."]),
    ],
    ids=["tabs", "commas", "label last", "header", "conll", "tags", "html", "json"],
)
def test_the_flag_that_is_named_gives_the_text(contents, flag, settings, texts):
    [advice] = read_file("a.txt", contents).advice
    assert flag in advice
    assert texts_in("a.txt", contents, **settings) == texts
    assert texts_in("a.txt", contents, format="text", document="file") == [contents.strip()]


def test_conll_that_is_called_a_table():
    assert "--format conll" in read_file("a.tsv", TAGGED).advice[0]


def test_advice_is_given_once_for_all_files_and_passes(tmp_path, produce):
    for name in "abc":
        write(tmp_path / "texts" / f"{name}.txt", labelled(CHINESE))
    result = produce(tmp_path / "texts", "--passes", 2, "--tokenizer", tmp_path / "new", "--train-tokenizer", 100)
    [line] = [line for line in result.log.splitlines() if "--text-field 2" in line]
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
        "all: a.o\n\tcc -o a a.o\n\tstrip a\n\tls -l a\n\techo it is done\n",
    ],
    ids=["paragraphs", "wrapped", "indented", "commas", "speech", "brackets", "make"],
)
def test_prose_is_taken_as_it_is_without_a_word(text):
    assert texts_in("a.txt", text) == [paragraph.strip() for paragraph in text.split("\n\n")]


def test_real_code_and_prose_get_no_advice():
    paths = [*Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"), *ROOT.glob("docs/*.md"), ROOT / "run.sh"]
    assert len(paths) > 50
    for path in paths:
        result = read_file("unnamed", path.read_bytes()[:20_000], document="paragraph")
        assert (result.advice, result.cursors[-1].markup) == ([], None), path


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
