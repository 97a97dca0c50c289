"""Buckets and the hub, through their real clients and a local server."""

import gzip
import io
import json
import shlex
import signal
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from tests.producer import stores
from tests.producer.shards import jsonl, read_records, stems, tokens_in, tokens_of, write
from tests.support import PRODUCER, soak
from tests.text.samples import documents

# The program, which may look up no other host.
LOCAL_ONLY = """
import sys
def check(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise RuntimeError(f"another host: {arguments[0]}")
sys.addaudithook(check)
from producer.cli import main
sys.exit(main())
"""


@pytest.fixture
def store(tmp_path):
    with stores.serving(tmp_path) as server:
        yield server


@pytest.fixture
def start(store, processes, command):
    words = [sys.executable, "-c", LOCAL_ONLY, *command[len(PRODUCER) :], "--workers", 1]
    return lambda *more: processes.start(*words, *more, env=store.env)


def parquet(texts):
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("kind", ["s3", soak("gs"), pytest.param("hf", marks=pytest.mark.slow)])
def test_a_folder_is_read_in_place_and_once_through_a_kill(tmp_path, store, start, kind):
    texts, spool, folder = [documents(300, seed) for seed in range(4)], tmp_path / "spool", f"{stores.ROOTS[kind]}/data"
    store.files |= {
        "data/a b.jsonl": jsonl(texts[0]).encode(),
        "data/deep/b.jsonl.gz": gzip.compress(jsonl(texts[1]).encode()),
        "data/c.parquet": parquet(texts[2]),
        "data/.hidden.txt": b"Ba.",
        "database/other.txt": b"Ba.",
    }
    process = start(folder, "--shard-records", 5, "--max-ready", 2)
    process.wait_for("paused")
    process.signal_group(signal.SIGKILL)
    process.wait()
    start(folder).finish()
    assert tokens_in(read_records(spool)) == tokens_of(texts[0] + texts[1] + texts[2])
    named = {name for stem in stems(spool) for name in json.loads(stem.with_suffix(".json").read_text())["files"]}
    assert named == {f"{folder}/{name}" for name in ("a b.jsonl", "deep/b.jsonl.gz", "c.parquet")}

    store.files["data/a b.jsonl"] += jsonl(texts[3]).encode()
    store.fetched.clear()
    assert json.loads(start(folder).finish().out)["documents"] == len(texts[3])
    assert set(store.fetched) == {"data/a b.jsonl"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [soak("s3"), "gs", soak("hf")])
def test_globs_and_files_in_a_config_and_a_file_that_cannot_be_fetched_yet(tmp_path, store, start, kind):
    texts, root = {name: documents(5, seed) for seed, name in enumerate("abcd")}, stores.ROOTS[kind]
    names = {"a": "train-0.jsonl", "b": "train-1.jsonl", "c": "more/c.jsonl", "d": "test-0.jsonl"}
    store.files |= {names[key]: jsonl(some).encode() for key, some in texts.items()}
    config = write(tmp_path / "my.toml", f'[produce]\ninputs = ["{root}/train-*.jsonl", "{root}/more/c.jsonl"]')
    store.forbidden.add("train-1.jsonl")
    assert f"{root}/train-1.jsonl" in start("--config", config).finish().log
    store.forbidden.clear()
    start("--config", config).finish()
    assert tokens_in(read_records(tmp_path / "spool")) == tokens_of(texts["a"] + texts["b"] + texts["c"])
    assert "Check the address" in start(f"{root}/nothing").finish(2).log


@pytest.mark.parametrize("kind", ["gs", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("s3", "hf"))])
def test_an_object_that_is_replaced_while_it_is_read_is_never_spliced(tmp_path, store, processes, kind):
    store.files["a.txt"] = b"old\n" * 4_000_000
    read = f"""
import pathlib
from producer.sources import remote
with remote.open_file(pathlib.Path("{stores.ROOTS[kind]}/a.txt")) as file:
    print(file.read(3), flush=True)
    input()
    file.seek(15_000_000)
    try:
        print(file.read(3))
    except OSError:
        print("gone")
"""
    code = LOCAL_ONLY.partition("from producer")[0] + read
    process = processes.start(sys.executable, "-c", code, env=store.env, stdin=subprocess.PIPE)
    process.wait_for(lambda: "old" in process.out)
    store.files["a.txt"] = b"new\n" * 4_000_000
    process.communicate(b"\n")
    assert process.finish().out.split() == ["b'old'", "gone"]


def test_a_whole_dataset_is_read_without_its_card(tmp_path, store, start):
    store.files |= {"README.md": b"Ki mo.", ".gitattributes": b"Ki mo.", "data/a.txt": b"Ba da."}
    start(stores.ROOTS["hf"]).finish()
    assert tokens_in(read_records(tmp_path / "spool")) == tokens_of(["Ba da."])


def test_without_a_client_run_sh_is_asked_for_it_and_failing_that_the_user(tmp_path, produce, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setenv("MLM_PRETRAIN_INSTALL", shlex.join(["touch", "EXTRA"]))
    monkeypatch.chdir(tmp_path)
    assert "pip install s3fs" in produce("s3://bucket/texts", status=2).log
    assert (tmp_path / "remote").exists()
    assert "only s3://, gs:// and hf://" in produce("ftp://nowhere.invalid/a.txt", status=2).log
