"""The same text gives the same records, however it is saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from producer.records import batching
from tests.formats.reading import read_file
from tests.producer.shards import ids_of, jsonl, read_records, spans, tokens_in, tokens_of, write
from tests.text.samples import TRADITIONAL, chinese, documents

TEXTS = [
    *documents(700, 1, sentences=(1, 3)),  # More than is read at once, before anything that is not ASCII.
    *documents(40, 2, chinese),
    'Ba, "da"; ki\tmo.',
    "Ba\u2028da\x85ki\x0cmo 😀.",
    "A hard\nwrapped paragraph,\n  indented.",
]
PARAGRAPHS = "\n\n".join(TEXTS) + "\n"
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def table(header=("id", "text"), rows=None, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *(rows or enumerate(TEXTS))])
    return out.getvalue()


def parquet(**columns):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out, row_group_size=100)
    return out.getvalue()


def in_two(compress, text):
    return compress(text.encode()[:5000]) + compress(text.encode()[5000:])


def read_bytes(name, contents):
    """The texts in a file, and the reasons for what was rejected, without the rest of the producer."""
    found = read_file(name, contents)
    return found.texts, found.rejected


SAVED = {
    "a.txt": PARAGRAPHS,
    "a.md": PARAGRAPHS,
    "no suffix": PARAGRAPHS.rstrip(),
    "crlf.txt": PARAGRAPHS.replace("\n", "\r\n"),
    "cr.txt": PARAGRAPHS.replace("\n", "\r"),
    "blank lines.txt": "\n \n" + "\n \n\u3000\n\n".join(TEXTS) + "\n\n\n",
    **{f"{name}.txt": PARAGRAPHS.encode(name) for name in ("utf-16-le", "utf-16-be", "gb18030")},
    **{f"bom {name}.txt": ("\ufeff" + PARAGRAPHS).encode(name) for name in ("utf-8", "utf-16-be", "gb18030")},
    "notepad.txt": PARAGRAPHS.replace("\n", "\r\n").encode("utf-16"),
    "two.txt.gz": in_two(gzip.compress, PARAGRAPHS),
    "two.jsonl.bz2": in_two(bz2.compress, jsonl(TEXTS)),
    "two.csv.xz": in_two(lzma.compress, table()),
    "two.json.zst": in_two(zstandard.compress, json.dumps(ROWS)),
    "compressed unawares.txt": gzip.compress(PARAGRAPHS.encode("utf-16")),
    "blank lines.jsonl": "\n" + jsonl(TEXTS).replace("\n", "\r\n\r\n"),
    "changing metadata.jsonl": "\n".join(
        json.dumps({"meta": [1, "a", None, {"text": []}, [2.5]][n % 5], "Text": text}) for n, text in enumerate(TEXTS)
    ),
    "concatenated.jsonl": "\ufeff" + jsonl(TEXTS[:9]) + "\ufeff" + jsonl(TEXTS[9:]),
    "really jsonl.json": jsonl(TEXTS),
    "really jsonl.txt": jsonl(TEXTS),
    "really an array.jsonl": json.dumps(ROWS, indent=2),
    "array.json": json.dumps(ROWS, ensure_ascii=False).encode("gb18030"),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "indented values.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "excel.csv": "\ufeff" + table(("ID", " TEXT ")).replace("hard\n", "hard\r\n"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";", quoting=csv.QUOTE_ALL),
    "title.csv": "Text\nExported today, by me\n\n" + table(lineterminator="\n\n") + ",\n",
    "concatenated.csv": table(rows=list(enumerate(TEXTS))[:9]) + table(rows=list(enumerate(TEXTS))[9:]),
    "one column.csv": table(["text"], [[text] for text in TEXTS]),
    "a.tsv": table(delimiter="\t"),
    "unicode text.txt": table(delimiter="\t").encode("utf-16"),
    "a.parquet": parquet(id=range(len(TEXTS)), Text=TEXTS),
    "binary parquet": parquet(text=[text.encode() for text in TEXTS]),
}


@pytest.fixture
def expected(tmp_path, produce, cache={}):  # noqa: B006
    """Byte-level ids, since they keep every character of white space."""
    if not cache:
        cache["records"] = produce(write(tmp_path / "clean.jsonl", jsonl(TEXTS)), kind="byte-level").records
        assert tokens_in(cache["records"], "byte-level") == tokens_of(TEXTS, "byte-level")
    return cache["records"]


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_records(tmp_path, produce, expected, name):
    result = produce(write(tmp_path / name, SAVED[name]), kind="byte-level")
    assert (result.summary["documents"], result.summary["rejected"]) == (len(TEXTS), {})
    assert result.records == expected


def test_files_folders_and_globs(tmp_path, produce, expected):
    folder = tmp_path / "语料 v1.0"
    for number, text in enumerate(TEXTS):
        write(folder / str(number % 7) / f"{number}.txt", text + "\n")
    write(folder / ".git" / "config", "Hidden.")
    write(folder / "download.txt.part", "Unfinished.")
    (folder / "loop").symlink_to(folder)
    run = partial(produce, "--document", "file", kind="byte-level")
    assert run(folder, folder / "3", spool=folder / "spool").records == expected
    assert run(folder / "[0-9]" / "*.txt").records == expected


def test_batches_end_at_the_same_text_in_every_format(tmp_path, produce, monkeypatch):
    monkeypatch.setattr(batching, "BATCH", 5000)
    names = ["a.txt", "notepad.txt", "array.json", "excel.csv", "a.parquet"]
    first, *others = (produce(write(tmp_path / name, SAVED[name])).records for name in names)
    assert all(records == first for records in others)


@pytest.mark.parametrize(("name", "passes"), [("two.jsonl.bz2", 1), ("a.tsv", 1), ("notepad.txt", 2)])
def test_standard_input(tmp_path, produce, processes, command, name, passes):
    path = write(tmp_path / name, SAVED[name])
    process = processes.start(*command, "-", "--passes", passes, stdin=subprocess.PIPE)
    process.communicate(path.read_bytes())
    process.finish()
    assert read_records(tmp_path / "spool") == produce(path, "--passes", passes).records


def test_what_a_document_is(tmp_path, produce):
    path = write(tmp_path / "a.txt", "Ba.\nDa.\n\nKi.\n")
    for unit, texts in (("line", ["Ba.", "Da.", "Ki."]), ("paragraph", ["Ba. Da.", "Ki."]), ("file", ["Ba. Da. Ki."])):
        assert sorted(spans(produce(path, "--document", unit).records)) == sorted(map(ids_of, texts))


@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.parametrize("encoding", ["big5", "gbk", "utf-16-le", "utf-16-be"])
def test_chinese_encodings_are_told_apart(tmp_path, produce, encoding, count):
    texts = documents(count, 3, partial(chinese, vocabulary=TRADITIONAL), (2, 3))
    plain_lines = "".join(f"{text}\n\n" for text in texts)
    result = produce(write(tmp_path / "a.txt", plain_lines.encode(encoding)))
    assert tokens_in(result.records) == tokens_of(texts)


def test_other_fields_by_name(tmp_path, produce):
    inputs = [
        ("a.jsonl", json.dumps({"text": "No.", "page": {"Body": "Ba da."}}), "page.body"),
        ("a.csv", "编号,正文\n1,Ba da.\n".encode("gbk"), "正文"),
        ("a.parquet", parquet(page=[{"body": "Ba da."}]), "page.body"),
    ]
    for name, contents, field in inputs:
        assert spans(produce(write(tmp_path / name, contents), "--text-field", field).records) == [ids_of("Ba da.")]


def test_tsv_without_quoting_keeps_its_quotes(tmp_path, produce):
    texts = ['"Ba," da ki.', '"Mo nu.', 'Pa 5" ri.', "So."]
    path = write(tmp_path / "a.tsv", "text\tid\n" + "".join(f"{text}\t1\n" for text in texts))
    assert sorted(spans(produce(path).records)) == sorted(map(ids_of, texts))


@pytest.mark.parametrize(("header", "row"), [("id\ttext", "7\t{}"), ("text\tid", "{}\t7")])
def test_speech_over_several_rows_of_unquoted_tsv(tmp_path, produce, header, row):
    texts = ['"Ba da.', "Ki mo.", 'Nu pa."', "So."]
    path = write(tmp_path / "a.tsv", "\n".join([header, *map(row.format, texts)]))
    assert sorted(spans(produce(path).records)) == sorted(map(ids_of, texts))


def test_a_row_of_one_column_that_looks_like_a_header_is_a_row(tmp_path, produce):
    texts = ["Ba da.", "hello, text", "Ki, mo.", "Nu pa."]
    path = write(tmp_path / "a.csv", "\n".join(["text", *texts]))
    assert sorted(spans(produce(path).records)) == sorted(map(ids_of, texts))


def test_format_overrides_the_name_and_the_contents(tmp_path, produce):
    line = '{"text": "Ba."}'
    assert spans(produce(write(tmp_path / "a.jsonl", line), "--format", "text").records) == [ids_of(line)]


@pytest.mark.parametrize("pattern", ["", "**/*"])
@pytest.mark.parametrize("linked", [False, True])
def test_its_own_shards_never_come_back_as_text(tmp_path, produce, pattern, linked):
    folder = write(tmp_path / "texts" / "a.txt", "Ba da.").parent
    if linked:
        (tmp_path / "large disk").mkdir()
        (folder / "spool").symlink_to(tmp_path / "large disk")
    result = produce(folder / pattern, "--passes", 3, "--shard-records", 1, spool=folder / "spool")
    assert spans(result.records) == [ids_of("Ba da.")] * 3 and result.summary["rejected"] == {}


@pytest.mark.parametrize("pattern", ["", "**/*", "*"])
def test_runs_spools_and_models_among_the_inputs_are_not_text(tmp_path, produce, pattern):
    folder = write(tmp_path / "all" / "a.txt", "Ba da.").parent
    for path in produce(folder, spool=folder / "old" / "spool").spool.glob("train*"):
        write(folder / "old" / "stock" / path.name, path.read_bytes())
    own = {
        "old/spool": ["quarantine/train_1.reason.txt"],
        "runs/starting": [".starter.lock", "activity.json"],
        "runs/copied": ["settings.json", "metrics.jsonl", "report.html", "checkpoints/step-1/vocab.txt"],
        "model": ["config.json", "model.safetensors", "vocab.txt"],
    }
    for place, names in own.items():
        for name in names:
            write(folder / place / name, '"Zu zu."')
    write(folder / "runs" / "settings.json", '["Ki mo."]')
    result = produce(folder / pattern)
    assert sorted(spans(result.records)) == sorted(map(ids_of, ["Ba da.", "Ki mo."]))
    assert result.summary["rejected"] == {} and f"{folder / 'runs/copied'} is a run folder" in result.log


def test_a_glob_in_a_folder_with_brackets(tmp_path, produce, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "news [2024]" / "a.txt", "Ba da.").parent)
    assert spans(produce("*.txt").records) == [ids_of("Ba da.")]


def test_a_link_has_the_format_of_its_own_name(tmp_path, produce):
    (tmp_path / "a.json").symlink_to(write(tmp_path / "blobs" / "5f3a", '["Ba da."]'))
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    result = produce(tmp_path / "a.json", tmp_path / "loop")
    assert spans(result.records) == [ids_of("Ba da.")] and result.summary["rejected"] == {"unreadable_file": 1}


def test_an_encoding_for_one_file_does_not_spoil_the_others(tmp_path, produce):
    texts = documents(3, 4, chinese)
    write(tmp_path / "texts" / "in doubt.txt", "北京".encode("gbk"))
    write(tmp_path / "texts" / "utf-8.txt", "\n\n".join(texts))
    write(tmp_path / "texts" / "paper.pdf", "%PDF-1.4\n1 0 obj\n")
    write(tmp_path / "texts" / "numbers.npy", b"\1\0\0\0" * 100)
    result = produce(tmp_path / "texts", "--encoding", "gbk", kind="byte-level")
    assert tokens_in(result.records, "byte-level") == tokens_of(["北京", *texts], "byte-level")
    assert result.summary["rejected"] == {"binary_file": 2}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_by_name_has_either_byte_order(tmp_path, produce, encoding):
    path = write(tmp_path / "a.txt", "Ba da.".encode(encoding))
    assert spans(produce(path, "--encoding", "utf-16").records) == [ids_of("Ba da.")]


def test_an_encoding_lets_text_with_many_control_codes_in(tmp_path, produce):
    path = write(tmp_path / "a.txt", "Ba\1da\1ki.")
    assert "--encoding" in produce(path, status=2).log
    assert produce(path, "--encoding", "utf-8").summary["documents"] == 1


@pytest.mark.parametrize("text", ["Text, images", "Ba da.\nKi mo.\nText, images", "Ba.\nDa.\nText, images\nKi, mo."])
def test_prose_that_ends_like_a_table_stays_prose(tmp_path, produce, text):
    assert tokens_in(produce(write(tmp_path / "a.txt", text)).records) == tokens_of([text])


def test_text_that_starts_like_bzip2_is_text():
    assert read_bytes("a.txt", b"BZh is a name.") == (["BZh is a name."], [])


def test_zstd_from_pzstd_and_with_a_long_window():
    skippable_frame = b"\x50\x2a\x4d\x18\4\0\0\0size"
    frame = bytearray(zstandard.ZstdCompressor(write_content_size=False).compress(b"Ba da."))
    frame[5] = (31 - 10) << 3  # The window that `zstd --long=31` declares.
    assert read_bytes("a.zst", skippable_frame + frame) == (["Ba da."], [])


def test_json_that_only_a_lenient_parser_takes():
    contents = b'[{"text": "Ba\tda.", "score": NaN}, {"text": "Ki.", "id": %s},]' % (b"9" * 5000)
    assert read_bytes("a.json", contents) == (["Ba\tda.", "Ki."], [])
