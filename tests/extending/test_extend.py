"""`extend`, with transformers as the reference."""

import errno
import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from mlm_pretrain.cli import main
from mlm_pretrain.common import log
from mlm_pretrain.extending import tables
from mlm_pretrain.extending.vocabulary import with_words
from mlm_pretrain.formats.sections import Section
from mlm_pretrain.models import snapshot
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.text.tokenizer import Tokenizer, wordpiece
from producer.records.segmenting import Segmenter
from producer.records.tokenizing import INSIDE_WORD, TextTokenizer
from tests.causal import samples as causal
from tests.models import samples as masked
from tests.models.encoders import save_encoder
from tests.shards import write_shard
from tests.support import soak
from tests.text.samples import documents, save, toy_tokenizer

WORDS = ["Xylowick", "QX-7", "wyx hyq", "館腦"]
TEXT = "Bako Xylowick dime QX-7 wyx hyq 我們館腦天氣"
OLD_TEXT = "Bako Xylowicks aXylowick QX-71, wyx hyqa.\n我們腦館"
POSITIONS = 64
DISENTANGLED = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
MODERN = {"local_attention": 8, **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)}
MODELS = {  # the family, its tokenizer, the table's spare rows, and its settings
    "bert": ("bert", "wordpiece", 0, {}),
    "untied, few spare rows": ("bert", "wordpiece", 2, {"tie_word_embeddings": False}),
    "many spare rows": ("bert", "wordpiece", 20, {}),
    "roberta": ("roberta", "byte-level", 0, {}),
    "xlm-roberta": ("xlm-roberta", "sentencepiece", 0, {}),
    "modernbert": ("modernbert", "byte-level", 3, MODERN),
    "distilbert": ("distilbert", "wordpiece", 0, {"hidden_dim": 48}),
    "deberta": ("deberta-v2", "sentencepiece", 3, DISENTANGLED | {"position_biased_input": False}),
    "albert": ("albert", "sentencepiece", 0, {"embedding_size": 16}),
    "mpnet": ("mpnet", "byte-level", 0, {}),
    "gpt2": ("gpt2", None, 0, {}),
    "llama": ("llama", None, 0, {}),
}


def write_model(folder, family="bert", kind="wordpiece", spare=0, settings=()):
    if kind is None:
        return causal.save_peer(folder, family, max_position_embeddings=POSITIONS, n_positions=POSITIONS)
    tokenizer = toy_tokenizer(kind)
    shape = {"vocab_size": tokenizer.vocab_size + spare, "pad_token_id": tokenizer.pad_id}
    shape |= {"max_position_embeddings": POSITIONS + 2 * (family in ("roberta", "xlm-roberta", "mpnet"))}
    peer = masked.save_peer(folder, family, **shape | dict(settings))
    (folder / "vocab.txt").unlink()
    save(tokenizer, folder)
    return peer


@pytest.fixture
def extend(tmp_path, capsys, monkeypatch):
    """From `old` to `new`, in this process. It returns all that was said."""
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", log.propagate)

    def run(*flags, words=None, status=0, model=tmp_path / "old"):
        if words:
            (tmp_path / "words.txt").write_text("\n".join(words), encoding="utf-8")
            flags = (*flags, "--words", tmp_path / "words.txt")
        capsys.readouterr()
        found = main(["extend", str(model), "--to", str(tmp_path / "new"), *map(str, flags)])
        said = "".join(capsys.readouterr())
        assert found == status, said
        return said

    return run


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_new_words_and_positions_leave_the_old_model_as_it_was(tmp_path, extend, name):
    before = write_model(tmp_path / "old", *MODELS[name])
    assert extend("--positions", 150, words=WORDS).startswith("Added 4 words")
    after, report = type(before).from_pretrained(tmp_path / "new", output_loading_info=True)
    old, new = (transformers.AutoTokenizer.from_pretrained(tmp_path / folder) for folder in ("old", "new"))
    assert not report["missing_keys"] and new.model_max_length == 150
    assert after.config.vocab_size == max(len(new), before.config.vocab_size)
    assert after.config.tie_word_embeddings == before.config.tie_word_embeddings

    assert ids_of(new, OLD_TEXT) == ids_of(old, OLD_TEXT)
    ids = torch.tensor([(ids_of(old, OLD_TEXT) * 9)[:POSITIONS]])
    torch.testing.assert_close(after(ids).logits[..., : len(old)], before(ids).logits[..., : len(old)])

    found = [number for number in ids_of(new, TEXT) if number >= len(old)]
    assert [new.decode(number).strip() for number in found] == WORDS
    pieces = ids_of(old, " Xylowick")
    for table in ("get_input_embeddings", "get_output_embeddings"):
        for kind, rows in getattr(after, table)().named_parameters():
            torch.testing.assert_close(rows[found[0]], getattr(getattr(before, table)(), kind)[pieces].mean(0))

    ours = load_model(tmp_path / "new")
    (record,) = (masked if MODELS[name][1] else causal).make_records([150])
    record.ids[5:9] = found
    logits = ours.architecture.reference(ours.network)(ours.batch([record]))
    expected = after(torch.from_numpy(record.ids)[None]).logits[0, record.labelled]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    assert ours.max_length == 150

    tokens = TextTokenizer(ours.tokenizer, None)([Section(TEXT, 0, len(TEXT))])
    assert tokens.ids.tolist() == ids_of(new, TEXT)
    assert (tokens.levels[np.isin(tokens.ids, found[:3])] != INSIDE_WORD).all()


def test_a_bias_that_the_file_has_twice_grows_in_both_places(tmp_path, extend):
    write_model(tmp_path / "old", *MODELS["albert"])
    tensors = load_file(file := tmp_path / "old/model.safetensors")
    bias = tensors["predictions.decoder.bias"] = tensors["predictions.bias"] + 1
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file, {"format": "pt"})
    extend(words=["Xylowick"])
    grown = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "new").get_output_embeddings().bias
    assert torch.equal(grown[:-1], bias)


def test_new_positions_repeat_the_old_ones_after_the_offset(tmp_path, extend):
    before = write_model(tmp_path / "old", "roberta", "byte-level").roberta.embeddings.position_embeddings.weight
    extend("--positions", 2 * POSITIONS + 1)
    after = transformers.AutoModel.from_pretrained(tmp_path / "new").embeddings.position_embeddings.weight
    assert torch.equal(after, torch.cat([before, before[2:], before[2:3]]))


def test_a_table_of_positions_that_is_never_trained_is_continued_by_its_formula(tmp_path, extend):
    config = save_encoder(tmp_path / "old", "roformer", max_position_embeddings=POSITIONS).config
    extend("--positions", 2 * POSITIONS)
    config.max_position_embeddings *= 2
    built, after = transformers.AutoModel.from_config(config), transformers.AutoModel.from_pretrained(tmp_path / "new")
    assert torch.equal(*(one.encoder.embed_positions.weight[POSITIONS:] for one in (built, after)))


def test_an_uncased_model_finds_a_word_in_any_case_and_can_be_extended_again(tmp_path, extend):
    write_model(tmp_path / "first")
    save(Tokenizer(wordpiece(toy_tokenizer().backend.get_vocab(), lowercase=True)), tmp_path / "first")
    said = extend(words=["Xylöwick", "XYLOWICK", "ba"], model=tmp_path / "first")
    assert "Added 1 word: xylöwick." in said and "already: XYLOWICK, ba" in said
    (tmp_path / "new").rename(tmp_path / "old")
    assert "Added 1 word: x館." in extend(words=["xylowick", "X館"])
    new, first = transformers.AutoTokenizer.from_pretrained(tmp_path / "new"), toy_tokenizer().vocab_size
    assert ids_of(new, "xylowick XYLOWICK Xylöwick x館") == [first, first, first, first + 1]
    assert max(ids_of(new, "XYLOWICKS ax館")) < first


def test_whole_word_masking_keeps_a_chinese_word_apart_from_its_neighbours():
    tokenizer = Tokenizer(with_words(toy_tokenizer(), ["图书馆"]).backend)
    tokens = TextTokenizer(tokenizer, Segmenter(None))([Section("北京图书馆。喜欢图书馆历史", 6, 13)])
    assert [tokenizer.backend.id_to_token(number) for number in tokens.ids] == [*"喜欢", "图书馆", *"历史"]
    assert (tokens.levels != INSIDE_WORD).tolist() == [True, False, True, True, False]


def test_a_causal_model_can_write_every_text_with_its_new_words():
    old = Tokenizer(tokenizers.Tokenizer.from_str(causal.backend().to_str()))
    new, text = with_words(old, ["Xylöwick", "Sjö-Lar"]).backend, "Xylöwick a Xylöwick\nSjö-Lar (Xylöwick) Sjö-Lar"
    assert sum(number >= old.vocab_size for number in new.encode(text).ids) == 5
    assert new.decode(new.encode(text).ids) == text and new.token_to_id(causal.END) == causal.EOS
    assert len(new.encode(" Xylöwick").ids) == 1


def test_a_word_of_the_vocabulary_that_no_merge_makes_keeps_its_ids():
    description = json.loads(causal.backend().to_str())
    description["model"]["vocab"] |= {causal.END: causal.EOS, "Ġwyx": causal.EOS + 1}
    old = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(description)))
    new = with_words(old, ["Xylowick"]).backend
    assert new.encode("a wyx").ids == old.backend.encode("a wyx").ids and new.encode("Xylowick").ids == [old.vocab_size]


def test_words_are_chosen_by_the_tokens_that_they_save(tmp_path, extend):
    write_model(tmp_path / "old")
    texts = [*documents(5), *["Xylowickxyq, 图书馆"] * 9, *["wy"] * 12, *["Qyxqyxqyxqyxqyxqyxqyxqyx 123456789"] * 4]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    said = extend("--corpus", tmp_path / "corpus.jsonl", "--choose", 2, words=["QX-7"])
    assert (tmp_path / "new/new_words.txt").read_text().split() == ["QX-7", "Xylowickxyq", "图书馆"]
    old, new = (transformers.AutoTokenizer.from_pretrained(tmp_path / folder) for folder in ("old", "new"))
    before, after = (sum(len(ids_of(one, text)) for text in texts) for one in (old, new))
    assert f"saves {before - after} ({1 - after / before:.1%}) of" in said and f"{after}, not {before}." in said


def test_words_are_chosen_from_shards(tmp_path, extend):
    write_model(tmp_path / "old")
    ids = toy_tokenizer().backend.encode("Xylowick 图书馆").ids
    write_shard(tmp_path / "shards/a", [{"input_ids": ids}] * 5)
    assert f"10, not {5 * (len(ids) - 2)}." in extend("--corpus", tmp_path / "shards")


def test_refusals_and_failures_leave_nothing_behind(tmp_path, extend, monkeypatch):
    write_model(tmp_path / "old")
    assert "Give --words, --corpus or --positions" in extend(status=2)
    assert "--choose needs --corpus" in extend("--choose", 5, words=WORDS, status=2)
    assert "has 64 positions already" in extend("--positions", 63, status=2)
    assert "has every word of" in extend(words=["ba", "[MASK]"], status=2)
    assert "missing.txt: no such file" in extend("--words", tmp_path / "missing.txt", status=2)

    grow = tables.with_positions
    with monkeypatch.context() as patch:
        patch.setattr(tables, "with_positions", lambda *given: {name: -t for name, t in grow(*given).items()})
        assert "logits on old text would change" in extend("--positions", 99, status=2)

    def fill_the_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(snapshot, "save_file", fill_the_disk)
    assert "Free some space" in extend(words=WORDS, status=2)
    assert {path.name for path in tmp_path.iterdir()} == {"old", "words.txt"}

    (tmp_path / "new").mkdir()
    (tmp_path / "new/notes").write_text("mine")
    assert "not an empty folder" in extend(words=WORDS, status=2)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["notes"]


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    "name", ["google/bert_uncased_L-2_H-128_A-2", soak("google-bert/bert-base-chinese"), soak("distilbert/distilgpt2")]
)
@torch.no_grad()
def test_published_models(tmp_path, extend, name):
    extend("--positions", 2048, words=["pembrolizumab", "心肌梗死"], model=name)
    kind = transformers.AutoModelForCausalLM if "gpt2" in name else transformers.AutoModelForMaskedLM
    old, new = (transformers.AutoTokenizer.from_pretrained(source) for source in (name, tmp_path / "new"))
    assert sum(number >= len(old) for number in ids_of(new, "Give pembrolizumab: 患者心肌梗死后")) == 2
    text = "No pembrolizumabs, 心肌炎."
    assert new(text).input_ids == old(text).input_ids
    ids = torch.tensor([old(text).input_ids])
    before, after = (kind.from_pretrained(source)(ids).logits for source in (name, tmp_path / "new"))
    torch.testing.assert_close(after[..., : len(old)], before, atol=1e-4, rtol=0)
