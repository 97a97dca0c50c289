"""A small sample of new text is published for trainers to score, and is never trained."""

import itertools
import json
import os
import textwrap
from collections import Counter

import pytest

from mlm_pretrain.guards.junk_screen import JunkScreen
from mlm_pretrain.spool.reader import Shard
from producer.cleaning import holdout
from producer.publishing import holdout_sets
from tests.producer.shards import (
    append,
    ids_of,
    jsonl,
    read_records,
    read_shard,
    spans,
    stems,
    tokens_in,
    tokens_of,
    write,
)
from tests.support import wait_until
from tests.text.samples import chinese, documents, english, toy_tokenizer


def numbered(count, seed):
    """Short documents, no two of them alike."""
    return [f"{seed} {number} {text}" for number, text in enumerate(documents(count, seed, sentences=(1, 1)))]


def sets_of(spool):
    return [read_shard(path.with_suffix("")) for path in sorted((spool / ".held-out").glob("*.json"))]


def held(spool):
    return [set(spans(records)) for records in sets_of(spool)]


def take_shards(spool):
    taken = read_records(spool)
    for path in spool.glob("train*"):
        path.unlink()
    return Counter(spans(taken))


def test_each_document_is_in_every_pass_or_else_in_the_set_of_its_delivery(tmp_path, produce):
    spool, words = tmp_path / "spool", [tmp_path / "texts", "--held-out", 0.1, "--passes", 3, "--max-length", 256]
    for month in (1, 2):
        texts = numbered(400, month)
        write(tmp_path / "texts" / f"{month}.jsonl", jsonl(texts))
        done = produce(*words, spool=spool)
        assert len(sets := held(spool)) == month and 25 < len(sets[-1]) == done.summary["held_out"] < 55
        assert sets[-1] < set(map(ids_of, texts))
        assert take_shards(spool) == {ids_of(text): 3 for text in texts if ids_of(text) not in sets[-1]}
    assert all("masked_lm_labels" not in record for records in sets_of(spool) for record in records)
    assert [name for name in os.listdir(spool) if "train" in name] == []  # That is what the stock trainer looks for.

    produce(*words, spool=spool)
    write(tmp_path / "texts" / "copy.jsonl", jsonl(texts))
    produce(tmp_path / "texts", "--passes", 4, "--max-length", 256, spool=spool)  # Not even without the flag.
    assert held(spool) == sets and set(trained := take_shards(spool)).isdisjoint(sets[0] | sets[1])
    assert Counter(trained.values()) == {1: 400 - len(sets[0]), 5: 400 - len(sets[1])}


def test_the_sample_hardly_grows_with_the_corpus_and_spans_it(tmp_path, produce, monkeypatch):
    for module in (holdout, holdout_sets):
        monkeypatch.setattr(module, "SET_BYTES", 3000)
    texts = numbered(8000, 1)
    spool = produce(write(tmp_path / "a.jsonl", jsonl(texts)), "--held-out", 0.2, "--mask", "none").spool
    sample = set().union(*held(spool))
    chosen = [place for place, text in enumerate(texts) if ids_of(text) in sample]
    assert 6000 < sum(len(texts[place]) for place in chosen) < 24_000 < sum(map(len, texts)) / 15
    assert chosen[0] < 50 and chosen[-1] > 4000


@pytest.mark.parametrize(("joiner", "options"), [("\n", {}), (" ", {}), ("", {"sentence": chinese})])
def test_one_long_document_gives_pieces_and_loses_nothing(tmp_path, produce, joiner, options):
    text = joiner.join(documents(2500, **options))
    done = produce(write(tmp_path / "book.txt", text), "--held-out", 0.05, "--passes", 2, "--mask", "none")
    (records,) = sets_of(done.spool)
    aside, trained, everything = tokens_in(records), tokens_in(done.records), tokens_of([text])
    assert 0.01 < aside.total() / everything.total() < 0.07 and done.summary["held_out"]
    assert trained + aside + aside == everything + everything


def test_held_out_lines_stay_out_when_a_long_document_grows_or_is_edited_or_is_produced_again(tmp_path, produce):
    spool, lines = tmp_path / "spool", [text for text in numbered(3000, 1) if len(text) >= 48]
    # Every line begins with the same number, which would otherwise be taken for its label.
    path, words = tmp_path / "book.txt", ["--held-out", 0.05, "--mask", "none", "--format", "text"]

    def heads(records):
        """A line's number, and its first word."""
        ids = " ".join(f" {token}" for record in records for token in record["input_ids"])
        return {line for line in lines if " ".join(f" {token}" for token in ids_of(line[:30])[:-3]) + " " in ids}

    for part, more in ((lines[200:1200], []), (lines[200:], []), (lines[200:], ["--passes", 2]), (lines, ["--again"])):
        write(path, "".join(f"{line}\n" for line in part))
        take_shards(spool)
        trained = heads(produce(path, *words, *more, spool=spool).records)
        aside = heads(record for records in sets_of(spool) for record in records)
        assert len(aside) > 20 and aside & trained == set()
    assert len(trained) > 0.85 * len(lines)


def test_again_holds_out_the_same_and_nothing_that_was_trained(tmp_path, produce):
    path, spool = write(tmp_path / "a.jsonl", jsonl(numbered(300, 1))), tmp_path / "spool"
    produce(path, "--held-out", 0.05, spool=spool)
    sets, trained = held(spool), take_shards(spool)
    assert "too little" not in produce(path, "--held-out", 0.2, "--again", spool=spool).log
    assert (held(spool), take_shards(spool)) == (sets, trained)


def test_a_causal_set_has_each_document_with_its_end_token(tmp_path, produce):
    texts = numbered(300, 1)
    done = produce(write(tmp_path / "a.jsonl", jsonl(texts)), "--held-out", 0.1, "--objective", "causal")
    (records,) = sets_of(done.spool)
    aside, trained = (Counter(t for record in some for t in record["input_ids"]) for some in (records, done.records))
    end = toy_tokenizer("wordpiece").eos_id
    assert aside[end] == done.summary["held_out"] and aside + trained == tokens_of(texts) + Counter({end: 300})


def test_too_little_text_is_all_trained_with_a_warning(tmp_path, produce):
    done = produce(write(tmp_path / "a.txt", "Ba da."), "--held-out", 0.01)
    assert "too little text to hold any out" in done.log and len(done.records) == 1 and not sets_of(done.spool)


@pytest.mark.slow
def test_text_that_a_later_pass_reads_first_is_held_out_of_all(tmp_path, produce, processes, command):
    spool, old, new = tmp_path / "spool", numbered(12_000, 1), numbered(300, 2)
    path, words = write(tmp_path / "a.jsonl", jsonl(old)), ["--held-out", 0.1, "--passes", 4, "--mask", "none"]
    words += ["--max-length", 256]
    shards = len(stems(produce(path, *words, "--shard-records", 400).spool))
    process = processes.start(
        *command, path, *words, "--shard-records", 400, "--max-ready", shards // 2, "--workers", 1
    )
    process.wait_for("paused")
    append(path, jsonl(new))
    trained = Counter()
    while process.poll() is None or stems(spool):
        wait_until(lambda: stems(spool) or process.poll() is not None)
        for stem in stems(spool):
            trained.update(spans(read_shard(stem)))
            stem.with_suffix(".json").unlink()
    produce(path, *words, spool=spool)  # The first passes catch up.
    aside, trained = set().union(*held(spool)), trained + take_shards(spool)
    assert aside & set(map(ids_of, new)) and trained == {ids_of(t): 4 for t in old + new if ids_of(t) not in aside}


def test_a_file_with_other_text_in_it_gives_a_new_set(tmp_path, produce):
    for month in (1, 2):
        path = write(tmp_path / "this month.jsonl", jsonl(texts := numbered(300, month)))
        produce(path, "--max-length", 256, "--held-out", 0.1, "--passes", 2, spool=tmp_path / "spool")
        assert len(sets := held(tmp_path / "spool")) == month and sets[-1] < set(map(ids_of, texts))
        assert take_shards(tmp_path / "spool") == {ids_of(text): 2 for text in texts if ids_of(text) not in sets[-1]}


def test_a_watched_trickle_gathers_until_it_is_worth_a_set(tmp_path, processes, command):
    spool, path = tmp_path / "spool", write(tmp_path / "a.jsonl", jsonl(numbered(100, 1)))
    process = processes.start(*command, path, "--held-out", 0.2, "--watch", "--quiet-seconds", 0, "--workers", 1)
    process.wait_for(lambda: len(stems(spool)) == 1)
    for delivery in range(2, 14):
        append(path, jsonl(numbered(30, delivery)))
        process.wait_for(lambda count=delivery: len(stems(spool)) == count)
    assert 3 <= len(sets := held(spool)) <= 6 and len(sets[-1]) > len(sets[1])


def in_files(folder, texts, each):
    for start in range(0, len(texts), each):
        write(folder / f"{start:03d}.txt", "\n\n".join(texts[start : start + each]))


LAYOUTS = {
    "paragraphs": lambda folder, texts: in_files(folder, texts, len(texts)),
    "small files": lambda folder, texts: in_files(folder, texts, 1),
    "lines": lambda folder, texts: write(folder / "a.txt", "\n".join(texts)),
    "wrapped": lambda folder, texts: write(folder / "a.txt", textwrap.fill(" ".join(texts))),
    "one line": lambda folder, texts: write(folder / "a.txt", " ".join(texts)),
    "three documents": lambda folder, texts: write(folder / "a.jsonl", jsonl(" ".join(texts[n::3]) for n in range(3))),
}


def so_many_bytes(size, seed=0, **options):
    texts = documents(size // 40, seed, **options)
    totals = itertools.accumulate(len(text.encode()) for text in texts)
    return [text for text, total in zip(texts, totals, strict=True) if total <= size]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("size", "sentence"), [(10_000, english), (30_000, english), (30_000, chinese)])
def test_the_defaults_hold_out_about_the_share_of_a_little_text(tmp_path, produce, layout, size, sentence):
    LAYOUTS[layout](tmp_path / "texts", texts := so_many_bytes(size, sentence=sentence))
    done = produce(tmp_path / "texts", defaults=True)
    (records,) = sets_of(done.spool)
    aside, everything = tokens_in(records), tokens_of(texts)
    assert 0.03 < aside.total() / everything.total() < 0.07 and aside + tokens_in(done.records) == everything


@pytest.mark.parametrize("passes", [1, 4])
def test_twelve_small_deliveries_all_pass_the_screen_and_in_time_give_a_set(tmp_path, produce, passes):
    spool, everything = tmp_path / "spool", Counter()
    for number in range(12):
        write(tmp_path / "texts" / f"{number}.txt", "\n\n".join(texts := so_many_bytes(2000, number)))
        done = produce(tmp_path / "texts", "--passes", passes, "--max-length", 64, spool=spool, defaults=True)
        everything += tokens_of(texts)
        assert done.summary["shards"] == 1 and (number < 4 or sets_of(spool))
    assert [JunkScreen(toy_tokenizer())(Shard(stem)) for stem in stems(spool)] == [None] * 12
    aside = tokens_in([record for records in sets_of(spool) for record in records])
    assert 0.025 < aside.total() / everything.total() < 0.07
    assert tokens_in(done.records) == {token: passes * count for token, count in (everything - aside).items()}


def manifests_of_sets(spool):
    return [json.loads(path.read_text()) for path in sorted((spool / ".held-out").glob("*.json"))]


def test_a_set_names_its_files_and_its_shards(tmp_path, produce):
    spool, texts = tmp_path / "spool", numbered(120, 1)
    in_files(tmp_path / "texts", texts, 1)
    produce(tmp_path / "texts", "--held-out", 0.3, spool=spool)
    inside = [str(tmp_path / f"texts/{n:03d}.txt") for n, text in enumerate(texts) if ids_of(text) in held(spool)[0]]
    later = write(tmp_path / "texts/later.jsonl", jsonl(numbered(100, 2)))
    produce(tmp_path / "texts", "--held-out", 0.3, spool=spool)
    first, second = manifests_of_sets(spool)
    assert (first["files"], first["more_files"]) == (inside[:20], len(inside) - 20)
    assert second["files"] == [str(later)] and "more_files" not in second
    assert [first["shards"], second["shards"]] == [[stem.name] for stem in stems(spool)]


def test_what_waits_for_a_set_is_left_out_once_its_shard_is_quarantined(tmp_path, produce):
    spool, words = tmp_path / "spool", [tmp_path / "texts", "--held-out", 0.02]
    for number, count in enumerate((300, 120, 300)):
        write(tmp_path / f"texts/{number}.jsonl", jsonl(numbered(count, number)))
        assert produce(*words, spool=spool).summary["held_out"]
        if number == 1:
            assert len(sets_of(spool)) == 1
            (spool / "quarantine").mkdir()
            for path in list(spool.glob(f"{stems(spool)[-1].name}.*")):
                path.rename(spool / "quarantine" / path.name)
    assert manifests_of_sets(spool)[1]["files"] == [str(tmp_path / "texts/2.jsonl")]
    assert held(spool)[1] < set(map(ids_of, numbered(300, 2)))


@pytest.mark.slow
def test_a_kill_after_any_durable_operation_changes_no_set(tmp_path, processes, tokenizer_folders, crash_everywhere):
    processes.run(
        *(*crash_everywhere, tmp_path / "runs"),
        *(write(tmp_path / "a.jsonl", jsonl(numbered(50, 1))), "--passes", 2, "--held-out", 0.2, "--workers", 1),
        *("--spool", "spool", "--tokenizer", tokenizer_folders["wordpiece"], "--max-length", 64, "--shard-records", 20),
    )
    *killed, calm = sorted((tmp_path / "runs").iterdir(), key=lambda folder: int(folder.name))
    assert int(killed[-1].name) > 60 and len(sets_of(calm / "spool")) == 1
    for folder in killed:
        assert read_records(folder / "spool") == read_records(calm / "spool"), folder
        assert sets_of(folder / "spool") == sets_of(calm / "spool"), folder
        assert len(os.listdir(folder / "spool/.held-out")) == 4
