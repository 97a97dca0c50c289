"""--clean drops copies, junk and what overlaps held-out text, and --keep-out a test file. Good text stays."""

import base64
import gzip
import json
import random
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from producer.cleaning.minhash import fingerprints
from producer.cleaning.words import Words
from tests.formats.test_formats import parquet
from tests.producer.shards import append, ids_of, jsonl, read_records, spans, tokens_in, tokens_of, write
from tests.producer.test_held_out_sets import held, sets_of, take_shards
from tests.support import ROOT, SHARED, needs_shared, read_lines
from tests.text.samples import chinese, documents, english

LONG = ["--max-length", 100_000, "--mask", "none"]  # so that each document is one span of one record


def prose(count, seed=0):
    """Documents of 60 words or more, and of 100 characters or more in Chinese."""
    written = documents(count - count // 2, seed, lambda rng: english(rng, (15, 20)), (4, 6))
    return written + documents(count // 2, seed, chinese, (10, 14))


def altered(text, number):
    """Each copy has a signature of its own."""
    changes = [text.upper(), text.replace(" ", "\n  ").replace("。", " 。 "), f"{text}\n-- Sent by Bo {number}"]
    return changes[number % 3]


def copies(texts):
    return [altered(text, number) for number, text in enumerate(texts)]


def dropped(done):
    return read_lines(Path(done.summary["dropped_sample"]))


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("producer.records.batching.BATCH", 4000)


def test_copies_go_across_files_and_runs_and_every_pass_keeps_the_same(tmp_path, produce, small_batches):
    texts, folder, spool = prose(60), tmp_path / "texts", tmp_path / "spool"
    write(folder / "a.jsonl", jsonl(texts + texts[:10]))
    write(folder / "b.jsonl", jsonl(copies(texts)))
    done = produce(folder, "--clean", "--passes", 3, *LONG, spool=spool)
    trained = take_shards(spool)
    assert len(trained) == 60 and set(trained.values()) == {3} and done.summary["documents"] == 180
    assert sum(done.summary["rejected"].values()) == 70 and done.summary["rejected"]["near_duplicate"] >= 40

    produce(folder, "--clean", "--passes", 4, *LONG, spool=spool)
    assert take_shards(spool) == dict.fromkeys(trained, 1)

    write(folder / "c.jsonl", jsonl([*(f"Bo says: {text}" for text in texts), *texts, *(new := prose(2, 1))]))
    later = produce(folder, "--clean", "--passes", 2, *LONG, spool=spool)
    assert take_shards(spool) == {ids_of(text): 2 for text in new} and sum(later.summary["rejected"].values()) == 120
    assert produce(folder, "--clean", "--again", *LONG, spool=spool).summary["documents"] == 62


def test_a_signature_does_not_hide_a_short_copy(tmp_path, produce):
    texts = documents(40, 0, lambda rng: english(rng, (12, 14)), (1, 1))
    signed = [f"{text}\nSent from my little phone, so please forgive the spelling" for text in texts]
    done = produce(write(tmp_path / "a.jsonl", jsonl(texts[:10] + signed + texts[10:20])), "--clean", *LONG)
    assert Counter(spans(done.records)) == Counter(map(ids_of, texts[:10] + signed[10:]))


def test_spaces_inside_words_do_not_hide_a_copy(tmp_path, produce):
    texts = documents(10, sentences=(12, 15))
    done = produce(write(tmp_path / "a.jsonl", jsonl(texts + [text.replace("a", "a ") for text in texts])), "--clean")
    assert tokens_in(done.records) == tokens_of(texts)


def test_texts_that_share_a_third_are_no_copies(tmp_path, produce):
    parts = prose(200)[:100]
    texts = [f"{one} {other}" for one, other in zip(parts, parts[1:] + parts[:1], strict=True)]
    assert produce(write(tmp_path / "a.jsonl", jsonl(texts)), "--clean").summary["documents"] == 100


def test_a_document_that_has_grown_is_no_copy_of_itself(tmp_path, produce):
    lines, spool = prose(40)[:20], tmp_path / "spool"
    produce(path := write(tmp_path / "a.txt", "\n".join(lines[:19]) + "\n"), "--clean", spool=spool)
    append(path, lines[19] + "\n")
    assert tokens_in(produce(path, "--clean", "--passes", 2, spool=spool).records) == tokens_of(lines * 2)


def test_a_later_pass_that_is_first_to_read_tells_growth_from_copies(tmp_path, produce, monkeypatch):
    """As happens under --passes forever."""
    lines, others, folder = prose(40)[:20], prose(20, 1), tmp_path / "texts"
    write(folder / "old.jsonl", jsonl(others))
    path = write(folder / "a.txt", "\n".join(lines[:19]) + "\n")
    take_shards(spool := produce(folder, "--clean").spool)
    append(path, lines[19] + "\n")
    for number, text in enumerate(copies(others)):
        write(folder / f"new{number}.jsonl", jsonl([text]))
    monkeypatch.setattr("producer.records.mixing.Feed.pass_numbers", lambda _: iter([1]))
    assert tokens_in(produce(folder, "--clean", "--passes", 2, spool=spool).records) == tokens_of(lines + others)


def test_a_producer_goes_on_when_the_flag_comes_and_goes(tmp_path, produce):
    old, new, spool = prose(10), prose(10, 1), tmp_path / "spool"
    produce(path := write(tmp_path / "a.jsonl", jsonl(old)), spool=spool)
    append(path, jsonl(new + new))
    done = produce(path, "--clean", "--passes", 2, spool=spool)
    assert tokens_in(done.records) == tokens_of((old + new) * 2) and done.summary["rejected"] == {"duplicate": 10}
    assert produce(path, spool=spool).summary["documents"] == 0


def test_watch_drops_copies_of_earlier_deliveries(tmp_path, processes, command):
    texts, spool = prose(40)[:20], tmp_path / "spool"
    path = write(tmp_path / "a.jsonl", jsonl(texts[:10]))
    process = processes.start(*command, path, "--clean", "--watch", "--quiet-seconds", 0.1, "--passes", 2)
    process.wait_for("published")
    append(path, jsonl(copies(texts[:10]) + texts))
    process.wait_for(lambda: tokens_in(read_records(spool)).total() >= tokens_of(texts * 2).total())
    assert tokens_in(read_records(spool)) == tokens_of(texts * 2)


def junk():
    rng, sentence = random.Random(0), prose(1)[0][:70]
    yield "repetition", f"{sentence}\n" * 8
    yield "repetition", "我们喜欢学习历史" * 30
    yield "repetition", "-=" * 300
    yield "boilerplate", "Home | About us | Contact | Log in\nPrivacy Policy. Copyright 2024 Bada. All rights reserved."
    yield "boilerplate", "首页 | 关于我们 | 联系我们 | 网站地图\n版权所有 京ICP备1234号"
    yield "encoded_bytes", base64.encodebytes(rng.randbytes(900)).decode()
    yield "encoded_bytes", "data:text/plain;base64," + base64.b64encode(prose(1)[0].encode()).decode()
    yield "encoded_bytes", rng.randbytes(200).hex(" ")
    yield "encoded_bytes", prose(2)[1].encode().decode("cp1252", "replace")
    yield "unknown_tokens", " ".join("".join(rng.choices("αβγδεζηθικλμνξ", k=5)) for _ in range(30))


def test_junk_is_counted_by_its_reason_and_can_be_read(tmp_path, produce):
    texts, bad = prose(30), [(reason, text.strip()) for reason, text in junk()]
    done = produce(write(tmp_path / "a.jsonl", jsonl(texts + [text for _, text in bad])), "--clean", "--passes", 2)
    assert tokens_in(done.records) == tokens_of(texts * 2) and done.summary["documents"] == 60
    assert done.summary["rejected"] == Counter(reason for reason, _ in bad)
    assert sorted((row["reason"], row["text"]) for row in dropped(done)) == sorted(bad)
    size = sum(len(text) for _, text in bad)
    assert done.summary["dropped_share"] == pytest.approx(size / (size + sum(map(len, texts))))
    assert "most of the text" not in done.log


def test_pages_with_no_line_of_their_own_are_boilerplate(tmp_path, produce):
    rng, stock = random.Random(0), documents(12, 1, sentences=(1, 1))
    pages = ["\n".join([*rng.sample(stock, 3), text]) for text in prose(60)]
    empty = ["\n".join(rng.sample(stock, 4)) for _ in range(10)]
    done = produce(write(tmp_path / "a.jsonl", jsonl(pages + empty)), "--clean")
    assert tokens_in(done.records) == tokens_of(pages) and done.summary["rejected"]["boilerplate"] > 5


def good_texts():
    rng = random.Random(0)
    agent = "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/120.0 Safari"
    log = [
        f'10.0.0.{rng.randrange(9)} - - [01/Feb/2024:10:{n // 60:02}:{n % 60:02}] "GET / HTTP/1.1" 200 7 "{agent}"'
        for n in range(1200)
    ]
    words = sorted(set(" ".join(documents(100)).lower().split()))
    entries = [f"{word}\nPart of speech: noun\nMeaning: {' '.join(rng.choices(words, k=3))}" for word in words]
    return {
        "code": [path.read_text() for path in sorted((ROOT / "producer/sources").glob("*.py"))],
        "lines of a log": log,
        "logs": ["\n".join(log[start : start + 40]) for start in range(0, len(log), 40)],
        "dictionary": entries,
        "long words with digits": [
            "ในปี2566ประเทศไทยมีนักท่องเที่ยวต่างชาติเดินทางเข้ามามากกว่า28ล้านคนซึ่งเพิ่มขึ้นจากปีก่อน",
            "AbstractOAuth2AuthenticationProvider oauth2AuthenticationProvider = new OAuth2AuthenticationProvider();",
        ],
        "word list": ["\n".join(words)],
        "short lines": ["History", "Where is my card?", "return None", "你好吗", "* * *", "Home"] * 30,
    }


@pytest.mark.parametrize("name", good_texts())
def test_good_text_is_left_alone(tmp_path, produce, name):
    path = write(tmp_path / "a.jsonl", jsonl(texts := good_texts()[name]))
    done = produce(path, "--clean", "--objective", "causal", kind="byte-level")
    assert (done.summary["documents"], done.summary["rejected"]) == (len(texts), {})
    assert done.records == produce(path, "--objective", "causal", kind="byte-level").records


def test_a_formula_in_held_out_text_does_not_cost_the_rest(tmp_path, produce):
    path = write(tmp_path / "a.jsonl", jsonl(good_texts()["lines of a log"]))
    summary = produce(path, "--clean", "--held-out", 0.05).summary
    assert summary["held_out"] > 30 and summary["dropped_share"] < 0.01


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("name", ["wikitext2-valid.txt", "zh-gsd-dev.txt"])
def test_real_text_is_left_alone(produce, name):
    done = produce(SHARED / "corpora" / name, "--document", "line", "--clean", "--held-out", 0.05, kind="byte-level")
    assert sum(done.summary["rejected"].values()) < 0.01 * done.summary["documents"]


def test_it_says_when_most_of_the_text_is_dropped_and_samples_only_a_little(tmp_path, produce):
    texts = prose(50)
    done = produce(write(tmp_path / "a.jsonl", jsonl(texts * 4)), "--clean")
    assert done.log.count("dropped most of the text") == 1 and "(75%), chiefly as duplicate" in done.log
    assert len(sample := {row["text"] for row in dropped(done)}) == 20 and sample < set(texts)
    foreign = produce(write(tmp_path / "b.txt", dict(junk())["unknown_tokens"]), "--clean")
    assert not foreign.records and "--model" in foreign.log and "--no-clean" in foreign.log


@pytest.mark.parametrize("to_file", [False, True])
def test_no_copy_of_held_out_text_is_trained_and_none_of_trained_text_held_out(tmp_path, produce, to_file):
    texts, spool, file = prose(120), tmp_path / "spool", tmp_path / "held.jsonl"
    words = [tmp_path / "texts", "--clean", "--held-out", 0.2, "--passes", 2, *LONG]
    words += ["--held-out-file", file] * to_file

    def aside():
        return {ids_of(row["text"]) for row in read_lines(file)} if to_file else set().union(*held(spool))

    write(tmp_path / "texts/a.jsonl", jsonl(texts + copies(texts)))
    done = produce(*words, spool=spool)
    first = aside()
    assert 10 < len(first) == done.summary["held_out"] and first < set(map(ids_of, texts))
    assert take_shards(spool) == {ids_of(text): 2 for text in texts if ids_of(text) not in first}

    # New documents that quote a held-out sentence lose it, and those that are mostly quotation go.
    quoted = [text for text in texts[:60] if ids_of(text) in first][:6]
    own = prose(12, 1)[:6]
    quoting = [f"{mine} {theirs.partition('.')[0]}." for mine, theirs in zip(own[:3], quoted, strict=False)]
    quoting += [f"{mine[:150]}. {theirs[-200:]}" for mine, theirs in zip(own[3:], quoted[3:], strict=True)]
    write(tmp_path / "texts/b.jsonl", jsonl(quoting))
    done = produce(*words, spool=spool)
    rest = [number for number, text in enumerate(quoting) if ids_of(text) not in aside()]
    assert take_shards(spool) == {ids_of(own[number]): 2 for number in rest if number < 3}
    assert done.summary["rejected"] == {"held_out_overlap": len(rest)} and min(rest) < 3 <= max(rest)


@pytest.mark.parametrize("to_file", [False, True])
def test_text_that_quotes_trained_text_is_not_held_out(tmp_path, produce, small_batches, to_file):
    old, spool, file = prose(60)[:30], tmp_path / "spool", tmp_path / "held.jsonl"
    new = [f"{mine} {theirs.partition('.')[0]}." for mine, theirs in zip(prose(60, 1), old, strict=False)]
    words = ["--clean", "--held-out", 0.3, *LONG, *["--held-out-file", file] * to_file]
    produce(write(tmp_path / "a.jsonl", jsonl(old + prose(10, 2)[5:] * 20 + new)), *words, spool=spool)
    aside = {ids_of(row["text"]) for row in read_lines(file)} if to_file else set().union(*held(spool))
    quoting_trained = [text for text, quoted in zip(new, old, strict=True) if ids_of(quoted) not in aside]
    assert 15 < len(quoting_trained) < 30 and set(take_shards(spool)) >= set(map(ids_of, quoting_trained))


@pytest.mark.parametrize("flag", ["--deduplicate", "--clean"])
@pytest.mark.parametrize("to_file", [False, True])
def test_each_document_is_counted_once(tmp_path, produce, flag, to_file):
    words = [flag, "--held-out", 0.3, *["--held-out-file", tmp_path / "held.jsonl"] * to_file]
    summary = produce(write(tmp_path / "a.jsonl", jsonl(prose(80)[:40] * 2)), *words).summary
    assert summary["rejected"] == {"duplicate": 40} and 5 < summary["held_out"] == 40 - summary["documents"]


def test_one_long_document_is_whole_in_every_pass_but_for_its_held_out_pieces(tmp_path, produce):
    text = "\n".join(documents(700))
    done = produce(write(tmp_path / "a.txt", text), "--clean", "--held-out", 0.2, "--passes", 2, "--mask", "none")
    aside = tokens_in([record for records in sets_of(done.spool) for record in records])
    assert aside and tokens_in(done.records) + aside + aside == tokens_of([text] * 2)


TEST = [*prose(2, 7), "Ba da ki mo lu ne so fa gi?", "Where is my card?", "Yes"]
SAVED = {
    "test.txt": lambda: "\n".join(TEST),
    "labelled.txt": lambda: "".join(f"spam\t{text}\n" for text in TEST),
    "test.jsonl.gz": lambda: gzip.compress(jsonl(TEST).encode()),
    "test.tsv": lambda: "".join(f"{text}\t1\r\n" for text in ["text", *TEST]).encode("utf-16"),
    "test.parquet": lambda: parquet(text=TEST),
    "field.json": lambda: json.dumps([{"body": text} for text in TEST]),
    "no labels.csv": lambda: "Review\n" + "\n".join(TEST),
    "numbered.csv": lambda: "".join(f"{n % 2};{text}\n" for n, text in enumerate(TEST)),
    "in doubt.csv": lambda: f"title,body\n{TEST[0]},{TEST[1]}\n{TEST[2]},{TEST[3]}\n{TEST[4]},{TEST[4]}\n",
    "conll.txt": lambda: "\n".join("".join(f"{word}\tO\n" for word in text.split()) for text in TEST),
    "pairs.csv": lambda: f"sentence1,sentence2\n{TEST[0]},{TEST[1]}\n{TEST[2]},{TEST[3]}\n{TEST[4]},{TEST[4]}\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_what_overlaps_a_test_file_is_kept_out(tmp_path, produce, name):
    own, words, lines = prose(8), TEST[0].split(), documents(60, 3)
    kept = [f"{own[0]} {' '.join(words[20:31])}", own[1] + TEST[1][30:41], f"Yes, {own[2]} Where is my card? No."] * 2
    gone = [f"{own[0]} {' '.join(words[20:32]).upper()}", own[1] + TEST[1][30:50], f"{own[2]} {TEST[2]} No."]
    gone += ["where is my card", "yes."]
    cut = {f"{own[3]}\n{TEST[3]}": own[3], "\n".join([*lines[:30], TEST[0], *lines[30:]]): "\n".join(lines)}
    corpus = write(tmp_path / "a.json", json.dumps([{"body": text} for text in [*kept, *gone, *cut]]))
    done = produce(corpus, "--text-field", "body", "--keep-out", write(tmp_path / name, SAVED[name]()), "--passes", 2)
    assert tokens_in(done.records) == tokens_of([*kept, *cut.values()] * 2)
    assert (done.summary["documents"], done.summary["rejected"]) == (16, {"test_overlap": 7})
    assert re.search(rf"--keep-out .*{name} has \d texts?", done.log)


def test_a_test_file_that_does_not_give_all_its_text_is_refused(tmp_path, produce):
    corpus = write(tmp_path / "a.txt", "Ba da.")
    for test, cause in [
        (tmp_path / "absent.txt", "no such file"),
        (write(tmp_path / "empty.txt", ""), "has no text"),
        (write(tmp_path / "other.csv", "query_id,label\nq1,yes\n"), "has no text"),
        (write(tmp_path / "broken.jsonl", '{"text": "Ba."}\n{"text": "Da.\n{"text": "Ki."}\n'), "broken.jsonl, line 2"),
    ]:
        done = produce(corpus, "--keep-out", test, status=2)
        assert cause in done.log and test.name in done.log and not done.records


def mixture(folder, texts):
    """One source has the texts, and the other has copies of them, the last one first."""
    write(folder / "a/texts.jsonl", jsonl(texts))
    write(folder / "b/texts.jsonl", jsonl(copies(texts)[::-1]))
    sources = "".join(f'[[produce.sources]]\ninputs = "{name}"\nweight = 1\n' for name in "ab")
    return ["--config", write(folder / "mix.toml", sources), "--clean", "--passes", 2]


def test_a_mixture_has_one_of_each_whatever_the_workers(tmp_path, produce, small_batches):
    words = [*mixture(tmp_path, prose(120)), *LONG]
    one, three = (produce(*words, "--workers", count) for count in (1, 3))
    assert one.records == three.records and one.summary["rejected"] == three.summary["rejected"]
    trained = Counter(spans(one.records))
    assert len(trained) == 120 and min(trained.values()) >= 2 and sum(one.summary["rejected"].values()) == 120


@pytest.mark.parametrize("inputs", ["all/good", "all/**/b.*", "all/g*"])
def test_a_file_that_two_sources_list_is_whole_in_both(tmp_path, produce, inputs):
    texts = prose(60)
    write(tmp_path / "all/a.jsonl", jsonl(texts[:30]))
    write(tmp_path / "all/good/b.jsonl", jsonl(texts[30:] + texts[30:35]))
    sources = "".join(f'[[produce.sources]]\ninputs = "{one}"\nweight = 1\n' for one in ("all", inputs))
    done = produce("--config", write(tmp_path / "mix.toml", sources), "--clean", *LONG)
    trained = Counter(spans(done.records))
    assert done.summary["rejected"] == {"duplicate": 10} and "warning" not in done.log
    assert {trained[ids_of(text)] for text in texts[30:]} <= {2, 3, 4}


def test_it_names_a_source_that_is_left_with_little_to_repeat(tmp_path, produce):
    texts = prose(60)
    words = mixture(tmp_path, texts)
    write(tmp_path / "b/texts.jsonl", jsonl([*texts[:20], *prose(1, 1)]))
    log = produce(*words).log
    assert f"the source {tmp_path / 'b'} has lost 9" in log and log.count("warning") == 1


def test_a_named_producer_knows_the_text_of_its_earlier_inputs(tmp_path, produce):
    texts, words = prose(20), ["--clean", "--name", "crawl"]
    spool = produce(write(tmp_path / "monday/a.jsonl", jsonl(texts[:15])), *words).spool
    done = produce(write(tmp_path / "tuesday/b.jsonl", jsonl(texts[::-1])), *words, spool=spool)
    assert (done.summary["documents"], done.summary["rejected"]) == (5, {"duplicate": 15})


@pytest.fixture
def killed(tmp_path, processes, tokenizer_folders, monkeypatch):
    """The spools of a producer that is killed at each commit in turn, and run again. The last was never disturbed."""

    def run(*words):
        monkeypatch.setenv("ONLY_COMMITS", "1")
        script, runs = Path(__file__).with_name("crash_everywhere.py"), tmp_path / "runs"
        common = ["--spool", "spool", "--tokenizer", tokenizer_folders["wordpiece"], "--mask", "token"]
        processes.run(sys.executable, script, runs, *words, *common)
        spools = sorted(runs.glob("*/spool"), key=lambda spool: int(spool.parent.name))
        assert len(spools) > 10
        return spools

    return run


@pytest.mark.slow
def test_a_kill_changes_nothing(tmp_path, killed):
    texts = prose(32)[:16]
    quoting = [f"{mine} {theirs.partition('.')[0]}." for mine, theirs in zip(prose(32, 1), texts, strict=False)]
    corpus = write(tmp_path / "a.jsonl", jsonl([*texts, dict(junk())["repetition"], *copies(texts), *quoting, *texts]))
    words = ["--clean", "--held-out", 0.3, "--keep-out", write(tmp_path / "test.txt", texts[3])]

    def made(spool):
        (sample,) = spool.glob(".producers/*/dropped.jsonl")
        return read_records(spool), sets_of(spool), read_lines(sample)

    *disturbed, calm = map(made, killed(corpus, *words, "--passes", 2, "--workers", 2, "--shard-records", 16))
    assert calm[1] and len({row["reason"] for row in calm[2]}) == 5
    assert disturbed == [calm] * len(disturbed)


@pytest.mark.slow
def test_a_killed_mixture_keeps_one_of_each(tmp_path, killed):
    texts = prose(96)[:48]
    words = [*mixture(tmp_path, texts), "--max-length", 1024, "--workers", 1, "--shard-records", 14]
    number_of = {ids_of(form): number for forms in (texts, copies(texts)) for number, form in enumerate(forms)}
    for spool in killed(*words, "--held-out", 0):
        trained = Counter(spans(read_records(spool)))
        assert sorted(number_of[ids] for ids in trained) == list(range(48)) and min(trained.values()) >= 2


def test_hashes_stay_as_stored_indexes_have_them():
    words = Words(["The ＧＰＵ, 北京 大学", "the gpu北京大学!"])
    assert words.hashes(words.edges[:-1], words.edges[1:]).tolist() == [8334200429902687326] * 2
    (one,) = fingerprints(Words([" ".join(f"word{letter}" for letter in "abcdefghijklmnopqrstuvwx") + ". Bo"]))
    assert (one.sketch[:12], one.bands[0]) == ("*G@+)uB/;Gi`", 6256372423947876487)
    assert one.forms == [3828858886486146700, 8046027175845628003]
