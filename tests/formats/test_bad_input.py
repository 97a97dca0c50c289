"""Bad input costs as little as it can, and is never dropped in silence."""

import gzip
import json
import lzma
import random

import pytest
import zstandard

from mlm_pretrain.formats.problems import MAX_RECORD
from tests.formats.reading import read_file, zipped
from tests.formats.test_formats import read_bytes
from tests.producer.shards import ids_of, jsonl, spans, tokens_in, tokens_of, write
from tests.text.samples import chinese, documents

GOOD = ["Ba da.", "Ki 我们 mo.", "Nu pa.", "Ri so."]
FRAMES = {
    "txt": (b"", lambda text: text),
    "jsonl": (b"", lambda text: json.dumps({"text": text}, ensure_ascii=False)),
    "json": (b"[", lambda text: json.dumps({"id": 1, "text": text}, ensure_ascii=False) + ","),
    "csv": (b"id,text\n", lambda text: f'1,"{text}"'),
}


def around(suffix, bad):
    """A file with two good rows on either side of `bad`, and the number of its line."""
    opening, row = FRAMES[suffix]
    lines = [row(text).encode() for text in GOOD]
    contents = opening + b"\n".join([*lines[:2], bad, *lines[2:]]) + b"\n" + b"]" * (suffix == "json")
    return contents, 3 + opening.count(b"\n")


@pytest.mark.parametrize(
    ("suffix", "bad", "reason"),
    [
        ("txt", b"Bad \xff byte.", "bad_bytes"),
        ("txt", bytes([*range(8), *range(0x80, 0xA0)]), "bad_bytes"),
        ("jsonl", b'{"text": "Bad \xff byte."}', "bad_bytes"),
        ("jsonl", b'{"text": "Half \\ud83d a pair."}', "bad_bytes"),
        ("jsonl", b'{"text": "Cut sho', "bad_json"),
        ("jsonl", b"[" * 100_000, "bad_json"),
        ("jsonl", b'{"title": "No text."}', "no_text_field"),
        ("jsonl", b'{"Text": "One.", "TEXT": "Another."}', "no_text_field"),
        ("jsonl", b'{"text": null}', "empty_text"),
        ("jsonl", b'{"text": ' + b"9" * 5000 + b"}", "not_text"),
        ("json", b'{"text": "Cut sho', "bad_json"),
        ("json", b'{"text": oops, "tags": [{"a": 1}, {"a": 2}]},', "bad_json"),
        ("json", b'{"text": "Bad \xff byte."},', "bad_bytes"),
        ("csv", b'1,"Never closed', "bad_row"),
        ("csv", b"1,Too,many", "bad_row"),
        ("csv", b"few", "bad_row"),
        ("csv", b"1,Bad \xff byte", "bad_bytes"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_line_costs_that_line(tmp_path, produce, suffix, bad, reason):
    contents, line = around(suffix, bad)
    result = produce(write(tmp_path / f"a.{suffix}", contents), "--document", "line", "--passes", 2, "--encoding=utf-8")
    assert sorted(spans(result.records)) == sorted(map(ids_of, GOOD * 2))
    assert result.summary["rejected"] == {reason: 1}
    assert result.log.count(f"a.{suffix}:{line}: ") == 1


@pytest.mark.parametrize(
    ("suffix", "row"), [("jsonl", b'{"text": "%s"}'), ("json", b'{"text": "%s"},'), ("csv", b"1,%s")]
)
def test_a_record_over_the_limit_is_refused(tmp_path, produce, suffix, row):
    contents, line = around(suffix, row % (b"a" * (MAX_RECORD + 1)))
    result = produce(write(tmp_path / f"a.{suffix}", contents))
    assert tokens_in(result.records) == tokens_of(GOOD)
    assert result.summary["rejected"] == {"too_large": 1}
    assert f"a.{suffix}:{line}: " in result.log and f"limit of {MAX_RECORD:,}" in result.log


@pytest.mark.parametrize(("encoding", "bad"), [("gb18030", b"\xff"), ("utf-16-le", b"\x00\xdc")])
def test_a_bad_byte_in_other_encodings(tmp_path, produce, encoding, bad):
    texts = documents(20, 0, chinese)
    lines = [f"{text}\n".encode(encoding) for text in texts]
    result = produce(write(tmp_path / "a.txt", b"".join([*lines[:5], bad, *lines[5:]])), "--encoding", encoding)
    assert tokens_in(result.records) == tokens_of(texts[:5] + texts[6:])
    assert "a.txt:6: " in result.log


def test_a_bad_byte_in_a_very_long_line_costs_that_byte(tmp_path, produce):
    text = " ".join(documents(2000))
    result = produce(
        write(tmp_path / "a.txt", text[:300_000].encode() + b"\xff" + text[300_000:].encode()), "--encoding=utf-8"
    )
    assert tokens_in(result.records) == tokens_of([text])
    assert result.summary["rejected"] == {"bad_bytes": 1}


def test_every_bad_element_of_a_one_line_array_is_counted(tmp_path, produce):
    result = produce(write(tmp_path / "a.json", json.dumps([{"text": "Ba."}, {"text": 1}, {"text": 2}])))
    assert result.summary["rejected"] == {"not_text": 2}
    assert "a.json:1: element 3: " in result.log


@pytest.mark.parametrize(
    ("contents", "rejected"),
    [
        ('["Ba.", "No \\q.", "Da."]', 1),
        ('// A comment\n[\n "Ba.",\n oops,\n "Da."\n]', 2),
        ('[{"text": "Ba."}, {"text": oops}, {"text": oops, "a": [{"b": 1}], "c": 2}, {"text": "Da."}]', 2),
        ('[{"text": "Ba."}, {"text": "Da."}', 1),
    ],
)
def test_an_array_goes_on_after_broken_elements(tmp_path, produce, contents, rejected):
    result = produce(write(tmp_path / "a.json", contents))
    assert tokens_in(result.records) == tokens_of(["Ba.", "Da."])
    assert result.summary["rejected"] == {"bad_json": rejected}


def test_many_bad_lines_are_listed_in_a_file(tmp_path, produce):
    result = produce(write(tmp_path / "a.jsonl", jsonl(GOOD) + "oops\n" * 100))
    [listing] = result.spool.glob(".producers/*/rejected.txt")
    assert result.summary["rejected"] == {"bad_json": 100}
    assert str(listing) in result.log and len(result.log.splitlines()) < 30
    assert all(f"a.jsonl:{line}: " in result.log + listing.read_text() for line in range(5, 105))


def test_a_bad_file_is_reported_and_the_rest_go_on(tmp_path, produce):
    folder = tmp_path / "texts"
    write(folder / "good.jsonl", jsonl(GOOD))
    write(folder / "empty.txt", "")
    write(folder / "noise.txt", random.Random(0).randbytes(5000))
    write(folder / "zeros.txt", bytes(5000))
    write(folder / "paper.pdf", "%PDF-1.4\n1 0 obj\n")
    write(folder / "broken.parquet", "Not Parquet.")
    (folder / "gone.txt").symlink_to(folder / "nothing")
    result = produce(folder)
    assert tokens_in(result.records) == tokens_of(GOOD)
    assert result.summary["rejected"] == {"binary_file": 3, "damaged_file": 1, "unreadable_file": 1}
    assert all(name in result.log for name in ("noise.txt", "zeros.txt", "paper.pdf", "broken.parquet", "gone.txt"))


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, zstandard.compress])
def test_a_file_cut_short_gives_what_it_has_and_the_rest_later(tmp_path, produce, compress):
    texts = documents(1500)
    whole = compress(jsonl(texts).encode())
    first = produce(write(tmp_path / "a.jsonl", whole[: len(whole) * 3 // 4]))
    assert first.summary["rejected"] == {"damaged_file": 1} and "cut short" in first.log
    assert 0 < first.summary["documents"] < len(texts)
    assert tokens_in(produce(write(tmp_path / "a.jsonl", whole), spool=first.spool).records) == tokens_of(texts)


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
@pytest.mark.parametrize("cut_short", [False, True])
def test_all_the_text_before_the_damage_is_used(compress, cut_short):
    damage = compress(b"More.")[:10] if cut_short else b"<html>Not found</html>"
    assert read_bytes("a.jsonl", compress(jsonl(GOOD).encode()) + damage) == (GOOD, ["damaged_file"])


def test_half_a_surrogate_pair_in_an_array_costs_its_element():
    assert read_bytes("a.json", b'["Ba.", "Half \\ud83d a pair.", "Da."]') == (["Ba.", "Da."], ["bad_bytes"])


def test_a_short_row_does_not_hide_the_separator():
    assert read_bytes("a.csv", b"id;text\n1;Ba, da.\n2;Ki.\nfew\n") == (["Ba, da.", "Ki."], ["bad_row"])


def test_a_few_zero_bytes_do_not_make_a_file_utf_16():
    texts = documents(5)
    found, _ = read_bytes("a.txt", "\n\n".join([*texts, "\0\0"]).encode())
    assert found[:5] == texts


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.jsonl", '{"title": "Ba ki.", "body": "Da mo."}\n'),
        ("a.json", '[{"title": "Ba.", "body": "Da."}]'),
        ("a.csv", "Exported today\ntitle;body\nBa ki.;Da mo.\n"),
        ("a.csv", "title,body,type\nBa nu.,Da pa.,text\nKi ri.,Mo so.,video\n"),
    ],
)
def test_without_a_text_field_the_fields_are_listed(tmp_path, produce, name, contents):
    path = write(tmp_path / name, contents)
    for _ in range(2):
        error = produce(path, spool=tmp_path / "spool", status=2).log.splitlines()[-1]
        assert "'title', 'body'" in error and "--text-field" in error


@pytest.mark.parametrize("passes", [1, "forever"])
@pytest.mark.parametrize("contents", ["", " \n\n", "\u200b\n"])
def test_no_text_at_all(tmp_path, produce, contents, passes):
    assert "no text was found" in produce(write(tmp_path / "a.txt", contents), "--passes", passes, status=2).log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing*.txt"], "no such file"),
        (["--encoding", "klingon"], "--encoding 'klingon'"),
        (["--part", "3/2"], "--part must be"),
        (["--held-out-file", "held.jsonl"], "would stay empty"),
        (["--name", "a.b"], "--name"),
        (["--passes", "0"], "--passes"),
        (["--shard-megabytes", "0.001"], "no room for one record"),
        (["--user-dictionary", "missing.txt"], "--user-dictionary"),
        (["-", "--watch"], "--watch cannot follow standard input"),
    ],
)
def test_bad_settings_are_refused(tmp_path, produce, arguments, message):
    assert message in produce(write(tmp_path / "a.txt", "Ba."), *arguments, status=2).log


ENDLESS_NUMBER = "9" * 5000


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.html", f"<html><p>&#{ENDLESS_NUMBER};</p></html>"),
        ("a.xml", f"<doc>&#{ENDLESS_NUMBER};</doc>"),
        ("a.jsonl", '{"text": ' + "[" * 100_000 + "\n"),
        ("a.zip", zipped({"a.html": f"<html><p>&#{ENDLESS_NUMBER};</p></html>", "b.txt": GOOD[1]})),
    ],
    ids=["html", "xml", "jsonl", "zip"],
)
def test_a_file_that_breaks_its_parser_costs_only_itself(tmp_path, produce, name, contents):
    write(tmp_path / "texts" / name, contents)
    done = produce(write(tmp_path / "texts/good.txt", GOOD[0]).parent)
    assert tokens_in(done.records) >= tokens_of(GOOD[: 1 + (name == "a.zip")])


def test_so_does_an_error_that_nobody_foresaw(tmp_path, produce, monkeypatch):
    monkeypatch.setattr("mlm_pretrain.formats.conll.sentences", lambda *_: 1 / 0)
    write(tmp_path / "texts/a.conll", "Ki O\nmo O\n")
    done = produce(write(tmp_path / "texts/good.txt", GOOD[0]).parent)
    assert tokens_in(done.records) == tokens_of(GOOD[:1]) and done.summary["rejected"] == {"unreadable_file": 1}
    assert "a.conll: reading it failed (ZeroDivisionError" in done.log


@pytest.mark.parametrize("unclosed", ["<!-- a", "<date>a", "<text>a", "<?xml a", "<!DOCTYPE a [b"])
def test_what_xml_leaves_unclosed_is_not_searched_again_and_again(unclosed):
    """That would take hours at this size."""
    found = read_file("a.xml", "<doc>\nBa da.\n" + f"{unclosed}\n" * 100_000 + "</doc>\n<doc>Ki mo.</doc>\n")
    assert found.texts[0].startswith("Ba da.") and found.texts[-1] == "Ki mo."
