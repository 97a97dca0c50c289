"""The producer as a long-running program, beside trainers and other producers."""

import gzip
import json
import os
import pty
import resource
import socket
import subprocess
import sys
import termios
from collections import Counter
from functools import partial

import psutil
import pytest

from tests.producer.shards import (
    append,
    debris,
    jsonl,
    read_records,
    read_shard,
    spans,
    stems,
    tokens_in,
    tokens_of,
    write,
)
from tests.support import PRODUCER
from tests.text.samples import CHINESE, chinese, documents

TEXTS = documents(600)


def move(stem, folder):
    folder.mkdir(exist_ok=True)
    for suffix in (".json", ".dat", ".dir", ".bak"):
        stem.with_suffix(suffix).rename(folder / (stem.name + suffix))


def test_watch_takes_new_files_and_appended_lines(tmp_path, processes, command):
    folder, spool = tmp_path / "texts", tmp_path / "spool"
    folder.mkdir()
    process = processes.start(*command, folder, "--watch", "--quiet-seconds", 0.1)
    process.wait_for("watching")

    def published(count):
        process.wait_for(lambda: tokens_in(read_records(spool)).total() >= tokens_of(TEXTS[:count]).total())
        assert tokens_in(read_records(spool)) == tokens_of(TEXTS[:count])

    log = write(folder / "new" / "log.txt", f"{TEXTS[0]}\n{TEXTS[1][:9]}")
    published(1)
    append(log, f"{TEXTS[1][9:]}\n")
    published(2)
    whole = gzip.compress(jsonl(TEXTS[3:]).encode())
    copy = write(folder / "slow copy.jsonl.gz", whole[:20])
    append(log, f"{TEXTS[2]}\n")
    published(3)
    append(copy, whole[20:])
    published(len(TEXTS))
    process.terminate()
    summary = json.loads(process.finish().out)
    assert (summary["rejected"], summary["tokens"]) == ({}, tokens_of(TEXTS).total())


def test_watch_takes_a_last_line_with_no_end_in_time(tmp_path, processes, command):
    path = write(tmp_path / "a.txt", "Ba da.")
    process = processes.start(*command, path, "--watch", "--quiet-seconds", 0.1)
    process.wait_for("published")
    assert tokens_in(read_records(tmp_path / "spool")) == tokens_of(["Ba da."])


@pytest.mark.slow
def test_endless_passes_with_watch_take_up_a_new_file(tmp_path, processes, command):
    folder, spool = write(tmp_path / "texts" / "a.txt", "Ba.\n").parent, tmp_path / "spool"
    arguments = ["--watch", "--quiet-seconds", 0, "--passes", "forever", "--shard-records", 2, "--max-ready", 1]
    process = processes.start(*command, folder, *arguments)
    process.wait_for("paused")
    write(folder / "b.txt", "Ki mo")

    def trained_on_it():
        for stem in stems(spool):
            if tokens_of(["Ki mo"]) <= tokens_in(read_shard(stem)):
                return True
            move(stem, tmp_path / "claimed")
        return False

    process.wait_for(trained_on_it)


def test_watch_publishes_full_shards_without_waiting_for_quiet(tmp_path, processes, command):
    path = write(tmp_path / "a.jsonl", "")
    process = processes.start(*command, path, "--watch", "--quiet-seconds", 9999, "--shard-records", 5)
    process.wait_for("watching")
    append(path, jsonl(TEXTS[:100]))
    process.wait_for("published")
    assert {len(read_shard(stem)) for stem in stems(tmp_path / "spool")} == {5}


def test_it_pauses_at_max_ready_and_an_event_wakes_it(tmp_path, processes, command):
    never_poll = (
        "import sys, producer.publishing.backpressure as p, producer.cli as c; p.POLL_SECONDS = 1e9; sys.exit(c.main())"
    )
    arguments = [*command[len(PRODUCER) :], write(tmp_path / "a.jsonl", jsonl(TEXTS[:50])), "--passes", "forever"]
    process = processes.start(sys.executable, "-c", never_poll, *arguments, "--max-ready", 3, "--shard-records", 4)
    process.wait_for("paused: the spool is full")
    assert len(stems(tmp_path / "spool")) == 3
    move(stems(tmp_path / "spool")[0], tmp_path / "claimed")
    process.wait_for(lambda: process.log.count("paused") == 2)
    assert len(stems(tmp_path / "spool")) == 3
    assert "for ever" in process.log


def test_it_pauses_while_its_latest_shards_are_quarantined(tmp_path, processes, command):
    spool, path = tmp_path / "spool", write(tmp_path / "a.jsonl", jsonl(TEXTS))
    process = processes.start(*command, path, "--max-ready", 2, "--shard-records", 4)
    for _ in range(5):
        process.wait_for(lambda: stems(spool))
        assert "quarantined" not in process.log
        move(stems(spool)[0], spool / "quarantine")
    process.wait_for("paused: the latest 5 shards were all quarantined")
    assert len(stems(spool)) < 2
    move(stems(spool / "quarantine")[-1], tmp_path / "deleted")
    process.wait_for(lambda: len(stems(spool)) == 2)


def test_it_pauses_while_the_disk_is_nearly_full(tmp_path, produce, monkeypatch):
    free, seen = iter([10**9] * 3), []

    def disk_usage(spool):
        seen.append(len(stems(spool)))
        return 10**12, 0, next(free, 10**11)

    monkeypatch.setattr("shutil.disk_usage", disk_usage)
    monkeypatch.setattr("producer.publishing.backpressure.POLL_SECONDS", 0)
    result = produce(write(tmp_path / "a.txt", "Ba."))
    assert result.log.count("nearly full") == 1 and seen == [0] * 4 and len(result.records) == 1


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_write_that_finds_no_room_is_tried_again(tmp_path, produce, processes, command):
    path = write(tmp_path / "a.jsonl", jsonl(TEXTS))
    impatient = (
        "import sys, producer.publishing.loop as p, producer.cli as c; p.RETRY_SECONDS = 0.1; sys.exit(c.main())"
    )
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    process = processes.start(sys.executable, "-c", impatient, *command[len(PRODUCER) :], path, preexec_fn=limit)
    process.wait_for("the disk is full")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert json.loads(process.finish().out)["documents"] == len(TEXTS)
    assert read_records(tmp_path / "spool") == produce(path).records and not debris(tmp_path / "spool")


def test_shards_are_capped_by_records_and_by_size(tmp_path, produce):
    path = write(tmp_path / "a.jsonl", jsonl(TEXTS))
    by_count, by_size = produce(path, "--shard-records", 25), produce(path, "--shard-megabytes", 0.05)
    assert {len(read_shard(stem)) for stem in stems(by_count.spool)[:-1]} == {25}
    sizes = [sum(file.stat().st_size for file in by_size.spool.glob(f"{stem.name}.*")) for stem in stems(by_size.spool)]
    assert min(sizes[:-1]) > 44_000 and max(sizes) <= 50_000
    assert by_count.records == by_size.records and by_size.summary["shards"] == len(sizes)
    assert all("train" in stem.name and "." not in stem.name for stem in stems(by_size.spool))


def test_producers_split_one_corpus_in_one_spool(tmp_path, processes, command):
    path = write(tmp_path / "a.jsonl", jsonl(TEXTS * 2))
    started = [
        processes.start(*command, path, "--part", f"{k}/3", "--shard-records", 9, "--deduplicate") for k in (1, 2, 3)
    ]
    assert all(json.loads(process.finish().out)["documents"] > 150 for process in started)
    assert tokens_in(read_records(tmp_path / "spool")) == tokens_of(TEXTS)


def test_a_second_copy_of_a_running_producer_is_refused(tmp_path, produce, processes, command):
    path = write(tmp_path / "a.jsonl", jsonl(TEXTS[:9]))
    processes.start(*command, path, "--watch").wait_for("watching")
    assert "--part" in produce(path, spool=tmp_path / "spool", status=2).log


def test_two_pipes_at_once_and_a_stop_while_one_is_silent(tmp_path, processes, command):
    silent = processes.start(*command, "-", stdin=subprocess.PIPE)
    silent.wait_for(lambda: list(tmp_path.glob("spool/.producers/*/state.sqlite")))
    for _ in range(2):
        other = processes.start(*command, "-", stdin=subprocess.PIPE)
        other.communicate(b"Ba da.")
        other.finish()
    assert "no text" in processes.run(*command, "-", status=2).log
    silent.terminate()
    silent.finish().stdin.close()
    assert tokens_in(read_records(tmp_path / "spool")) == tokens_of(["Ba da."] * 2)


def mixture(tmp_path, weights, sizes):
    """Each source has one word of its own, so that its tokens can be told apart."""
    lines = []
    for number, (weight, size) in enumerate(zip(weights, sizes, strict=True)):
        texts = documents(size, number, partial(chinese, vocabulary=[CHINESE[number][0]]), (1, 3 + 9 * number))
        write(tmp_path / f"{number}" / "a.jsonl", jsonl(texts).replace('"text"', f'"field{number}"'))
        lines += ["[[produce.sources]]", f'name = "s{number}"', f'inputs = ["{number}"]', f"weight = {weight}"]
        lines += [f'text_field = "field{number}"']
    return write(tmp_path / "mix.toml", "\n".join(lines))


def shares(records):
    tokens = Counter()
    for span in spans(records):
        tokens[span[0]] += len(span)
    firsts = [next(iter(tokens_of([word[0]]))) for word in CHINESE[:5]]
    return [tokens[first] / tokens.total() for first in firsts]


def test_a_mixture_meets_its_weights_in_every_shard(tmp_path, produce):
    weights = [0.2, 0.3, 0.2, 0.1, 0.2]
    config = mixture(tmp_path, weights, [2000, 200, 100, 1, 10])
    result = produce("--config", config, "--shard-records", 100, "--mask", "token")
    assert len(stems(result.spool)) > 3
    for stem in stems(result.spool)[:-1]:
        assert shares(read_shard(stem)) == pytest.approx(weights, abs=0.02)
    described = result.summary["sources"]
    assert [source["share"] for source in described] == pytest.approx(shares(result.records))
    assert described[0]["passes"] == 1 and described[3]["passes"] > 10
    small = tokens_of([json.loads((tmp_path / "3" / "a.jsonl").read_text())["field3"]]).total()
    assert described[3]["passes"] == pytest.approx(described[3]["tokens"] / small, abs=0.01)

    again = partial(produce, "--config", config, "--shard-records", 100, "--mask", "token", spool=result.spool)
    assert again().summary["records"] == 0
    write(tmp_path / "3" / "b.jsonl", json.dumps({"field3": "研。" * 3000}))
    assert [source["share"] for source in again().summary["sources"]] == pytest.approx(weights, abs=0.02)


def test_a_source_with_no_text_is_refused(tmp_path, produce):
    assert "s1 has no text" in produce("--config", mixture(tmp_path, [1, 1], [10, 0]), status=2).log


def test_any_number_of_workers_gives_the_same_records(tmp_path, processes, command):
    small_batches = "import sys, producer.records.batching as b, producer.cli as c; b.BATCH = 2000; sys.exit(c.main())"
    config, found = mixture(tmp_path, [2, 1], [800, 20]), []
    for workers in (1, 3):
        arguments = [*command[len(PRODUCER) :], "--spool", tmp_path / str(workers * 100), "--workers", workers]
        process = processes.run(sys.executable, "-c", small_batches, *arguments, "--config", config, "--deduplicate")
        found.append((read_records(tmp_path / str(workers * 100)), process.out))
    assert found[0] == found[1] and len(found[0][0]) > 30


def test_a_worker_that_dies_ends_the_producer(tmp_path, processes, command):
    path = write(tmp_path / "a.jsonl", jsonl(TEXTS))
    process = processes.start(*command, path, "--workers", 2, "--passes", "forever")
    process.wait_for("for ever")
    psutil.Process(process.pid).children()[-1].kill()
    assert "a worker died" in process.finish(status=1).log


def test_the_settings_file_and_the_summary_in_words(tmp_path, processes, tokenizer_folders):
    shared = f'spool = "spool"\nmodel = "{tokenizer_folders["wordpiece"]}"\nmax_length = 64\n'
    config = write(tmp_path / "pretrain.toml", shared + "[produce]\nclean = false\nheld_out = 0\n")
    process = processes.run(*PRODUCER, write(tmp_path / "a.jsonl", jsonl(TEXTS)), "--config", config)
    count = len(read_records(tmp_path / "spool"))
    assert f"600 documents, {tokens_of(TEXTS).total():,} tokens, {count:,} records, 1 shard." in process.out
    assert "\r" not in process.log


@pytest.mark.parametrize("obstacle", ["disk", "quarantine"])
def test_a_trainer_that_started_it_is_told_what_a_pause_waits_for(tmp_path, processes, command, produce, obstacle):
    spool, words = tmp_path / "spool", [write(tmp_path / "a.jsonl", jsonl(TEXTS[:50])), "--shard-records", 1]
    if obstacle == "quarantine":
        for stem in stems(produce(*words, spool=spool).spool):
            move(stem, spool / "quarantine")
    more = ["--passes", 2] if obstacle == "quarantine" else ["--min-free-gigabytes", 1e9]
    ours, theirs = socket.socketpair()
    with ours, ours.makefile() as lines:
        with theirs:
            child = [sys.executable, "-m", "producer.child", *command[len(PRODUCER) :], "--workers", 1]
            processes.start(*child, *words, *more, stdout=theirs.fileno())
        events = map(json.loads, filter(str.strip, lines))
        pause = next(event for event in events if event["message"].startswith("paused"))
    assert pause["obstacle"] == obstacle


def test_a_terminal_gets_a_progress_bar(tmp_path, processes, command):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    processes.run(*command, write(tmp_path / "a.jsonl", jsonl(TEXTS)), stderr=theirs)
    assert "100%|" in os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)


def test_events_alone_bring_new_files_and_a_scan_alone_does_too(tmp_path, processes, command):
    for number, change in enumerate(["w.SCAN_SECONDS = 1e9", "w.InputWatcher.on_any_event = lambda *_: None"]):
        folder, spool = write(tmp_path / f"texts{number}/a.txt", "Ba.\n").parent, tmp_path / f"spool{number}"
        code = f"import sys, producer.sources.watching as w, producer.cli as c; {change}; sys.exit(c.main())"
        arguments = [*command[len(PRODUCER) :], "--spool", spool, folder, "--watch", "--quiet-seconds", 0]
        process = processes.start(sys.executable, "-c", code, *arguments)
        process.wait_for("published")
        write(folder / "deep/down/b.txt", "Ki mo.\n")
        process.wait_for("found the new file")
        append(folder / "deep/down/b.txt", "Da.\n")
        process.wait_for(lambda spool=spool: tokens_in(read_records(spool)) == tokens_of(["Ba.", "Ki mo.", "Da."]))


def test_a_new_file_is_read_though_another_never_goes_quiet(tmp_path, processes, command):
    log = write(tmp_path / "texts/app.log", "Ba.\n")
    process = processes.start(*command, log.parent, "--watch", "--quiet-seconds", 1, "--max-length", 8000)
    process.wait_for("published")
    write(log.with_name("new.txt"), "Ki mo.\n")
    process.wait_for(lambda: append(log, "\n") or "found the new file" in process.log)


def test_a_manifest_names_the_files_that_its_text_came_from(tmp_path, produce, monkeypatch):
    monkeypatch.setattr("producer.records.batching.BATCH", 1)
    words = {write(tmp_path / f"texts/{n}.txt", word[0] * 99): word[0] for n, word in enumerate(CHINESE[:4])}
    for stem in stems(produce(tmp_path / "texts", "--shard-records", 3).spool):
        inside = [str(path) for path, word in words.items() if tokens_of([word]) <= tokens_in(read_shard(stem))]
        assert json.loads(stem.with_suffix(".json").read_text())["files"] == inside
    for number in range(30):
        write(tmp_path / f"many/{number}.txt", "Ba.")
    [stem] = stems(produce(tmp_path / "many").spool)
    manifest = json.loads(stem.with_suffix(".json").read_text())
    assert (len(manifest["files"]), manifest["more_files"]) == (20, 10)
