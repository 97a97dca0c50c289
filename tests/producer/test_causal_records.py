"""Causal records are the documents end to end, whatever batches, workers, shards and restarts fall in between."""

import json
import signal

import pytest

from producer.records import batching
from tests.causal.samples import END, EOS, backend, write_tokenizer
from tests.producer.shards import ALL_TEXT, append, jsonl, read_records, stems, write
from tests.support import PRODUCER, wait_until
from tests.text.samples import chinese, documents, toy_tokenizer

LENGTH = 50


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "BATCH", 2000)
    return ["--tokenizer", write_tokenizer(tmp_path / "gpt"), "--objective", "causal", "--max-length", LENGTH]


def stream_of(texts):
    return [token for text in texts for token in (*backend().encode(text).ids, EOS)]


def joined(records):
    assert all(record.keys() == {"input_ids"} for record in records)
    return [token for record in records for token in record["input_ids"]]


def short(records):
    return [index for index, record in enumerate(records) if len(record["input_ids"]) != LENGTH]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("passes", [1, 2])
def test_only_the_last_record_is_short(tmp_path, produce, options, workers, passes):
    texts = [*documents(100), "!", " ".join(documents(700, seed=1)), *documents(20, sentence=chinese)]
    assert max(map(len, texts)) > 2 * 2**15, "one document spans sections and batches"
    more = ["--workers", workers, "--passes", passes, "--shard-megabytes", 0.2]
    done = produce(write(tmp_path / "a.jsonl", jsonl(texts)), *options, *more)
    assert joined(done.records) == stream_of(texts) * passes
    assert short(done.records) == [len(done.records) - 1]
    assert (done.summary["tokens"], done.summary["unknown_rate"]) == (len(joined(done.records)), 0)
    assert len(stems(done.spool)) > 2
    for stem in stems(done.spool):
        assert json.loads(stem.with_suffix(".json").read_text())["objective"] == "causal"
        assert sum(path.stat().st_size for path in done.spool.glob(f"{stem.name}.*")) <= 200_000


def test_the_end_token_in_a_text_is_text_and_a_later_run_takes_what_is_new(tmp_path, produce, options):
    path = write(tmp_path / "a.jsonl", jsonl([f"Ba {END} da"]))
    first = produce(path, *options)
    assert joined(first.records).count(EOS) == 1 and backend().decode(joined(first.records)) == f"Ba {END} da"
    assert produce(path, *options, spool=first.spool).records == first.records
    append(path, jsonl(["Kilo"]))
    assert joined(produce(path, *options, spool=first.spool).records[1:]) == stream_of(["Kilo"])


def test_a_long_document_ends_where_a_section_of_it_is_held_out(tmp_path, produce, options, monkeypatch):
    monkeypatch.setattr(batching, "BATCH", 10**7)
    text = " ".join(documents(2000))
    more = ["--held-out", 0.4, "--held-out-file", tmp_path / "held.jsonl"]
    ids = joined(produce(write(tmp_path / "a.jsonl", jsonl([text, "Bada"])), *options, *more).records)
    pieces = backend().decode(ids, skip_special_tokens=False).split(END)
    assert len(pieces) > 3 and all(piece in text for piece in pieces if piece != "Bada")


def test_a_mixture_keeps_its_weights_in_full_records_and_leaves_no_text_out(tmp_path, produce, options):
    corpora = {
        "big": (documents(100), 0.6),
        "small": (documents(20, sentence=chinese), 0.3),
        "tiny": (["1234567890" * 3], 0.1),
    }
    tables = (
        f'[[produce.sources]]\nname = "{name}"\ninputs = ["{write(tmp_path / f"{name}.jsonl", jsonl(texts))}"]\n'
        f"weight = {weight}\n"
        for name, (texts, weight) in corpora.items()
    )
    done = produce("--config", write(tmp_path / "mix.toml", "".join(tables)), *options)
    assert short(done.records) == []
    assert [source["share"] for source in done.summary["sources"]] == pytest.approx([0.6, 0.3, 0.1], abs=0.01)
    for texts, _ in corpora.values():
        stream = stream_of(texts)
        known = set(stream)
        own = joined([record for record in done.records if known.issuperset(record["input_ids"])])
        assert len(own) >= len(stream) and own == (stream * (len(own) // len(stream) + 1))[: len(own)]


def test_a_kill_loses_no_tail(tmp_path, processes, options):
    """The producer pauses with its spool full, in the middle of a batch that has a tail."""
    texts, spool = documents(40), tmp_path / "spool"
    command = [*PRODUCER, write(tmp_path / "a.jsonl", jsonl(texts)), "--spool", spool, *options, *ALL_TEXT]
    command += ["--shard-records", 7]
    first = processes.start(*command, "--max-ready", 2)
    first.wait_for("paused")
    first.signal_group(signal.SIGKILL)
    first.wait()
    processes.run(*command)
    assert joined(records := read_records(spool)) == stream_of(texts) and short(records) == [len(records) - 1]


def test_watching_publishes_the_tail_once_all_is_quiet(tmp_path, processes, options):
    path, spool = write(tmp_path / "a.jsonl", jsonl(["Bada"])), tmp_path / "spool"
    watcher = processes.start(*PRODUCER, path, "--spool", spool, *options, "--watch", "--quiet-seconds", 0.1)
    watcher.wait_for(lambda: stems(spool))
    append(path, jsonl(["Kilo"]))
    wait_until(lambda: len(stems(spool)) == 2)
    assert joined(read_records(spool)) == stream_of(["Bada", "Kilo"])


def test_the_objective_follows_from_the_model(tmp_path, produce, options):
    path, gpt = write(tmp_path / "a.txt", "Bada kilo."), options[1]
    assert "or pass --objective causal" in produce(path, "--tokenizer", gpt, status=2).log
    write(gpt / "config.json", '{"model_type": "llama"}')
    assert joined(produce(path, "--tokenizer", gpt).records) == stream_of(["Bada kilo."])

    wordpiece = toy_tokenizer()
    for model in (gpt, gpt / "config.json", "llama-tiny"):
        done = produce(path, "--config", write(tmp_path / "a.toml", f'model = "{model}"'))
        assert joined(done.records) == [*wordpiece.plain.encode("Bada kilo.").ids, wordpiece.sep_id]
