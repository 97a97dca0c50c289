"""Plain text with a text on each line is read by line, and any other by paragraphs."""

import random
import sysconfig
import textwrap
from pathlib import Path

import pytest

from tests.formats.reading import read_file, texts_in, zipped
from tests.producer.shards import append, ids_of, spans, tokens_in, tokens_of, write
from tests.producer.test_held_out_sets import held
from tests.text.samples import chinese, documents, english


def unpunctuated(words):
    return lambda rng: english(rng, words)[:-1].lower()


QUERIES = documents(300, 1, unpunctuated((2, 12)), (1, 1))
PROSE, CHINESE_PROSE = documents(60, 2, sentences=(1, 8)), documents(60, 3, chinese, (1, 8))
LINES = {
    "queries": QUERIES,
    "queries of like length": documents(300, 1, unpunctuated((8, 10)), (1, 1)),
    "a few queries": QUERIES[:12],
    "tickets": [f"#{n} {text}" for n, text in enumerate(documents(100, 4, sentences=(1, 3)))],
    "sentences of one length": [f"Order {n} has not come yet." for n in range(100, 200)],
    "abstracts": documents(4, 5, sentences=(8, 12)),
    "chinese": documents(100, 6, chinese, (1, 1)),
    "chinese titles": [text[:-1] for text in documents(100, 6, chinese, (1, 1))],
}
PARAGRAPHS = {
    "wrapped": "\n\n".join(map(textwrap.fill, PROSE)),
    "wrapped, with no blank lines": "\n".join(map(textwrap.fill, PROSE)),
    "wrapped and indented": "\n".join(textwrap.fill(text, 60, initial_indent="    ") for text in PROSE),
    "wrapped, with no punctuation": textwrap.fill(" ".join(QUERIES)),
    "wrapped chinese": "\n".join(textwrap.fill(text, 30) for text in CHINESE_PROSE),
    "a sentence a line": "\n\n".join("\n".join(documents(30, n, sentences=(1, 1))) for n in range(9)),
    "stanzas": "\n\n".join("\n".join(QUERIES[n : n + 4]) for n in range(0, 40, 4)),
    "verse": "\n".join(line + random.Random(line).choice(",,. ").strip() for line in QUERIES[:14]),
    "poems between rules": "\n%\n".join("\n".join(LINES["chinese"][n : n + 4]) for n in range(0, 40, 4)),
    "a note": "Dear Bo,\nthe key is here.\nCome at two.\nKi",
}


@pytest.mark.parametrize("kind", LINES)
def test_a_text_on_each_line(kind):
    assert read_file("a.txt", "\n".join(LINES[kind])).texts == LINES[kind]


@pytest.mark.parametrize("kind", PARAGRAPHS)
def test_lines_that_belong_together(kind):
    assert texts_in("a.txt", PARAGRAPHS[kind]) == [text.strip() for text in PARAGRAPHS[kind].split("\n\n")]


@pytest.mark.parametrize("name", ["argparse.py", "json/decoder.py", "token.py"])
def test_code_stays_together_without_blank_lines(name):
    lines = Path(sysconfig.get_path("stdlib"), name).read_text().splitlines()
    code = "\n".join([line for line in lines if line.strip()][:300])
    assert read_file("a.txt", code).texts == [code.strip()]


def test_a_title_stray_blank_lines_and_windows_change_nothing():
    lines = ["", "My queries", "", *QUERIES[:150], "", "", *QUERIES[150:], "", ""]
    assert read_file("a.txt", "\r\n".join(lines).encode("utf-16")).texts == ["My queries", *QUERIES]


def test_the_flag_and_markdown_decide_otherwise():
    text = "\n".join(QUERIES)
    assert texts_in("a.txt", text, document="paragraph") == texts_in("a.md", text) == [text]


def test_each_member_of_an_archive_is_judged():
    archive = zipped({"a.txt": "\n".join(QUERIES[:20]), "b.txt": PARAGRAPHS["verse"]})
    assert texts_in("a.zip", archive) == [*QUERIES[:20], PARAGRAPHS["verse"]]


def test_a_long_document_that_is_begun_is_cut_as_it_was():
    lines = [*QUERIES[:20], " ".join(documents(400)), *QUERIES[20:40]]
    for name, contents in (("a.txt", text := "\n".join(lines)), ("a.zip", zipped({"a.txt": text}))):
        for begun, resumed in (("paragraph", None), (None, "paragraph")):
            whole = read_file(name, contents, document=begun)
            place = next(n for n, cursor in enumerate(whole.cursors) if cursor.sections)
            assert read_file(name, contents, whole.cursors[place], document=resumed).texts == whole.texts[place + 1 :]


def test_the_defaults_clean_and_hold_out_by_line_once_a_file_has_grown_to_show_it(tmp_path, produce):
    queries = list(dict.fromkeys(documents(300, 1, unpunctuated((12, 20)), (1, 1))))
    path, spool = write(tmp_path / "queries.txt", f"{queries[0]}\n"), tmp_path / "spool"
    produce(path, "--max-length", 256, spool=spool, defaults=True)
    append(path, "\n".join([*queries[1:], *queries[:30]]))
    done = produce(path, "--max-length", 256, spool=spool, defaults=True)
    assert done.summary["rejected"] == {"duplicate": 30} and 10 < len(held(spool)[0]) < 20
    assert sorted([*spans(done.records), *held(spool)[0]]) == sorted(map(ids_of, queries))


def test_short_lines_that_were_held_out_by_paragraphs_stay_out_after_starting_over(tmp_path, produce, monkeypatch):
    queries = list(dict.fromkeys(documents(3000, 1, unpunctuated((3, 6)), (1, 1))))
    path, spool = write(tmp_path / "queries.txt", "\n".join(queries)), tmp_path / "spool"
    with monkeypatch.context() as second_release:
        second_release.setattr("mlm_pretrain.formats.documents.has_a_document_a_line", lambda _: False)
        second_release.setattr("producer.publishing.state.FORMAT_VERSION", 2)
        first = produce(path, spool=spool, defaults=True)
    kept_out = tokens_of(queries) - tokens_in(first.records)
    for shard in spool.glob("train*"):
        shard.unlink()
    again = produce(path, "--again", "--held-out", 0, spool=spool, defaults=True)
    assert kept_out.total() > 500 and not tokens_in(again.records) - tokens_in(first.records)
    assert tokens_in(again.records).total() > 0.98 * tokens_in(first.records).total()
