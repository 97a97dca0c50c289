import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.text.tokenizer import Tokenizer
from mlm_pretrain.text.vocabulary import train_tokenizer
from tests.text.samples import KINDS, chinese, documents, save, toy_tokenizer

TEXT = "Bada KIMO, 我们喜欢音乐。 Café {} zu."
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("family", "lowercase"), [("bert", None), ("roberta", True), ("xlm-roberta", False)])
def test_saved_files_give_the_same_ids_in_transformers_under_any_family(tmp_path, kind, family, lowercase):
    tokenizer = Tokenizer.load(str(save(toy_tokenizer(kind), tmp_path / "first")), lowercase)
    folder = save(tokenizer, tmp_path / "second")
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    text = TEXT.format(tokenizer.mask_token)
    ids = tokenizer.encode_masked(text)
    assert ids.count(tokenizer.mask_id) == 1
    assert AutoTokenizer.from_pretrained(folder)(text).input_ids == ids
    assert Tokenizer.load(str(folder)).encode_masked(text) == ids
    assert (tokenizer.encode_masked("KIMO") == tokenizer.encode_masked("kimo")) == bool(lowercase)
    assert Tokenizer.load(str(folder), lowercase=False).encode_masked("KIMO") == toy_tokenizer(kind).encode_masked(
        "KIMO"
    )
    assert tokenizer.fingerprint == toy_tokenizer(kind).fingerprint


@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_in_a_corpus_stay_text(kind):
    tokenizer = toy_tokenizer(kind)
    for token in map(tokenizer.backend.id_to_token, tokenizer.special_ids):
        ids = tokenizer.plain.encode(f"ba {token} da").ids
        assert not tokenizer.special_ids & set(ids)
        assert token in tokenizer.backend.decode(ids).replace(" ", "")


def test_a_sentencepiece_model_still_finds_special_tokens_despite_the_setting():
    """When this fails, `Tokenizer.plain` no longer needs to rebuild the model."""
    backend = tokenizers.Tokenizer.from_str(toy_tokenizer("sentencepiece").backend.to_str())
    backend.encode_special_tokens = True
    assert backend.token_to_id("<mask>") in backend.encode("<mask>").ids


@pytest.mark.parametrize(("words", "lowercase"), [(["the"], True), (["the", "The"], False)])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_lone_vocab_txt(tmp_path, words, lowercase, newline):
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL, "\u2028", *words]) + "\n", newline=newline)
    for path in (tmp_path, tmp_path / "vocab.txt"):
        tokenizer = Tokenizer.load(str(path))
        assert tokenizer.lowercase == lowercase
        assert tokenizer.encode_masked("The [MASK]") == [2, 5 + len(words), 4, 3]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": not lowercase}))
    assert Tokenizer.load(str(tmp_path)).lowercase != lowercase


def test_vocab_json_with_merges(tmp_path):
    original = toy_tokenizer("byte-level")
    original.backend.model.save(str(tmp_path))
    loaded = Tokenizer.load(str(tmp_path))
    assert loaded.encode_masked(TEXT) == original.encode_masked(TEXT)
    assert loaded.special_ids == original.special_ids


def test_added_words_keep_their_ids(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL, "the"]))
    (tmp_path / "added_tokens.json").write_text('{"covid": 7, "rna": 6}')
    tokenizer = Tokenizer.load(str(tmp_path))
    assert tokenizer.plain.encode("the covid rna [SEP]").ids == [5, 7, 6, 1, 1, 1]
    assert tokenizer.vocab_size == 8


def test_the_fingerprint_follows_the_ids(tmp_path):
    prints = set()
    for words in (["a", "b"], ["b", "a"]):
        (tmp_path / "vocab.txt").write_text("\n".join(SPECIAL + words))
        prints.add(Tokenizer.load(str(tmp_path)).fingerprint)
    assert len(prints) == 2


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("notes.md", "", "has no tokenizer.json"),
        ("tokenizer.json", "{", "not a tokenizer"),
        ("vocab.txt", "a", "no pad"),
    ],
)
def test_what_is_no_tokenizer_is_refused(tmp_path, name, contents, message):
    (tmp_path / name).write_text(contents)
    with pytest.raises(UserError, match=message):
        Tokenizer.load(str(tmp_path))


def test_training_is_repeatable_and_keeps_to_the_size():
    texts = documents(200) + documents(50, sentence=chinese)
    first, second = (train_tokenizer(iter(texts), 400, lowercase=True) for _ in range(2))
    assert first.fingerprint == second.fingerprint
    assert (first.vocab_size, first.pad_id, first.special_ids) == (400, 0, {0, 1, 2, 3, 4})
    assert first.unk_id not in first.plain.encode(" ".join(texts).upper()).ids
    assert train_tokenizer(texts, 50).vocab_size <= 50


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-chinese",
        "google/bert_uncased_L-2_H-128_A-2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_published_tokenizers_match_transformers(name):
    ours, theirs = Tokenizer.load(name), AutoTokenizer.from_pretrained(name)
    text = TEXT.format(ours.mask_token)
    assert ours.encode_masked(text) == theirs(text).input_ids
    assert ours.special_ids == set(theirs.all_special_ids)
    assert ours.plain.encode(TEXT).ids == theirs(TEXT, add_special_tokens=False).input_ids
    assert not {ours.mask_id, ours.sep_id} & set(ours.plain.encode(f"a {ours.mask_token} {theirs.sep_token}").ids)
