"""Whatever happens to the files, each line is taken once."""

import gzip
import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from producer.sources import identity
from producer.sources.inputs import Source
from tests.producer.shards import append, jsonl, read_records, stems, tokens_in, tokens_of, write
from tests.producer.test_resuming import GROWING
from tests.text.samples import documents

LINES = documents(60, 3)


def lines(start, end, texts=LINES):
    return "".join(f"{text}\n" for text in texts[start:end])


def copytruncate(log, to="app.log.1"):
    shutil.copyfile(log, log.with_name(to))
    os.truncate(log, 0)
    return log.with_name(to)


def rename(log, to="app.log.1"):
    old = log.rename(log.with_name(to))
    log.touch()
    return old


def compress(path):
    write(path.with_name(f"{path.name}.gz"), gzip.compress(path.read_bytes()))
    path.unlink()


def copy_all(folder, to):
    subprocess.run(["cp", "-a", folder, to], check=True)


@pytest.mark.parametrize("rotate", [copytruncate, rename])
@pytest.mark.parametrize("compressed", ["never", "at once", "later"])
@pytest.mark.parametrize("passes", [1, 2])
def test_rotated_logs(tmp_path, produce, rotate, compressed, passes):
    log, spool = write(tmp_path / "logs/app.log", ""), tmp_path / "spool"
    for day in range(3):
        append(log, lines(20 * day, 20 * day + 12))
        produce(log.parent, "--passes", passes, spool=spool)
        append(log, lines(20 * day + 12, 20 * day + 20))  # which the producer has not seen yet
        old = rotate(log, f"app.log.{day}")
        if compressed == "later":
            produce(log.parent, "--passes", passes, spool=spool)
        if compressed != "never":
            compress(old)
    result = produce(log.parent, "--passes", passes, spool=spool)
    assert tokens_in(result.records) == tokens_of(LINES * passes) and "warning" not in result.log


@pytest.mark.parametrize("to", [".1", "-20250131"])
@pytest.mark.parametrize(
    ("name", "render", "field"), [("a.tsv", "1\t{}".format, "2"), ("a.jsonl", json.dumps, "text")], ids=["tsv", "jsonl"]
)
def test_a_rotated_file_keeps_its_format(tmp_path, produce, name, render, field, to):
    rows = [*map(render, LINES)]
    log = write(tmp_path / "logs" / name, lines(0, 20, rows))
    spool = produce(log.parent, "--text-field", field).spool
    append(log, lines(20, 60, rows))
    compress(rename(log, name + to))
    assert tokens_in(produce(log.parent, "--text-field", field, spool=spool).records) == tokens_of(LINES)


@pytest.mark.parametrize("count", [20, 1000])
@pytest.mark.parametrize(
    ("name", "render", "end"),
    [
        ("a.jsonl", jsonl, '{"text": "Cut sh'),
        ("a.xml", lambda all: "".join(map("<doc>{}</doc>\n".format, all)), "</a>\n"),
    ],
    ids=["a broken last line", "a closing tag"],
)
def test_what_follows_the_text_that_was_taken_may_change(tmp_path, produce, name, render, end, count):
    old = documents(count, 1)
    path = write(tmp_path / "texts" / name, render(old) + end)
    spool = produce(path.parent).spool
    write(path, render(old + LINES) + end)
    assert tokens_in(produce(path.parent, spool=spool).records) == tokens_of(old + LINES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_edit_late_in_the_text_that_was_taken_is_noticed(tmp_path, produce, encoding):
    first, second = ([*LINES[:50], middle, *LINES[50:]] for middle in ("Ba da.", "Ki mo."))
    path = write(tmp_path / "texts/a.txt", lines(0, None, first).encode(encoding))
    spool = produce(path.parent).spool
    write(path, lines(0, None, second).encode(encoding))
    assert tokens_in(produce(path.parent, spool=spool).records) == tokens_of(first + second)


@pytest.mark.parametrize("count", [5, 400])
def test_a_writer_that_goes_on_at_its_old_offset_after_copytruncate(tmp_path, produce, count):
    log, spool = write(tmp_path / "logs/app.log", ""), tmp_path / "spool"
    texts = documents(4 * count, 1)
    with log.open("wb", buffering=0) as writer:
        for step in range(4):
            writer.write(lines(step * count, (step + 1) * count, texts).encode())
            if step in (0, 3):
                compress(copytruncate(log, f"app.log.{step}"))
            result = produce(log.parent, "--document", "line", spool=spool, kind="byte-level")
    assert tokens_in(result.records, "byte-level") == tokens_of(texts, "byte-level")


def test_a_file_with_the_inode_of_a_shorter_one_continues_its_own_text(tmp_path, produce):
    """As `gzip -r` leaves them."""
    short, long = write(tmp_path / "texts/a.txt", lines(0, 20)), write(tmp_path / "texts/b.txt", lines(0, 60))
    spool = produce(short.parent).spool
    write(short.with_name("a.txt.gz"), gzip.compress(short.read_bytes()))
    write(short, gzip.compress(long.read_bytes())).rename(short.with_name("b.txt.gz"))
    long.unlink()
    assert produce(short.parent, spool=spool).summary["documents"] == 0


def test_a_copy_that_turns_up_after_its_original_was_read_as_new(tmp_path, produce):
    log = write(tmp_path / "logs/app.log", lines(0, 10))
    spool = produce(log.parent).spool
    write(log, lines(20, 30))
    assert "no longer holds" in produce(log.parent, spool=spool).log
    write(log.with_name("late"), lines(0, 20))
    assert tokens_in(produce(log.parent, spool=spool).records) == tokens_of(LINES[:30])


def test_a_log_that_is_emptied_and_refilled_while_it_is_open(tmp_path, processes, command):
    old, new = documents(5000, 1), documents(5000, 2)
    log = write(tmp_path / "logs/app.log", lines(0, None, old))
    assert log.stat().st_size > 1 << 20
    process = processes.start(*command, log.parent, "--max-ready", 1, "--shard-records", 100, "--workers", 1)
    process.wait_for("paused")
    copytruncate(log)
    append(log, lines(0, None, new))
    (taken := tmp_path / "taken").mkdir()

    def take_shards():
        ended = process.poll() is not None
        for stem in stems(tmp_path / "spool"):
            for suffix in (".dat", ".dir", ".bak", ".json"):
                stem.with_suffix(suffix).rename(taken / (stem.name + suffix))
        return ended

    process.wait_for(take_shards)
    process.finish()
    assert tokens_in(read_records(taken)) == tokens_of(old + new)


@pytest.mark.parametrize("original", ["stays", "is deleted", "is overwritten"])
def test_files_that_only_begin_and_end_alike_both_stay_whole(tmp_path, produce, original):
    start, end = documents(500, 4), documents(9, 5)
    first, second = ([*start, middle, *end] for middle in ("Ba da.", "Ki mo."))
    path = write(tmp_path / "texts/a.txt", lines(0, None, first))
    assert path.stat().st_size > 1 << 16
    spool = produce(path.parent).spool
    if original == "is deleted":
        path.unlink()
    write(path if original == "is overwritten" else path.with_name("b.txt"), lines(0, None, second))
    assert tokens_in(produce(path.parent, spool=spool).records) == tokens_of(first + second)


def test_a_file_continues_only_one_that_is_gone_and_only_one_file_does(tmp_path, produce):
    path = write(tmp_path / "texts/a.txt", lines(0, 10))
    spool = produce(path.parent).spool
    write(path.with_name("b.txt"), lines(0, 20))
    assert tokens_in(produce(path.parent, spool=spool).records) == tokens_of(LINES[:10] + LINES[:20])
    write(path.with_name("c.txt"), lines(0, 12))
    write(path.with_name("d.txt"), lines(0, 12))
    path.unlink()
    assert tokens_in(produce(path.parent, spool=spool).records) == tokens_of(LINES[:20] + LINES[:12] * 2)


def test_a_long_file_that_grows_is_not_read_again_and_is_still_known_later(tmp_path, produce, monkeypatch):
    old = documents(2000, 1)
    log = write(tmp_path / "logs/app.log", lines(0, None, old))
    spool = produce(log.parent).spool
    append(log, lines(0, 10))
    with monkeypatch.context() as patch:
        patch.setattr(identity, "WHOLLY_CHECKED", 1000)
        patch.delattr(identity.Contents, "begins_with")
        produce(log.parent, spool=spool)
    append(log, lines(10, 20))
    compress(log)
    assert tokens_in(produce(log.parent, spool=spool).records) == tokens_of(old + LINES[:20])


@pytest.mark.parametrize("how", ["cp -a", "mv", "cp"])
@pytest.mark.parametrize("named", [[], ["--name", "news"]])
def test_a_corpus_and_spool_on_another_disk(tmp_path, produce, how, named):
    old, new = tmp_path / "old", tmp_path / "disk/new"
    texts = {name: documents(5, seed) for seed, name in enumerate(GROWING)}
    for name, render in GROWING.items():
        write(old / "texts" / name, render(texts[name]))
    produce(old / "texts", *named, spool=old / "spool")
    new.parent.mkdir()
    {"cp -a": copy_all, "mv": shutil.move, "cp": lambda *paths: subprocess.run(["cp", "-r", *paths])}[how](old, new)
    assert produce(new / "texts", *named, spool=new / "spool").summary["records"] == 0
    append(new / "texts/a.jsonl", jsonl(LINES))
    everything = [text for some in (*texts.values(), LINES) for text in some]
    assert tokens_in(produce(new / "texts", *named, spool=new / "spool").records) == tokens_of(everything)


@pytest.mark.parametrize("named", [[], ["--name", "mix"]])
def test_a_mixture_whose_sources_are_called_by_their_paths_can_move(tmp_path, produce, named):
    for number, name in enumerate("ab"):
        write(tmp_path / "old" / name / "texts.jsonl", jsonl(documents(20, number)))
    write(tmp_path / "old/mix.toml", "".join(f'[[produce.sources]]\ninputs = "{name}"\nweight = 1\n' for name in "ab"))
    produce("--config", tmp_path / "old/mix.toml", *named, spool=tmp_path / "old/spool")
    copy_all(tmp_path / "old", tmp_path / "new")
    assert produce("--config", tmp_path / "new/mix.toml", *named, spool=tmp_path / "new/spool").summary["records"] == 0


def test_another_corpus_or_other_settings_do_not_take_a_producer_over(tmp_path, produce):
    for number, name in enumerate("ab"):
        write(tmp_path / name / "README.txt", "Ba da.")
        write(tmp_path / name / "texts.jsonl", jsonl(documents(20, number)))
    spool = produce(tmp_path / "a").spool
    assert produce(tmp_path / "b", spool=spool).summary["documents"] == 21
    copy_all(tmp_path / "a", tmp_path / "c")
    assert produce(tmp_path / "c", "--seed", 1, spool=spool).summary["documents"] == 21
    assert produce(tmp_path / "a", spool=spool).summary["documents"] == 0


@pytest.mark.parametrize("original", ["stays", "is deleted"])
def test_a_longer_corpus_elsewhere_continues_only_one_that_is_gone(tmp_path, produce, original):
    spool = produce(write(tmp_path / "small/a.txt", lines(0, 10)).parent).spool
    if original == "is deleted":
        shutil.rmtree(tmp_path / "small")
    result = produce(write(tmp_path / "large/a.txt", lines(0, 60)).parent, spool=spool)
    assert tokens_in(result.records) == tokens_of(LINES + LINES[:10] * (original == "stays"))


def test_a_copy_in_progress_waits_under_watch(tmp_path, processes, command):
    log, spool = write(tmp_path / "logs/app.log", lines(0, 20)), tmp_path / "spool"
    process = processes.start(*command, log.parent, "--watch", "--quiet-seconds", 0.1)

    def published(texts):
        process.wait_for(lambda: tokens_in(read_records(spool)).total() >= tokens_of(texts).total())
        assert tokens_in(read_records(spool)) == tokens_of(texts)

    published(LINES[:20])
    copy = write(log.with_name("app.log.1"), lines(0, 3))
    write(log.with_name("other.log"), lines(40, 45))
    published(LINES[:20] + LINES[40:45])
    assert f"found the new file {log.with_name('other.log')}" in process.log
    append(log, lines(20, 30))
    append(copy, lines(3, 30))
    write(log, lines(30, 40))
    published(LINES[:45])
    compress(copy)
    append(log, lines(45, 60))
    published(LINES)


@pytest.mark.parametrize(
    ("old", "name", "new"),
    [
        ("Thank", "b.txt", "Thanksgiving falls late this year."),
        ("Thank", "a.txt", "Thanksgiving falls late this year."),
        ("Thank", "b.txt", "Thank you for the letter."),
        ("Dear Bo,\n", "b.txt", "Dear Bo,\nthe key is here.\n"),
        ("Ba da. " * 50 + "Thank", "b.txt", "Ba da. " * 50 + "Thanksgiving."),
    ],
    ids=["a word", "under the same name", "a whole word", "a line", "in the middle of a word"],
)
def test_a_beginning_in_common_is_no_proof_that_a_file_continues_another(tmp_path, produce, old, name, new):
    path = write(tmp_path / "inbox/a.txt", old)
    spool = produce(path.parent).spool
    path.unlink()
    write(path.with_name(name), new)
    assert tokens_in(produce(path.parent, spool=spool).records) == tokens_of([old, new])


@pytest.mark.parametrize("to", ["app.log.1", "app.log.old", "app-2025.log"])
def test_a_log_of_one_short_line_is_still_continued(tmp_path, produce, to):
    log = write(tmp_path / "logs/app.log", "Ba.\n")
    spool = produce(log.parent).spool
    append(log, "Da.\n")
    compress(rename(log, to))
    assert tokens_in(produce(log.parent, spool=spool).records) == tokens_of(["Ba.", "Da."])


@pytest.mark.parametrize("given", ["app.log", "*.log"])
@pytest.mark.parametrize("rotate", [copytruncate, rename])
def test_a_log_that_is_named_is_followed_through_its_rotations(tmp_path, produce, given, rotate):
    os.utime(write(tmp_path / "logs/app.log.9", "From before the producer began."), (1e9, 1e9))
    log = write(tmp_path / "logs/app.log", lines(0, 10))
    spool = produce(log.with_name(given)).spool
    for day in (1, 2):
        append(log, lines(10 * day, 10 * day + 10))
        compress(rotate(log, f"app.log.{day}"))
    append(log, lines(30, 60))
    write(log.with_name("app.log.bak"), "A copy that was made by hand.")
    assert tokens_in(produce(log.with_name(given), spool=spool).records) == tokens_of(LINES)


def test_an_inbox_that_is_emptied_daily_costs_the_same_each_day(tmp_path, produce, monkeypatch):
    inbox, spool, opened, opens, sizes = tmp_path / "inbox", tmp_path / "spool", [], [], []
    monkeypatch.setattr(identity, "KEPT_GONE", 40, raising=False)
    monkeypatch.setattr(
        Source, "open", lambda source, path, real=Source.open: opened.append(path) or real(source, path)
    )
    opening = " ".join(LINES)[:700]
    for day in range(4):
        shutil.rmtree(inbox, ignore_errors=True)
        for number, text in enumerate(mails := documents(40, day, sentences=(1, 1))):
            write(inbox / f"{day}-{number}.txt", f"{opening} {text}")
        opened.clear()
        assert produce(inbox, spool=spool).summary["tokens"] == tokens_of(f"{opening} {one}" for one in mails).total()
        opens.append(len(opened))
        with closing(sqlite3.connect(next(spool.glob(".producers/*/state.sqlite")))) as state:
            sizes.append([state.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in ("texts", "marks")])
    assert max(opens) <= 3 * opens[0] and sizes[1:] == [[80, 80]] * 3


def test_files_that_begin_alike_are_known_again_when_all_are_compressed(tmp_path, produce):
    paths = [write(tmp_path / f"inbox/{n}.txt", lines(0, 9) + f"Ba {n}.\n") for n in range(12)]
    spool = produce(tmp_path / "inbox").spool
    for path in paths:
        compress(path)
    assert produce(tmp_path / "inbox", spool=spool).summary["documents"] == 0


@pytest.mark.parametrize("lists_its_inputs", [True, False])
def test_files_that_the_shell_lists_are_taken_once(tmp_path, produce, lists_its_inputs):
    paths = [write(tmp_path / f"texts/{n}.txt", lines(15 * n, 15 * n + 15)) for n in range(4)]
    spool = produce(*paths[:2]).spool
    if not lists_its_inputs:  # as in a state of format 2
        with closing(sqlite3.connect(next(spool.glob(".producers/*/state.sqlite")))) as state, state:
            state.execute("DELETE FROM facts WHERE key = 'inputs'")
    for inputs in (paths[1:3], [tmp_path / "texts"], paths[:1]):
        records = produce(*inputs, spool=spool).records
    assert tokens_in(records) == tokens_of(LINES)
