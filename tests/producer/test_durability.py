"""Text that has been read survives a stop at once, and a kill after a moment, though its file or pipe is gone."""

import gzip
import itertools
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import cache, partial

import pytest

from tests.producer.shards import append, jsonl, read_records, read_shard, stems, tokens_in, tokens_of, write
from tests.support import PRODUCER
from tests.text.samples import documents

TEXTS = documents(900, 7)


@pytest.fixture
def hasty(processes, command):
    words = [sys.executable, "-m", "tests.producer.hasty", *command[len(PRODUCER) :], "--workers", 1]
    return lambda *more, **options: processes.start(*words, *more, **options)


def published(spool):
    return tokens_in(read_records(spool))


def durable(spool):
    """The number of tokens, in shards or in the state."""
    (path,) = spool.glob(".producers/*/state.sqlite")
    with closing(sqlite3.connect(path)) as state:
        query = "SELECT total(tokens) FROM (SELECT tokens FROM pending UNION ALL SELECT tokens FROM open_shard)"
        return state.execute(query).fetchone()[0] + published(spool).total()


@pytest.mark.parametrize("given", ["logs", "logs/chat.jsonl"])
def test_a_log_that_is_never_quiet_and_is_rotated_away(tmp_path, produce, hasty, given):
    log, spool = write(tmp_path / "logs/chat.jsonl", ""), tmp_path / "spool"
    process = hasty(tmp_path / given, "--watch", "--quiet-seconds", 9999)
    process.wait_for("watching")
    for end in range(10, 50, 10):
        append(log, jsonl(TEXTS[end - 10 : end]))
        log.rename(log.with_name("chat.jsonl.1"))
        log.touch()
        process.wait_for(lambda end=end: durable(spool) == tokens_of(TEXTS[:end]).total())
    process.kill()
    process.wait()
    log.with_name("chat.jsonl.1").unlink()
    assert tokens_in(produce(tmp_path / given, spool=spool).records) == tokens_of(TEXTS[:40])


def test_a_trickle_is_published_without_a_quiet_time(tmp_path, hasty):
    log = write(tmp_path / "a.jsonl", "")
    process = hasty(log, "--watch", "--quiet-seconds", 1, "--max-length", 8000)
    process.wait_for("watching")
    append(log, jsonl(TEXTS[:1]))
    process.wait_for(lambda: append(log, "\n") or stems(tmp_path / "spool"))
    assert published(tmp_path / "spool") == tokens_of(TEXTS[:1])


def test_a_stop_publishes_what_has_come(tmp_path, processes, command):
    log = write(tmp_path / "a.jsonl", jsonl(TEXTS[:5]))
    process = processes.start(*command, log, "--watch", "--quiet-seconds", 9999)
    process.wait_for("watching")
    process.terminate()
    assert json.loads(process.finish().out)["documents"] == 5
    assert published(tmp_path / "spool") == tokens_of(TEXTS[:5])


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_what_was_read_ahead_of_a_full_spool_is_kept(tmp_path, produce, hasty, ending):
    texts, spool = documents(3000), tmp_path / "spool"
    log, expected = write(tmp_path / "logs/a.jsonl", jsonl(texts)), tokens_of(texts)
    process = hasty(log.parent, "--watch", "--max-ready", 1, "--shard-records", 50, "--workers", 2)
    process.wait_for("paused")
    if ending == "kill":
        process.wait_for(lambda: durable(spool) == expected.total())
    log.unlink()
    getattr(process, ending)()
    process.wait()
    assert len(stems(spool)) == 1
    assert tokens_in(produce(log.parent, spool=spool).records) == expected


def test_saves_decide_nothing_about_the_shards_of_files_that_are_not_watched(tmp_path, produce, hasty):
    words = [write(tmp_path / "a.jsonl", jsonl(TEXTS)), "--shard-records", 30, "--clean", "--held-out", 0.05]
    process = hasty(*words, "--max-ready", 1)
    process.wait_for("paused")
    most = 0.9 * tokens_of(TEXTS).total()
    process.wait_for(lambda: durable(tmp_path / "spool") > most)
    process.kill()
    process.wait()

    def shards(spool):
        manifests = [json.loads(stem.with_suffix(".json").read_text()) for stem in stems(spool)]
        sets = [read_shard(path.with_suffix("")) for path in sorted(spool.glob(".held-out/*.json"))]
        return [*map(read_shard, stems(spool))], [(one["files"], one.get("passes")) for one in manifests], sets

    assert shards(produce(*words, spool=tmp_path / "spool").spool) == shards(produce(*words).spool)


def rows(texts):
    return "".join(f'1,"{text}"\n' for text in texts)


@pytest.mark.parametrize(
    ("start", "render", "words"),
    [
        ("", jsonl, []),
        ("id,text\n", rows, ["--format", "csv"]),
        ("", lambda some: gzip.compress(jsonl(some).encode()), []),
    ],
    ids=["jsonl", "csv", "gzip"],
)
def test_a_pipe_that_trickles_is_published_as_it_comes_and_at_a_stop(tmp_path, hasty, start, render, words):
    texts, spool = documents(1520, 8), tmp_path / "spool"
    process = hasty("-", *words, "--quiet-seconds", 0, stdin=subprocess.PIPE, bufsize=0)
    process.stdin.write(start.encode())

    @cache
    def tokens(stem):
        return tokens_in(read_shard(stem)).total()

    def has_published(total):
        return sum(map(tokens, stems(spool))) >= total

    for first, end in itertools.pairwise([0, 3, 1500, 1510, 1520]):
        data = render(texts[first:end])
        process.stdin.write(data if isinstance(data, bytes) else data.encode())
        if end < len(texts):
            process.wait_for(partial(has_published, tokens_of(texts[:end]).total()))
    process.terminate()
    process.finish().stdin.close()
    assert published(spool) == tokens_of(texts)


def test_half_a_line_in_a_pipe_waits_for_the_rest(tmp_path, hasty):
    process = hasty("-", "--quiet-seconds", 0, stdin=subprocess.PIPE, bufsize=0)
    whole = jsonl(TEXTS[:3]).encode()
    process.stdin.write(whole[:-9])
    process.wait_for("published")
    process.communicate(whole[-9:])
    assert json.loads(process.finish().out)["rejected"] == {}
    assert published(tmp_path / "spool") == tokens_of(TEXTS[:3])
