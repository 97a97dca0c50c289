"""A saved model loads, as it is, in both libraries."""

import json

import numpy as np
import pytest
import torch
import transformers
from bert4torch.models import build_transformer_model
from safetensors.torch import save_file

from mlm_pretrain.models.loading import load_model
from mlm_pretrain.models.snapshot import model_files, model_tensors
from mlm_pretrain.serving.fill_mask import Bert4torchFiller
from mlm_pretrain.text.masking import Masker
from tests.models.samples import (
    FAMILIES,
    assert_same_logits,
    make_learner,
    make_records,
    run_peer,
    same_tensors,
    save_peer,
    start,
    train,
    weights_of,
    write_vocabulary,
)
from tests.support import soak

CHINESE = ["北京是中国的首都，也是一座历史悠久的城市。", "今天天气很好，我们一起去公园散步吧。"]
ENGLISH = ["The capital of France is Paris, and many people visit it every year.", "She opened the door and went in."]


def save(model, folder):
    folder.mkdir()
    for name, content in model_files(model).items():
        (folder / name).write_bytes(content)
    tensors = {name: tensor.clone() for name, tensor in model_tensors(model).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def assert_loads_in_both(model, folder, ids, tolerance):
    """`ids` has a full row and a padded one."""
    real = (ids != model.tokenizer.pad_id).long()
    expected = model.network.eval()([ids, torch.zeros_like(ids)])[-1][real == 1]
    peer, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    torch.testing.assert_close(peer(ids, real).logits[real == 1], expected, atol=1e-3, rtol=0)
    native = build_transformer_model(checkpoint_path=str(folder), with_mlm=True).eval()
    torch.testing.assert_close(native([ids, torch.zeros_like(ids)])[-1][real == 1], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_model_gives_the_same_logits_everywhere(tmp_path, family, tied, capsys):
    save_peer(tmp_path, family, tie_word_embeddings=tied)
    learner = make_learner(tmp_path)
    train(learner, make_records([20, 9]), lr=1e-2)
    model, folder = learner.model, save(learner.model, tmp_path / "v1.2")
    ids = torch.randint(5, 100, (2, 12))
    ids[1, 7:] = model.tokenizer.pad_id
    assert_loads_in_both(model, folder, ids, 1e-3)
    assert "not found" not in capsys.readouterr().out

    again = load_model(str(folder))
    assert again.architecture == model.architecture
    assert same_tensors(weights_of(again), weights_of(model))
    (folder / "config.json").rename(folder / "aside")
    assert load_model(str(folder)).architecture == model.architecture  # from bert4torch_config.json
    (folder / "aside").rename(folder / "config.json")

    load_classifier = transformers.AutoModelForSequenceClassification.from_pretrained
    _, report = load_classifier(folder, output_loading_info=True)
    assert all(name.startswith("classifier.") for name in report["missing_keys"])
    text = f"w7 {model.tokenizer.mask_token} w99"
    assert transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids == model.tokenizer.encode_masked(text)


def test_a_size_with_a_roberta_tokenizer_loads_in_transformers(tmp_path):
    model = start("tiny", tokenizer=str(write_vocabulary(tmp_path, "roberta")))
    assert_same_logits(model, transformers.AutoModelForMaskedLM.from_pretrained(save(model, tmp_path / "saved")))


def test_the_runs_dropout_applies_everywhere_but_is_not_passed_on_to_fine_tuning(tmp_path):
    save_peer(tmp_path)
    model = start(tmp_path, dropout=0.0)
    ids = torch.randint(5, 100, (2, 12))
    assert torch.equal(*(model.network.train()([ids, torch.zeros_like(ids)])[-1] for _ in range(2)))
    config = json.loads(model_files(model)["config.json"])
    assert config["hidden_dropout_prob"] == config["attention_probs_dropout_prob"] == 0.1


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "texts", "tolerance"),
    [
        ("google-bert/bert-base-chinese", CHINESE, 1e-3),
        soak("FacebookAI/roberta-base", ENGLISH, 1e-2),
        soak("FacebookAI/xlm-roberta-base", [CHINESE[0], ENGLISH[1]], 1e-2),
    ],
)
def test_published_models_start_at_transformers_loss_and_save_for_both(tmp_path, name, texts, tolerance):
    learner = make_learner(name, dropout=0.0, batch_size=8)
    model, rng = learner.model, np.random.default_rng(0)
    records = [Masker(model.tokenizer)(model.tokenizer.encode_masked(text), None, rng) for text in texts * 4]
    peer = transformers.AutoModelForMaskedLM.from_pretrained(name)
    with torch.no_grad():
        expected = run_peer(peer, records).loss.item()
    assert expected < 3
    assert "tuned path" in learner.describe()

    text = texts[0][:-6] + model.tokenizer.mask_token + texts[0][-1]
    theirs = transformers.pipeline("fill-mask", peer, tokenizer=transformers.AutoTokenizer.from_pretrained(name))(text)
    assert [prediction.token for prediction in Bert4torchFiller(model).fill(text)[0]] == [
        found["token"] for found in theirs
    ]

    assert train(learner, records, lr=1e-5).loss == pytest.approx(expected, abs=1e-4)
    del learner, peer
    rows = [torch.from_numpy(record.ids) for record in records[:2]]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=model.tokenizer.pad_id)
    with torch.no_grad():
        assert_loads_in_both(model, save(model, tmp_path / "saved"), ids, tolerance)


@pytest.mark.soak
@pytest.mark.network
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_start_up_check_accepts_published_weights_in_half_precision(precision):
    assert "tuned path" in make_learner("FacebookAI/roberta-base", precision=precision).describe()
