"""An archive gives what its members would give as files."""

import gzip
import lzma
import os
import random
import subprocess
import tarfile
import zipfile

import pyarrow
import pytest
import zstandard

from mlm_pretrain.formats import archives, streams
from tests.formats.reading import read_file, tarred, texts_in, zipped
from tests.formats.test_formats import parquet
from tests.producer.shards import debris, jsonl, read_records, stems, tokens_in, tokens_of, write
from tests.text.samples import chinese, documents

TEXTS = [*documents(8, 1), *documents(2, 2, chinese)]
MEMBERS = {
    "语料/a.txt": "\n\n".join(TEXTS[:2]),
    "语料/empty.txt": "",
    "__MACOSX/语料/._a.txt": b"\0\5\x16\7Mac OS X",
    "语料/.DS_Store": "No.",
    "语料/.git/config": "No.",
    "语料/Thumbs.db": "No.",
    "语料/a.txt~": "No.",
    "./b.jsonl.gz": gzip.compress(jsonl(TEXTS[2:4]).encode()),
    "c.parquet": parquet(text=TEXTS[4:6]),
    "deep/" * 30 + "d.html": f"<p>{TEXTS[6]}</p>",
    "inner.zip": zipped({"e.csv": f"id,text\n1,{TEXTS[7]}\n"}),
    "gbk.txt": "\r\n\r\n".join(TEXTS[8:]).encode("gbk"),
}
TAR = tarred(MEMBERS)
ARCHIVES = {
    "a.zip": zipped(MEMBERS),
    "bzip2.zip": zipped(MEMBERS, zipfile.ZIP_BZIP2),
    "a.zip.gz": gzip.compress(zipped(MEMBERS)),
    "a.tar": TAR,
    "a.tgz": gzip.compress(TAR),
    "a.tar.bz2": tarred(MEMBERS, "bz2"),
    "a.tar.xz": lzma.compress(TAR, preset=0),
    "a.tar.lzma": lzma.compress(TAR, lzma.FORMAT_ALONE, preset=0),
    "a.tar.zst": zstandard.compress(TAR),
    "a.tar.lz4": pyarrow.compress(TAR, "lz4", asbytes=True),
    "download.txt": gzip.compress(TAR),
    "joined.tar": b"".join(tarred({name: contents}) for name, contents in MEMBERS.items()),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_each_member_is_read_as_its_name_and_bytes_say(name):
    assert texts_in(name, ARCHIVES[name]) == TEXTS


def test_what_tar_itself_writes_of_links_and_folders(tmp_path, produce):
    texts = documents(6)
    original = write(tmp_path / "texts" / "a.txt", "\n\n".join(texts))
    os.link(original, original.with_name("hard.txt"))
    original.with_name("soft.txt").symlink_to("a.txt")
    subprocess.run(["tar", "czf", "small.tar.gz", "texts"], cwd=tmp_path, check=True)
    result = produce(tmp_path / "small.tar.gz", kind="byte-level")
    assert tokens_in(result.records, "byte-level") == tokens_of(texts, "byte-level")
    assert (result.summary["documents"], result.summary["rejected"]) == (6, {})


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_an_archive_through_a_pipe(tmp_path, processes, command, name):
    process = processes.start(*command, "-", "--workers", 1, stdin=subprocess.PIPE)
    process.communicate(ARCHIVES[name])
    process.finish()
    assert tokens_in(read_records(tmp_path / "spool")) == tokens_of(TEXTS)


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_a_bad_member_or_line_costs_only_itself_and_is_named_once(tmp_path, produce, pack):
    members = {
        "a.jsonl": jsonl(TEXTS[:2]) + "oops\n",
        "logo.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        "cut.txt.gz": gzip.compress(b"No.")[:12],
        "b.jsonl": "oops\n" + jsonl(TEXTS[2:]),
    }
    result = produce(write(tmp_path / "x", pack(members)), "--passes", 2)
    assert tokens_in(result.records) == tokens_of(TEXTS * 2)
    assert result.summary["rejected"] == {"bad_json": 2, "binary_file": 1, "damaged_file": 1}
    assert [result.log.count(f"x > {place}: ") for place in ("a.jsonl:3", "b.jsonl:1", "logo.png")] == [1, 1, 1]


@pytest.mark.parametrize("compression", ["", "gz"])
def test_a_tar_cut_short_gives_what_it_has_and_the_rest_later(tmp_path, produce, compression):
    texts = [text.replace(". ", ".\n") for text in documents(200, sentences=(9, 12))]
    whole = tarred({"0.txt": texts[0], "1.txt": "\n\n".join(texts[1:])}, compression)
    first = produce(write(tmp_path / "a.tar", whole[: len(whole) * 3 // 4]))
    assert first.summary["rejected"] == {"damaged_file": 1} and "at 1.txt" in first.log and "cut short" in first.log
    assert 1 < first.summary["documents"] < 200
    assert tokens_in(produce(write(tmp_path / "a.tar", whole), spool=first.spool).records) == tokens_of(texts)


def test_no_cut_or_damaged_header_goes_unreported():
    members = {"a.txt": "Ba.", "b.txt": "Da."}
    tar, zip_file = tarred(members), zipped(members, zipfile.ZIP_STORED)
    for size in (512, 514, 1024, 1100, 1536, 2048):
        assert read_file("a.tar", tar[:size]).rejected == ["damaged_file"], size
    for size in range(5, len(zip_file), 7):
        assert read_file("a.zip", zip_file[:size]).rejected == ["damaged_file"], size
    assert read_file("a.tar", tar.replace(b"b.txt", b"c.txt")).rejected == ["damaged_file"]
    changed = read_file("a.zip", zip_file.replace(b"Ba.", b"Bu."))
    assert (changed.texts, changed.rejected) == (["Da."], ["damaged_file"])


def test_archives_nest_up_to_the_limit():
    archive = tarred({"a.txt": "Ba."})
    for _ in range(archives.MAX_DEPTH - 1):
        archive = zipped({"inner": archive})
    assert texts_in("a.zip", archive) == ["Ba."]
    deeper = read_file("a.tgz", tarred({"inner": archive, "b.txt": "Da."}, "gz"))
    assert (deeper.texts, deeper.rejected) == (["Da."], ["archive_limit"]) and "3 deep" in deeper.said


@pytest.mark.parametrize(
    "pack",
    [
        lambda text: zipped({"a.txt": text}),
        lambda text: tarred({"a.txt": text}, "gz"),
        lambda text: zipped({"a.zip": zipped({"a.txt": text})}),
        lambda text: tarred({"a.txt.gz": gzip.compress(text)}),
        lambda text: zipped({"a.zip": zipped({f"{n}.zip": zipped({"a": text[:90_000]}) for n in range(99)})}),
    ],
    ids=["zip", "tar", "nested", "compressed member", "many small"],
)
def test_expansion_past_the_limit_is_refused_early(monkeypatch, pack):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 100_000)
    text = b"Ba da. " * 1_000_000
    result = read_file("a", pack(text))
    assert result.rejected == ["archive_limit"] and "200 times" in result.said
    assert sum(map(len, result.texts)) < len(text) / 3


def test_a_sparse_member_counts_at_its_full_size(tmp_path):
    with (tmp_path / "holes").open("wb") as file:
        file.truncate(1 << 30)
    archive = subprocess.run(["tar", "cSf", "-", "holes"], cwd=tmp_path, capture_output=True, check=True).stdout
    assert len(archive) <= tarfile.RECORDSIZE and read_file("a.tar", archive).rejected == ["archive_limit"]


def test_what_must_be_held_in_memory_has_a_limit(monkeypatch):
    monkeypatch.setattr(streams, "MAX_HELD", 2000)
    inner = zipped({"a.txt": "Ba.", ".noise": random.Random(0).randbytes(3000)})
    assert texts_in("a.zip", inner) == ["Ba."]
    assert read_file("a.tar", tarred({"a.zip": inner})).rejected == ["too_large"]


def test_archives_that_give_no_text_say_why():
    locked = bytearray(zipped({"a.txt": "Ba."}))
    locked[locked.index(b"PK\1\2") + 8] |= 1
    assert "password" in read_file("a.zip", bytes(locked)).said
    assert "hidden" in read_file("a.tar", tarred({".cache/a.txt": "Ba."})).said
    word = read_file("a.docx", zipped({"[Content_Types].xml": "<Types/>", "word/document.xml": "<w:t>Ba.</w:t>"}))
    assert (word.texts, word.rejected) == ([], ["binary_file"])


@pytest.mark.slow
def test_a_kill_after_any_durable_operation_in_an_archive_changes_nothing(
    tmp_path, processes, tokenizer_folders, crash_everywhere
):
    texts = documents(40, sentences=(1, 3))
    inner = zipped({"b.txt": "\n\n".join(texts[10:20]), "c.jsonl": jsonl(texts[20:25])})
    write(tmp_path / "texts" / "a.tgz", tarred({"a.jsonl": jsonl(texts[:10]), "inner.zip": inner}, "gz"))
    write(tmp_path / "texts" / "d.zip", zipped({"d.jsonl": jsonl(texts[25:32]), "e.jsonl": jsonl(texts[32:])}))
    processes.run(
        *(*crash_everywhere, tmp_path / "runs", tmp_path / "texts"),
        *("--spool", "spool", "--tokenizer", tokenizer_folders["wordpiece"], "--max-length", 64, "--workers", 1),
        *("--shard-records", 20, "--mask", "token"),
    )
    *killed, undisturbed = sorted((tmp_path / "runs").iterdir(), key=lambda folder: int(folder.name))
    records = read_records(undisturbed / "spool")
    assert (
        tokens_in(records) == tokens_of(texts) and int(killed[-1].name) > 20 and len(stems(undisturbed / "spool")) > 2
    )
    for folder in killed:
        assert read_records(folder / "spool") == records and not debris(folder / "spool"), folder
