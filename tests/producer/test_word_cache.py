"""The shortcuts give what the tokenizer gives."""

import functools

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers

from mlm_pretrain.text.tokenizer import Tokenizer
from producer.records.word_cache import WordCache
from tests.support import soak
from tests.text.samples import KINDS, documents, toy_tokenizer

PARTS = [
    " ",
    "  ",
    "\n",
    "\t",
    "\xa0",
    "\x1c",
    "\x85",
    "\u3000",
    "\u200b",
    "\u0301",
    "'s",
    "ba",
    "Kimo",
    "12",
    "我",
    ".",
]
TEXTS = st.lists(st.lists(st.sampled_from(PARTS) | st.characters(codec="utf-8"), max_size=25).map("".join), max_size=4)
UNSAFE = {
    "no regex": ("byte-level", "pre_tokenizer", pre_tokenizers.ByteLevel(use_regex=False)),
    "strip": ("byte-level", "normalizer", normalizers.Strip()),
    "prepend": ("wordpiece", "normalizer", normalizers.Prepend("a")),
    "no splitting": ("sentencepiece", "pre_tokenizer", None),
}


@functools.cache
def pipeline(name):
    if name in KINDS:
        return toy_tokenizer(name), WordCache(toy_tokenizer(name))
    kind, stage, value = UNSAFE[name]
    backend = tokenizers.Tokenizer.from_str(toy_tokenizer(kind).backend.to_str())
    setattr(backend, stage, value)
    return (tokenizer := Tokenizer(backend)), WordCache(tokenizer)


def assert_same(tokenizer, lookup, texts):
    ids, starts, counts = lookup.encode(texts)
    expected = tokenizer.plain.encode_batch(texts)
    assert ids.tolist() == [token for encoding in expected for token in encoding.ids]
    assert starts.tolist() == [start for encoding in expected for start, _ in encoding.offsets]
    assert counts.tolist() == list(map(len, expected))


@pytest.mark.parametrize("name", [*KINDS, *UNSAFE])
@settings(max_examples=150)
@given(texts=TEXTS)
def test_any_text(name, texts):
    assert_same(*pipeline(name), texts)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_that_overflows(monkeypatch, kind):
    monkeypatch.setattr("producer.records.word_cache.CACHED_WORDS", 30)
    lookup = WordCache(toy_tokenizer(kind))
    for text in documents(30):
        assert_same(toy_tokenizer(kind), lookup, [text, "ba" * 30])
        assert 0 < len(lookup._cache) < 200


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-chinese", "FacebookAI/roberta-base", soak("FacebookAI/xlm-roberta-base")]
)
def test_published_tokenizers(name):
    tokenizer = Tokenizer.load(name)
    lookup = WordCache(tokenizer)
    settings(max_examples=500)(given(TEXTS)(lambda texts: assert_same(tokenizer, lookup, texts)))()
    assert bool(lookup._cache) == ("xlm" not in name)
