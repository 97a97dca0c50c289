"""Killed or run again, a producer repeats nothing and skips nothing."""

import gzip
import json
import os
import random
import signal
import sqlite3

import psutil
import pytest

from tests.formats.test_formats import parquet, table
from tests.producer.shards import append, debris, jsonl, read_records, stems, tokens_in, tokens_of, write
from tests.support import read_lines, wait_until
from tests.text.samples import chinese, documents

OLD, NEW = documents(600, 1), documents(30, 2, chinese)
GROWING = {
    "a.txt": lambda texts: "".join(f"{text}\n" for text in texts),
    "utf16.txt": lambda texts: "".join(f"{text}\r\n\r\n" for text in texts).encode("utf-16"),
    "gbk.txt": lambda texts: "\n".join(texts).encode("gbk"),
    "a.jsonl": jsonl,
    "a.jsonl.gz": lambda texts: gzip.compress(jsonl(texts).encode()),
    "a.json": lambda texts: json.dumps([{"text": text} for text in texts]),
    "a.csv": lambda texts: "A title\n" + table(rows=list(enumerate(texts))),
    "a.parquet": lambda texts: parquet(text=texts),
}


@pytest.mark.slow
@pytest.mark.parametrize("mixture", [False, True])
def test_a_kill_after_any_durable_operation_changes_nothing(
    tmp_path, processes, tokenizer_folders, crash_everywhere, mixture
):
    texts = documents(36, sentences=(1, 3))
    write(tmp_path / "a" / "a.jsonl.gz", gzip.compress(jsonl(texts[:14] + texts[:5]).encode()))
    write(tmp_path / "a" / "b.json", json.dumps(texts[14:30]))
    write(tmp_path / "b" / "c.txt", "\n\n".join(texts[30:]))
    sources = "".join(f'[[produce.sources]]\ninputs = "{name}"\nweight = 1\n' for name in "ab")
    inputs = (
        ["--config", write(tmp_path / "mix.toml", sources)]
        if mixture
        else [tmp_path / "a", tmp_path / "b", "--passes", 2]
    )
    processes.run(
        *(*crash_everywhere, tmp_path / "runs", *inputs),
        *("--spool", "spool", "--tokenizer", tokenizer_folders["wordpiece"], "--max-length", 64, "--workers", 1),
        *("--shard-records", 30, "--deduplicate", "--held-out", 0.15, "--held-out-file", "held.jsonl"),
    )
    *killed, undisturbed = sorted((tmp_path / "runs").iterdir(), key=lambda folder: int(folder.name))
    records, held = read_records(undisturbed / "spool"), read_lines(undisturbed / "held.jsonl")
    assert int(killed[-1].name) > 40 and len(stems(undisturbed / "spool")) > 2 and held
    for folder in killed:
        assert read_records(folder / "spool") == records, folder
        assert read_lines(folder / "held.jsonl") == held and not debris(folder / "spool"), folder


@pytest.mark.slow
def test_real_kills_with_workers_while_a_trainer_takes_shards(tmp_path, produce, processes, command):
    write(tmp_path / "texts" / "a.jsonl", jsonl(documents(3000, 1)))
    write(tmp_path / "texts" / "one line.txt", " ".join(documents(5000, 2)))
    arguments = [tmp_path / "texts", "--shard-records", 40]
    spool, taken, rng = tmp_path / "spool", tmp_path / "taken", random.Random(0)
    taken.mkdir()

    def take_shards():
        for stem in stems(spool):
            for suffix in (".json", ".dat", ".dir", ".bak"):
                stem.with_suffix(suffix).rename(taken / (stem.name + suffix))

    for _ in range(4):
        process = processes.start(*command, *arguments, "--workers", 2, "--max-ready", 7)
        process.wait_for(lambda enough=rng.randint(1, 6): len(stems(spool)) >= enough)  # noqa: B008
        workers = psutil.Process(process.pid).children()
        process.kill()
        process.wait()
        assert len(workers) >= 2
        wait_until(lambda workers=workers: not any(map(is_alive, workers)), "the workers to exit")
        take_shards()
    processes.run(*command, *arguments)
    take_shards()
    assert read_records(taken) == produce(*arguments, "--max-ready", 99).records
    assert not debris(spool)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_with_a_true_summary(tmp_path, produce, processes, command, number):
    arguments = [write(tmp_path / "a.jsonl", jsonl(OLD)), "--shard-records", 10]
    process = processes.start(*command, *arguments, "--max-ready", 2, "--workers", 2)
    process.wait_for("paused")
    process.signal_group(number)
    assert json.loads(process.finish().out)["records"] == 20 and not debris(tmp_path / "spool")
    assert produce(*arguments, spool=tmp_path / "spool").records == produce(*arguments).records


@pytest.mark.parametrize("name", GROWING)
def test_a_second_run_takes_only_what_is_new(tmp_path, produce, name):
    folder = write(tmp_path / "texts" / name, GROWING[name](OLD)).parent
    spool = produce(folder).spool
    unchanged = produce(folder, spool=spool)
    assert unchanged.summary["shards"] == 0 and "--again" in unchanged.log and "nothing is new" in unchanged.log
    write(folder / name, GROWING[name](OLD + NEW))
    write(folder / "0.txt", "Another file.")
    grown = produce(folder, spool=spool)
    assert "only what is new" in grown.log and "--again" in grown.log and grown.summary["rejected"] == {}
    assert tokens_in(grown.records) == tokens_of([*OLD, *NEW, "Another file."])


def test_again_and_more_passes(tmp_path, produce):
    path = write(tmp_path / "a.jsonl", jsonl(NEW))
    spool = produce(path).spool
    assert tokens_in(produce(path, "--passes", 3, spool=spool).records) == tokens_of(NEW * 3)
    assert tokens_in(produce(path, "--again", spool=spool).records) == tokens_of(NEW * 4)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.json"])
def test_a_file_with_other_contents_is_new(tmp_path, produce, name):
    spool = produce(write(tmp_path / name, GROWING[name](NEW))).spool
    result = produce(write(tmp_path / name, GROWING[name](OLD)), spool=spool)
    assert "no longer holds" in result.log and tokens_in(result.records) == tokens_of(OLD + NEW)


def test_a_rotated_log_is_not_read_twice(tmp_path, produce):
    path = write(tmp_path / "logs" / "log.jsonl", jsonl(OLD[:10]))
    spool = produce(path.parent).spool
    append(path, jsonl(OLD[10:20]))
    path.rename(path.with_name("log.1.jsonl"))
    write(path, jsonl(OLD[20:40]))
    assert tokens_in(produce(path.parent, spool=spool).records) == tokens_of(OLD[:40])


def test_half_a_json_line_is_taken_when_it_is_whole(tmp_path, produce):
    whole = jsonl(OLD[:5])
    first = produce(write(tmp_path / "a.jsonl", whole[:-10]))
    append(tmp_path / "a.jsonl", whole[-10:])
    assert tokens_in(produce(tmp_path / "a.jsonl", spool=first.spool).records) == tokens_of(OLD[:5])


def test_a_name_keeps_the_position_when_the_inputs_change(tmp_path, produce):
    first, second = write(tmp_path / "a.jsonl", jsonl(OLD)), write(tmp_path / "b.jsonl", jsonl(NEW))
    spool = produce(first, "--name", "news").spool
    assert tokens_in(produce(first, second, "--name", "news", spool=spool).records) == tokens_of(OLD + NEW)
    assert "--max-length" in produce(first, "--name", "news", "--max-length", 64, spool=spool, status=2).log


def test_state_that_is_newer_or_damaged_is_refused(tmp_path, produce):
    path = write(tmp_path / "a.txt", "Ba.")
    spool = produce(path).spool
    [state] = spool.glob(".producers/*/state.sqlite")
    with sqlite3.connect(state) as database:
        database.execute("UPDATE facts SET value = '99' WHERE key = 'format_version'")
    assert "Upgrade" in produce(path, spool=spool, status=2).log
    state.write_bytes(b"x" * 5000)
    assert "damaged" in produce(path, spool=spool, status=2).log


def test_a_new_file_with_the_inode_size_and_time_of_an_old_one_is_new(tmp_path, produce):
    path = write(tmp_path / "texts" / "a.txt", "Ba da.\n")
    spool, old = produce(path.parent).spool, path.stat()
    path = write(path.rename(path.with_name("b.txt")), "Ki mo.\n")
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert tokens_in(produce(path.parent, spool=spool).records) == tokens_of(["Ba da.", "Ki mo."])
    path.rename(path.with_name("c.txt"))
    assert produce(path.parent, spool=spool).summary["documents"] == 0


def test_it_says_when_other_settings_make_it_start_from_the_beginning(tmp_path, produce):
    path = write(tmp_path / "a.txt", "Ba da.")
    first = produce(path)
    changed, same = (produce(path, "--text-field", "body", spool=first.spool) for _ in range(2))
    assert ["from the beginning" in result.log for result in (first, changed, same)] == [False, True, False]
