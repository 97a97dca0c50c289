import json
import os
import re

import pytest
import torch
from bert4torch.models import build_transformer_model
from safetensors.torch import load_file, save_file

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.models.families.bert import ReferenceBert
from mlm_pretrain.models.loading import load_model
from tests.models.samples import (
    FAMILIES,
    POSITIONS,
    VOCABULARY,
    assert_same_logits,
    make_records,
    same_tensors,
    save_peer,
    start,
    weights_of,
    write_vocabulary,
)


@pytest.fixture
def peer(tmp_path):
    return save_peer(tmp_path)


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_bin(folder, tensors, name="pytorch_model.bin"):
    torch.save(tensors, folder / name)
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bin_file_with_its_tied_duplicates_loads_tied(tmp_path, family):
    peer = save_peer(tmp_path, family)
    as_bin(tmp_path, peer.state_dict())
    model = start(tmp_path)
    assert model.network.mlmDecoder.weight is model.network.embeddings.word_embeddings.weight
    assert (model.pretrained, model.vocab_size, model.max_length) == (True, VOCABULARY, POSITIONS)
    assert_same_logits(model, peer)


def test_weights_in_several_files_load(tmp_path, peer):
    (tmp_path / "model.safetensors").unlink()
    peer.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(load_model(tmp_path), peer)


def test_half_precision_weights_load_as_fp32(tmp_path, peer):
    peer.half().save_pretrained(tmp_path)
    assert_same_logits(load_model(tmp_path), peer.float())


@pytest.mark.parametrize("name", ["pytorch_model.bin", "bert_model.bin"])
def test_a_google_style_folder_loads(tmp_path, peer, name):
    def old(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    tensors = {old(name): tensor for name, tensor in peer.state_dict().items()}
    as_bin(tmp_path, tensors | {"cls.seq_relationship.bias": torch.zeros(2)}, name)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").unlink()
    kept = {key: value for key, value in config.items() if re.search("size|^num_|hidden|max_position", key)}
    (tmp_path / "bert_config.json").write_text(json.dumps(kept))
    assert_same_logits(load_model(tmp_path), peer)


def test_a_decoder_that_differs_from_the_embeddings_stays_untied_whatever_the_config_says(tmp_path):
    peer = save_peer(tmp_path, tie_word_embeddings=False)
    edit_config(tmp_path, tie_word_embeddings=True)
    model = load_model(tmp_path)
    assert not model.architecture.tie_word_embeddings
    assert_same_logits(model, peer)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_bare_encoder_gets_a_new_head_with_a_warning(tmp_path, family, caplog):
    peer = save_peer(tmp_path, family)
    peer.base_model.save_pretrained(tmp_path)
    model = start(tmp_path)
    assert "of the MLM head, which start anew" in caplog.text
    assert torch.equal(model.network.mlmDecoder.weight, peer.get_input_embeddings().weight)
    assert same_tensors(weights_of(model), weights_of(start(tmp_path)))


def test_a_missing_pooler_is_made_in_silence_and_one_that_is_there_is_kept(tmp_path, peer, caplog):
    load_model(tmp_path)
    pooler = {"bert.pooler.dense.weight": torch.randn(32, 32), "bert.pooler.dense.bias": torch.randn(32)}
    edit_weights(tmp_path, lambda tensors: tensors | pooler)
    assert torch.equal(load_model(tmp_path).network.pooler.weight, pooler["bert.pooler.dense.weight"])
    assert not caplog.records


@pytest.mark.parametrize(
    "name",
    [
        "bert.encoder.layer.1.attention.self.key.bias",
        "bert.embeddings.token_type_embeddings.weight",
        "cls.predictions.transform.dense.weight",
        "cls.predictions.bias",
    ],
)
def test_a_parameter_that_would_stay_random_is_named(tmp_path, peer, name):
    edit_weights(tmp_path, lambda tensors: {key: value for key, value in tensors.items() if key != name})
    with pytest.raises(UserError, match=f"no weights for {name},"):
        load_model(tmp_path)


def test_layers_that_the_config_leaves_out_are_reported(tmp_path, peer, caplog):
    edit_config(tmp_path, num_hidden_layers=1)
    load_model(tmp_path)
    assert "no place for bert.encoder.layer.1." in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "'t5' is not supported.*bert, roberta, xlm-roberta"),
        ({"position_embedding_type": "relative_key"}, "relative_key.*bert, roberta, xlm-roberta"),
        ({"is_decoder": True}, "is_decoder"),
        ({"intermediate_size": 64}, r"intermediate.dense.weight has shape \(48, 32\).*\(64, 32\)"),
        ({"tie_word_embeddings": False}, "no weights for cls.predictions.decoder.weight"),
        ({"hidden_size": None}, "does not give hidden_size"),
        ({"hidden_size": "32"}, "hidden_size is '32'"),
        ({"num_attention_heads": 5}, "does not divide"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"hidden_dropout_prob": 1.5}, "hidden_dropout_prob is 1.5"),
        ({"hidden_act": "swiglu"}, "swiglu.*gelu"),
        ({"pad_token_id": 500}, "pad_token_id 500"),
        ({"vocab_size": 100}, "vocabulary of 100, but the tokenizer has 120"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, peer, changes, message):
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        start(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json"])
def test_a_truncated_file_is_named(tmp_path, peer, name):
    if name.endswith(".bin"):
        as_bin(tmp_path, peer.state_dict())
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
    with pytest.raises(UserError, match=name):
        load_model(tmp_path)


def test_a_bin_file_never_runs_code(tmp_path, peer):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    as_bin(tmp_path, {"weight": MakesAFolder()})
    with pytest.raises(UserError, match="could run code"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_folder_without_weights_says_what_to_do(tmp_path, peer):
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match="--from-scratch"):
        start(tmp_path)
    assert not start(tmp_path, from_scratch=True).pretrained
    (tmp_path / "bert_model.ckpt.index").touch()
    with pytest.raises(UserError, match="TensorFlow"):
        start(tmp_path)


def test_a_size_takes_the_tokenizers_vocabulary_and_follows_the_seed(tmp_path):
    def sized(seed):
        return start("mini", tokenizer=str(write_vocabulary(tmp_path)), max_length=24, seed=seed)

    model = sized(1)
    network = model.network
    assert (len(network.encoderLayer), network.hidden_size, network.num_attention_heads) == (4, 256, 4)
    assert (model.pretrained, model.vocab_size, model.max_length) == (False, VOCABULARY, 24)
    assert same_tensors(weights_of(model), weights_of(sized(1)))
    assert not same_tensors(weights_of(model), weights_of(sized(2)))
    with pytest.raises(UserError, match="--tokenizer"):
        start("mini")


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_config_file_gives_a_new_model_with_positions_for_max_length(tmp_path, family):
    save_peer(tmp_path, family)
    model = start(tmp_path / "config.json", max_length=64)
    assert (model.pretrained, model.max_length, model.architecture.model_type) == (False, 64, family)
    assert ReferenceBert(model.network)(model.batch(make_records([64]))).std() < 0.2

    edit_config(tmp_path, max_position_embeddings=1026)
    assert start(tmp_path / "config.json").max_length >= 1024
    (tmp_path / "vocab.txt").unlink()
    with pytest.raises(UserError, match="Add --tokenizer"):
        start(tmp_path / "config.json")


def test_from_scratch_with_another_tokenizer_takes_its_vocabulary(tmp_path, peer):
    other = write_vocabulary(tmp_path / "other", "roberta", size=300)
    model = start(tmp_path, from_scratch=True, tokenizer=str(other))
    assert (model.vocab_size, model.architecture.pad_token_id, model.network.hidden_size) == (300, 1, 32)


@pytest.mark.parametrize("shape", ["size", "config file", "folder"])
def test_the_stock_trainers_checkpoint_stays_untied_and_gives_the_same_logits(tmp_path, shape):
    config = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"intermediate_size": 512, "hidden_act": "gelu", "max_position_embeddings": POSITIONS}
    config_file = write_vocabulary(tmp_path) / "bert4torch_config.json"
    config_file.write_text(json.dumps(config))
    stock = build_transformer_model(str(config_file), segment_vocab_size=0, with_mlm=True, add_trainer=True)
    for parameter in stock.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.05)
    stock.save_weights(str(tmp_path / "bert_model.ckpt"))

    name = {"size": "tiny", "config file": config_file, "folder": tmp_path}[shape]
    length = {"max_length": POSITIONS} if shape == "size" else {}
    model = start(name, weights=tmp_path / "bert_model.ckpt", tokenizer=str(tmp_path), **length)
    assert model.pretrained
    assert not model.architecture.tie_word_embeddings
    ids = torch.randint(5, VOCABULARY, (2, 20))
    found = model.network.eval()([ids, torch.zeros_like(ids)])[-1]
    torch.testing.assert_close(found, stock.eval()([ids])[-1], atol=1e-4, rtol=0)


def test_weights_may_be_any_file_that_fits_the_model(tmp_path, peer):
    other = save_peer(tmp_path / "other", tie_word_embeddings=False)
    file = tmp_path / "other" / "model.safetensors"
    assert_same_logits(start(tmp_path, weights=file), other)
    for options, message in [
        ({"weights": file, "from_scratch": True}, "Drop one"),
        ({"weights": tmp_path / "absent.ckpt"}, "absent.ckpt: no such file"),
        ({"weights": tmp_path / "vocab.txt"}, "vocab.txt"),
    ]:
        with pytest.raises(UserError, match=message):
            start(tmp_path, **options)
    with pytest.raises(UserError, match="has shape"):
        start("tiny", tokenizer=str(tmp_path), weights=file)
