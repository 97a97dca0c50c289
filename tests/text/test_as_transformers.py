"""For any folder, our ids are AutoTokenizer's, or we refuse it with the cause."""

import functools
import io
import json

import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer

from mlm_pretrain.common import UserError
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.records.word_cache import WordCache
from tests.text.samples import KINDS, documents, save, toy_tokenizer

TEXTS = [
    "Bada KIMO, 我们喜欢音乐。 Café ﬁ ２0 zu.",
    " two  spaces,\ta tab\nand ``quotes'' (it's 12345) e\u0301 \u200b\x07 end ",
    "see [URL] or COVID, covid and xcovidx[URL]",
]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "<pad>", "</s>", "<unk>", "<mask>", "<cls>", "<sep>"]
WORDS += [start + letter for letter in "abcdefgikmostuvz[].,我们" for start in ("", "##")] + ["see", "today"]
WORDPIECE = ["bert", "distilbert", "electra", "ernie", "mpnet", "funnel"]
BYTES = ["roberta", "deberta", "gpt2", "longformer", "gpt_neox", "qwen2"]
UNIGRAM = {"albert": "spiece", "deberta-v2": "spm", "big_bird": "spiece", "rembert": "sentencepiece"}
UNIGRAM |= {"xlm-roberta": "sentencepiece.bpe", "camembert": "sentencepiece.bpe"}
SAVED_AS = {"bert": "Bert", "distilbert": "Bert", "electra": "Bert", "ernie": "Bert", "mpnet": "MPNet"}


@functools.cache
def sentencepiece_model(family, kind="unigram"):
    options = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1, "control_symbols": "[CLS],[SEP],[MASK]"}
    if family == "deberta-v2":  # It has no mask token, as the published ones have not.
        options = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
        options |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    elif family == "rembert":
        options |= {"unk_id": 2}
    elif family == "big_bird":
        options |= {"bos_id": 2, "eos_id": 3}
    elif family != "albert":
        options = {}
    options |= {"vocab_size": 120, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1, "model_type": kind}
    text = iter([*documents(30), *TEXTS[:1], "see today"])
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=text, model_writer=(file := io.BytesIO()), **options)
    return file.getvalue()


def write(folder, name, value):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(value if isinstance(value, str) else json.dumps(value), encoding="utf-8", newline="")


def bare(folder, family, **settings):
    """A folder with a vocabulary and a model's type, and no tokenizer.json."""
    write(folder, "config.json", {"model_type": family})
    if settings:
        write(folder, "tokenizer_config.json", settings)
    if family in UNIGRAM:
        (folder / f"{UNIGRAM[family]}.model").write_bytes(sentencepiece_model(family))
    elif family in BYTES:
        toy_tokenizer("byte-level").backend.model.save(str(folder))
        vocabulary = json.loads((folder / "vocab.json").read_bytes())
        more = WORDS[:5] if family == "deberta" else [] if "former" in family or "rob" in family else ["<|endoftext|>"]
        write(folder, "vocab.json", vocabulary | {token: len(vocabulary) + n for n, token in enumerate(more)})
    else:
        write(folder, "vocab.txt", "\n".join(WORDS) + "\n")
    return folder


def is_framing(theirs):
    return theirs.mask_token and theirs("").input_ids


def assert_same(ours, theirs, texts=TEXTS):
    expected = theirs(texts, add_special_tokens=False).input_ids
    assert [ours.plain.encode(text).ids for text in texts] == expected
    assert WordCache(ours).encode(texts)[0].tolist() == [number for ids in expected for number in ids]
    if is_framing(theirs):
        assert (ours.pad_id, ours.mask_id) == (theirs.pad_token_id, theirs.mask_token_id)
        assert ours.encode_masked(texts[0]) == theirs(texts[0]).input_ids
        assert not {ours.mask_id, ours.sep_id} & {*ours.plain.encode(f"a {theirs.mask_token} {theirs.sep_token}").ids}


def check(folder, tmp_path, texts=TEXTS):
    """Compare as it is loaded and as we save it, and return transformers' view of the saved files."""
    ours, theirs = Tokenizer.load(str(folder)), AutoTokenizer.from_pretrained(folder)
    assert_same(ours, theirs, texts)
    saved = save(ours, tmp_path / "saved")
    if (folder / "config.json").exists():
        write(saved, "config.json", (folder / "config.json").read_text())
    again, reloaded = Tokenizer.load(str(saved)), AutoTokenizer.from_pretrained(saved)
    assert_same(ours, reloaded, texts)
    assert_same(again, theirs, texts)
    assert again.fingerprint == ours.fingerprint
    if is_framing(theirs):
        assert reloaded("see", "today").input_ids == theirs("see", "today").input_ids
    return reloaded


@pytest.mark.parametrize("family", [*WORDPIECE, *BYTES, *UNIGRAM])
def test_a_bare_vocabulary_and_then_added_tokens(tmp_path, family, caplog):
    folder = bare(tmp_path / "bare", family)
    reloaded = check(folder, tmp_path)
    if family in SAVED_AS:
        assert type(reloaded).__name__.removeprefix("Distil") == f"{SAVED_AS[family]}Tokenizer"

    theirs = AutoTokenizer.from_pretrained(folder)
    theirs.add_tokens(["COVID"])
    theirs.add_special_tokens({"extra_special_tokens": ["[URL]"]})
    theirs.save_pretrained(folder)
    assert "[URL]" in check(folder, tmp_path).all_special_tokens
    assert theirs.convert_tokens_to_ids("[URL]") in Tokenizer.load(str(folder)).plain.encode(TEXTS[2]).ids
    assert not [record for record in caplog.records if record.name == "mlm_pretrain"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}),
        ("bert", {"tokenizer_class": "MPNetTokenizerFast"}),
        ("bert", {"additional_special_tokens": ["[URL]"]}),
        ("bert", {"extra_special_tokens": {"link_token": "[URL]"}}),
        ("bert", {"additional_special_tokens": ["[URL]"], "split_special_tokens": True}),
        ("bert", {"added_tokens_decoder": {len(WORDS): {"content": "covid", "single_word": True, "special": False}}}),
        ("roberta", {"add_prefix_space": True}),
        ("albert", {"do_lower_case": False, "keep_accents": True}),
        ("deberta-v2", {"do_lower_case": True, "split_by_punct": True}),
    ],
)
def test_settings(tmp_path, family, settings):
    check(bare(tmp_path / "bare", family, **settings), tmp_path)


def test_a_special_token_in_the_old_files(tmp_path):
    folder = bare(tmp_path / "bare", "bert")
    write(folder, "added_tokens.json", {"covid": len(WORDS) + 1, "[URL]": len(WORDS)})
    write(folder, "special_tokens_map.json", {"additional_special_tokens": ["[URL]"]})
    check(folder, tmp_path)


@pytest.mark.parametrize("lines", ["a\rb\nsee\ntoday\n", "see \r\ntoday\t\r\n", "\nsee\nsee\ntoday\n\n"])
def test_odd_lines_in_a_vocabulary(tmp_path, lines):
    folder = bare(tmp_path / "bare", "bert")
    write(folder, "vocab.txt", "\n".join(WORDS[:5]) + "\n" + lines)
    check(folder, tmp_path, ["see today"])


@pytest.mark.parametrize(
    ("family", "declared", "warned"),
    [("roberta", None, True), ("roberta", "PreTrainedTokenizerFast", False), ("modernbert", "RobertaTokenizer", False)],
)
def test_the_class_decides_whether_the_files_own_pipeline_counts(tmp_path, caplog, family, declared, warned):
    folder = save(toy_tokenizer("byte-level"), tmp_path / "own")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    backend.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write(folder, "tokenizer_config.json", settings | {"tokenizer_class": declared})
    write(folder, "config.json", {"model_type": family})
    check(folder, tmp_path)
    assert ("cut text differently" in caplog.text) == warned


def test_llamas_class_rebuilds_its_pipeline(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abdes", "▁s", "ee"]
    made = transformers.LlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, merges=[("▁", "s"), ("e", "e")])
    made.add_special_tokens({"extra_special_tokens": ["[URL]"]})
    made.backend_tokenizer.pre_tokenizer = None
    made.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.save_pretrained(tmp_path / "own")
    check(tmp_path / "own", tmp_path)


def test_capitals_that_transformers_would_lose_are_kept_and_it_is_said(tmp_path, caplog):
    folder = bare(tmp_path / "bare", "bert")
    write(folder, "vocab.txt", "\n".join([*WORDS, "See"]))
    assert AutoTokenizer.from_pretrained(folder).tokenize("See") == ["see"]
    assert not Tokenizer.load(str(folder)).lowercase and "transformers lowercases" in caplog.text


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}}, "BertJapaneseTokenizer"),
        ({"config.json": {"model_type": "roberta", "tokenizer_class": "PhobertTokenizer"}}, "PhobertTokenizer"),
        ({"vocab.txt": "the 9\nof 7\n", "bpe.codes": "t h 9\n"}, "has no pad token"),
        ({"config.json": {"model_type": "roformer"}}, "RoFormerTokenizer"),
        ({"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["my.Own", None]}}}, "my.Own.*Python code"),
        ({"tokenizer_config.json": {"tokenizer_class": "OwnTokenizer"}}, "OwnTokenizer"),
        ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1\n"}, "git-lfs"),
    ],
)
def test_what_cannot_be_equalled_is_refused_with_its_cause(tmp_path, files, cause):
    folder = bare(tmp_path / "bare", "bert")
    for name, value in files.items():
        write(folder, name, value)
    with pytest.raises(UserError, match=cause):
        Tokenizer.load(str(folder))


def test_a_sentencepiece_model_without_its_class_is_refused(tmp_path):
    """XLM-R's class, for one, shifts every id."""
    (bare(tmp_path, "xlm-roberta") / "config.json").unlink()
    with pytest.raises(UserError, match="does not fix the ids"):
        Tokenizer.load(str(tmp_path))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "llama", "unheard-of"])
def test_a_class_that_is_for_another_sort_of_vocabulary_is_not_used(tmp_path, kind, family):
    write(tmp_path, "config.json", {"model_type": family})
    write(tmp_path, "tokenizer.json", "\ufeff" + (original := toy_tokenizer(kind)).backend.to_str())
    loaded = Tokenizer.load(str(tmp_path))
    assert loaded.fingerprint == original.fingerprint
    assert loaded.encode_masked("Bada KIMO, 我们 zu.") == original.encode_masked("Bada KIMO, 我们 zu.")


def test_saved_settings_have_the_forms_that_transformers_4_needs(tmp_path):
    folder = bare(tmp_path, "roberta", extra_special_tokens=["[URL]"], add_prefix_space=True)
    saved = json.loads(Tokenizer.load(str(folder)).files()["tokenizer_config.json"])
    assert "extra_special_tokens" not in saved  # It calls .keys() on them.
    assert (saved["additional_special_tokens"], saved["add_prefix_space"]) == (["[URL]"], True)


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "answerdotai/ModernBERT-base",
        "distilbert/distilbert-base-uncased",
        "albert/albert-base-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "google-bert/bert-base-cased",
        "google-bert/bert-base-chinese",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_published_models(tmp_path, name):
    check(Tokenizer.load(name).folder, tmp_path)


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [("albert/albert-base-v2", "spiece.model"), ("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")],
)
def test_a_published_sentencepiece_model_alone(tmp_path, name, file):
    from mlm_pretrain.common import hub

    (folder := tmp_path / "own").mkdir()
    for one in (file, "config.json"):
        (folder / one).write_bytes((hub.locate(name, [one]) / one).read_bytes())
    check(folder, tmp_path)
    assert Tokenizer.load(str(folder)).fingerprint == Tokenizer.load(name).fingerprint
