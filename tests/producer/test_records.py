"""What is in the records: every token once, in whole sentences, masked by whole words."""

import itertools
import json
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import rjieba
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mlm_pretrain.formats.sections import SECTION, sections
from mlm_pretrain.text.tokenizer import Tokenizer
from tests.producer.shards import ids_of, jsonl, original, spans, stems, tokens_in, tokens_of, write
from tests.support import SHARED, needs_shared, read_lines, soak
from tests.text.samples import KINDS, chinese, documents, english, toy_tokenizer

AWKWARD = [
    "[MASK]",
    "</s>",
    "<mask>",
    ". ",
    "。",
    "\n",
    "\n\n",
    " ",
    "  ",
    "\t",
    "我们",
    "bada",
    "😀",
    "\u0301",
    "a" * 120,
]
ANY_TEXT = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=20), max_size=30).map("".join)


def tiles(whole, pieces):
    """Whether the pieces, in some order, make up the sequences of `whole`. Both are Counters of tuples."""
    if not whole:
        return not pieces
    ids = max(whole, key=len)
    rest = whole - Counter([ids])
    return any(
        tiles(rest + Counter(filter(None, [ids[len(piece) :]])), pieces - Counter([piece]))
        for piece in sorted(pieces, key=len, reverse=True)
        if ids[: len(piece)] == piece
    )


def words_of(record, kind):
    """The words that a record without labels marks."""
    ids, starts = record["input_ids"], np.flatnonzero(record["word_starts"])
    words = (toy_tokenizer(kind).backend.decode(ids[a:b]).replace(" ", "") for a, b in itertools.pairwise(starts))
    return [word for word in words if word.strip()]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(
    texts=st.lists(ANY_TEXT, max_size=6),
    length=st.integers(3, 80),
    mask=st.sampled_from(["whole-word", "token", "none"]),
)
@example(texts=["Ba."], length=3, mask="none")
@example(texts=["0\x020", "an exam\x02ple of 我们"], length=20, mask="none")
def test_tokens_are_conserved_for_any_text(tmp_path_factory, produce, kind, texts, length, mask):
    texts = ["Ba.", *(f"a {text}" if "\x02" in text and not text.isascii() else text for text in texts)]  # not ERNIE's
    path = write(tmp_path_factory.mktemp("text") / "a.jsonl", jsonl(texts))
    result = produce(path, "--max-length", length, "--mask", mask, kind=kind)
    tidied = [text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").strip() for text in texts]
    assert tokens_in(result.records, kind) == tokens_of(tidied, kind)
    assert tiles(Counter(filter(None, (ids_of(text, kind) for text in tidied))), Counter(spans(result.records, kind)))
    assert max(len(record["input_ids"]) for record in result.records) <= length
    assert result.summary["tokens"] == tokens_of(tidied, kind).total()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "text",
    [
        " ".join(documents(500)),
        "".join(documents(1500, sentence=chinese)),
        "".join(documents(1500, sentence=chinese)).replace("。", ""),
        "".join(documents(500)).replace(" ", "").replace(".", ""),
        "Ba." + " " * 70_000 + "Da.",
    ],
    ids=["english", "chinese", "no punctuation", "one word", "white space"],
)
def test_a_long_document_has_the_ids_of_the_whole_text(tmp_path, produce, kind, text):
    assert len(text) > 2 * SECTION
    result = produce(write(tmp_path / "a.txt", text), kind=kind)
    assert tokens_in(result.records, kind) == tokens_of([text], kind)
    assert result.summary["documents"] == 1


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-chinese", "FacebookAI/roberta-base", soak("FacebookAI/xlm-roberta-base")]
)
def test_ids_are_those_of_transformers(tmp_path, produce, name):
    from transformers import AutoTokenizer

    rng = random.Random(0)
    characters = [*map(chr, range(0x4E00, 0xA000)), *"abcXYZ 12,。é\u0301\u200b\uf900😀" * 500]
    texts = ["".join(rng.choices(characters, k=size)).strip() for size in [100_000, *range(1, 100)]]
    own_case = ["--no-lowercase"] * name.endswith("chinese")  # It has no capitals, so we would lowercase.
    result = produce(write(tmp_path / "a.jsonl", jsonl(texts)), "--tokenizer", name, *own_case)
    theirs = AutoTokenizer.from_pretrained(name)
    frame = {theirs.cls_token_id, theirs.sep_token_id, theirs.pad_token_id}
    found = Counter(token for record in result.records for token in original(record) if token not in frame)
    assert found == Counter(itertools.chain(*theirs(texts, add_special_tokens=False).input_ids))


@given(st.integers(1, 100_000))
@settings(max_examples=15)
def test_sections_do_not_depend_on_how_the_text_arrives(size):
    text = "  " + "\n".join(documents(600))
    whole = list(sections(text))
    assert list(sections(text[start : start + size] for start in range(0, len(text), size))) == whole
    assert "".join(section.body for section in whole) == text.strip()


def fill(records):
    return sum(len(record["input_ids"]) for record in records) / (512 * len(records))


@pytest.mark.parametrize("sentence", [english, chinese, partial(english, words=(20, 40))])
@pytest.mark.parametrize("length", [128, 512])
def test_records_hold_whole_sentences_and_are_full(tmp_path, produce, sentence, length):
    texts = documents(400, 0, sentence, (1, 12))
    records = produce(write(tmp_path / "a.jsonl", jsonl(texts)), "--mask", "none", "--max-length", length).records
    whole = [",".join(map(str, ("", *ids_of(text), ""))) for text in texts]
    if length == 512:
        assert fill(records) >= 0.95
    if sentence in (english, chinese):
        assert {span[-1] for span in spans(records)} <= {*ids_of(". 。")}
    for span in spans(records)[:100]:  # No span runs from one document into another.
        assert any(",".join(map(str, ("", *span, ""))) in document for document in whole)


def test_sentences_too_long_to_fill_records_are_split_between_words(tmp_path, produce):
    texts = documents(100, 0, partial(english, words=(150, 400)))
    records = produce(write(tmp_path / "a.jsonl", jsonl(texts)), "--mask", "none").records
    assert fill(records) >= 0.95 and tokens_in(records) == tokens_of(texts)
    assert not any(toy_tokenizer().backend.id_to_token(span[0]).startswith("##") for span in spans(records))


@needs_shared
@pytest.mark.parametrize("names", ["wikitext2-valid.txt", "zh-gsd-*.txt"])
@pytest.mark.parametrize("unit", ["line", "file"])
def test_real_text_fills_records(tmp_path, produce, names, unit):
    result = produce(SHARED / "corpora" / names, "--document", unit, "--mask", "none")
    assert fill(result.records) >= 0.95


@pytest.mark.parametrize("kind", KINDS)
def test_english_words(tmp_path, produce, kind):
    [record] = produce(write(tmp_path / "a.txt", "Zuvexa kimoqu, bada\nwylu."), "--mask", "none", kind=kind).records
    assert words_of(record, kind) == ["Zuvexa", "kimoqu", ",", "bada", "wylu", "."]
    assert record["word_starts"].count(0) > 4 and "masked_lm_labels" not in record


@pytest.mark.parametrize("kind", ["wordpiece", "byte-level"])
def test_chinese_words_even_across_a_wrapped_line(tmp_path, produce, kind):
    text = "我们喜欢图书馆，老师研究计算机。".replace("，", ",")
    [record] = produce(write(tmp_path / "a.txt", text.replace("图书", "图\n书")), "--mask", "none", kind=kind).records
    assert [word.replace("\n", "").replace("##", "") for word in words_of(record, kind)] == rjieba.cut(text)


def test_a_user_dictionary(tmp_path, produce):
    path = write(tmp_path / "a.txt", "我们喜欢天模馆研和乐京朋".replace("和", "老师"))
    words = write(tmp_path / "words.txt", "\ufeff天模馆研\r\n\r\n乐京朋 1000 n\r\n")
    [without], [with_words] = (
        produce(path, "--mask", "none", *more).records for more in ([], ["--user-dictionary", words])
    )
    assert {"天模馆研", "乐京朋"} <= set(words_of(with_words, "wordpiece"))
    assert "天模馆研" not in words_of(without, "wordpiece")


@pytest.mark.parametrize("kind", KINDS)
def test_masks_cover_whole_words(tmp_path, produce, kind):
    path = write(tmp_path / "a.jsonl", jsonl(documents(300) + documents(300, sentence=chinese)))
    plain, by_word, by_token = (produce(path, "--mask", m, kind=kind).records for m in ("none", "whole-word", "token"))

    def broken_words(records):
        for bare, record in zip(plain, records, strict=True):
            assert original(record)[: len(bare["input_ids"])] == bare["input_ids"]
            chosen = np.array(record["masked_lm_labels"][: len(bare["input_ids"])]) != 0
            yield ((chosen[1:] != chosen[:-1]) & (np.array(bare["word_starts"][1:]) == 0)).sum()

    assert sum(broken_words(by_word)) == 0 and sum(broken_words(by_token)) > 100
    labels = np.array([record["masked_lm_labels"] for record in by_word])  # stacked, as the stock trainer does
    assert labels.shape[1] == 512
    for bare, record in zip(plain, by_word, strict=True):  # for the masks of replay
        assert record["word_starts"] == bare["word_starts"] + [0] * (512 - len(bare["word_starts"]))
    assert {key for record in by_token for key in record} == {"input_ids", "masked_lm_labels", "sequence_starts"}
    assert (labels != 0).sum() / tokens_in(by_word, kind).total() == pytest.approx(0.15, abs=0.005)


def test_each_pass_has_every_token_with_fresh_masks_in_a_fresh_order(tmp_path, produce):
    text = " ".join(documents(100))
    path = write(tmp_path / "a.txt", text)
    records = produce(path, "--passes", 2).records
    first, second = records[: len(records) // 2], records[len(records) // 2 :]
    assert tokens_in(first) == tokens_in(second) == tokens_of([text])
    assert list(map(original, first)) != list(map(original, second))
    assert not any(record in first for record in second)
    assert produce(path).records == first != produce(path, "--seed", 1).records


def test_deduplication(tmp_path, produce, monkeypatch):
    monkeypatch.setattr("producer.records.batching.BATCH", 3000)
    texts = documents(100)
    write(tmp_path / "texts" / "a.jsonl", jsonl(texts + texts[:30]))
    write(tmp_path / "texts" / "b.txt", "\n\n".join(texts[:50]))
    result = produce(tmp_path / "texts", "--deduplicate", "--passes", 2)
    assert tokens_in(result.records) == tokens_of(texts * 2)
    assert result.summary["rejected"] == {"duplicate": 80}
    write(tmp_path / "texts" / "c.jsonl", jsonl([*texts, "New."]))
    later = produce(tmp_path / "texts", "--deduplicate", spool=result.spool)
    assert tokens_in(later.records) == tokens_of([*texts, *texts, "New."])


def test_held_out_documents_never_reach_the_spool(tmp_path, produce):
    texts, held = documents(1000), tmp_path / "texts" / "held.jsonl"
    write(tmp_path / "texts" / "a.jsonl", jsonl(texts + texts))
    run = partial(produce, tmp_path / "texts", "--held-out", 0.1, "--held-out-file", held)
    result = run("--passes", 2)
    kept_out = [row["text"] for row in read_lines(held)]
    assert len(set(kept_out)) == len(kept_out) == pytest.approx(100, abs=30)
    assert tokens_in(result.records) == tokens_of([text for text in texts if text not in kept_out] * 4)
    held.write_bytes(held.read_bytes()[:-20])  # as after a crash
    run("--seed", 5)
    assert [row["text"] for row in read_lines(held)] == kept_out


def test_a_file_of_something_else_is_not_used_for_held_out_documents(tmp_path, produce):
    notes = write(tmp_path / "notes.txt", "My notes")
    produce(write(tmp_path / "a.txt", "Ba."), "--held-out", 0.5, "--held-out-file", notes, status=2)
    assert notes.read_text() == "My notes"


def test_training_a_tokenizer(tmp_path, produce):
    texts, folder, held = documents(200), tmp_path / "new", tmp_path / "held.jsonl"
    marked = [f"{text} {chr(0x4E00 + number)}" for number, text in enumerate(texts)]
    arguments = [write(tmp_path / "a.jsonl", jsonl(marked)), "--tokenizer", folder, "--train-tokenizer", 500]
    arguments += ["--lowercase", "--held-out", 0.2, "--held-out-file", held]
    result, tokenizer = produce(*arguments), Tokenizer.load(str(folder))
    assert (tokenizer.vocab_size, tokenizer.lowercase, result.summary["unknown_rate"]) == (500, True, 0)
    assert all(tokenizer.backend.token_to_id(row["text"][-1]) is None for row in read_lines(held))
    manifest = json.loads(stems(result.spool)[0].with_suffix(".json").read_text())
    assert manifest["tokenizer_fingerprint"] == tokenizer.fingerprint
    assert produce(*arguments, spool=result.spool).summary["records"] == 0


def test_unknown_tokens_get_a_warning_with_the_remedy(tmp_path, produce):
    vocabulary = write(tmp_path / "vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ngpu\n")
    run = partial(produce, "--tokenizer", vocabulary, "--no-lowercase")
    capitals = run(write(tmp_path / "a.txt", "the GPU"))
    assert capitals.summary["unknown_rate"] == 0.5
    assert "'GPU'" in capitals.log and "--lowercase" in capitals.log
    lowered = run(tmp_path / "a.txt", "--lowercase")
    assert lowered.summary["unknown_rate"] == 0 and "unknown" not in lowered.log
    assert "--train-tokenizer" in run(write(tmp_path / "b.txt", "我们")).log


@pytest.mark.parametrize(
    ("text", "named", "advice"),
    [
        ("“我们”“我们”“我们……", "'“', '”', '…'.", "lacks these marks"),
        ("the naïve the naïve", "'ï'.", "Choose a --model"),
        ("“我们”".encode().decode("cp1252", "replace"), "'€'", "check --encoding"),
    ],
)
def test_the_warning_names_the_commonest_unknown_characters(tmp_path, produce, text, named, advice):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "Cased", *"我们naive"]
    log = produce("--tokenizer", write(tmp_path / "vocab.txt", "\n".join(tokens)), write(tmp_path / "a.txt", text)).log
    assert named in log and advice in log and ("--encoding" in log) != ("marks" in advice)


@pytest.mark.parametrize("mask", ["whole-word", "token", "none"])
def test_a_text_that_fits_a_record_is_a_sequence_and_long_documents_stay_packed(tmp_path, produce, mask):
    short, long = documents(200, 0, sentences=(1, 4)), documents(30, 1, sentences=(20, 30))
    path = write(tmp_path / "a.jsonl", jsonl(short + long))
    sequences = [
        tuple(part.tolist())
        for record in produce(path, "--mask", mask, "--max-length", 256).records
        for part in np.split(
            np.trim_zeros(np.array(original(record)))[1:], np.array(record.get("sequence_starts", ()), int) - 1
        )
    ]
    separator = toy_tokenizer().sep_id
    whole = Counter((*ids_of(text), separator) for text in short)
    assert max(map(len, whole)) < 256 < min(len(ids_of(text)) for text in long)
    assert whole <= Counter(sequences) and all(sequence[-1] == separator for sequence in sequences)
    assert any(sequence.count(separator) > 1 for sequence in sequences)
