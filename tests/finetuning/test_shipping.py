"""A saved model in `eval`, in `serve` and as an ONNX file."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from playwright.sync_api import expect
from sentence_transformers import SentenceTransformer

from mlm_pretrain.cli import main
from mlm_pretrain.serving import onnx_file
from tests.embedders import save_embedder
from tests.finetuning.samples import TEST_TEXTS, texts
from tests.models.samples import save_peer
from tests.serving.servers import serving
from tests.support import ROOT, soak

TEXTS = [text for text, _ in TEST_TEXTS]


@pytest.mark.parametrize("kind", ["csv", "conll", "jsonl"])
def test_eval_gives_what_finetune_printed(finetune, capsys, kind):
    for name, seed in (("train", 0), ("test", 1)):  # Only the flags say how to read these.
        rows = ({"x": text, "y": text[::-1], "z": f"{label}|any"} for text, label in texts(40, seed, noise=0.3))
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--text-field=x", "--label-field=z", "--label-separator=|"] * (kind == "jsonl")
    (printed,) = finetune("bert", "--save=out", *flags, kind=kind)
    assert main(["eval", "out", f"--data=test.{kind}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == printed["scores"][0] < 1


def rounded(answer):
    return json.loads(json.dumps(answer, default=float), parse_float=lambda text: round(float(text), 4))


def test_a_classifier_is_served_as_by_the_pipeline(finetune, page):
    finetune("bert", "--save=out")
    theirs, pair = transformers.pipeline("text-classification", "out"), {"text": "w10", "text_pair": "w60 w61"}
    with serving("out") as server:
        for inputs, options in (
            (TEXTS[0], {}),
            (TEXTS[:3], {}),
            (TEXTS[0], {"top_k": None}),
            ([pair, pair], {"top_k": 2}),
        ):
            found = server.post("/classify", inputs, parameters=options).json()
            assert rounded(found) == rounded(theirs(inputs, **options))
        assert "Send it in parts" in server.post("/classify", "a " * 30_000).json()["error"]
        page.goto(server.url)
        page.get_by_role("textbox", name="A text to classify").fill("w60 w61 w62")
        page.get_by_role("button", name="Run").click()
        expect(page.locator("#newest .token")).to_have_text(["high", "low"], timeout=60_000)


def test_a_tagger_is_served_as_by_the_pipeline_and_reads_a_long_text_to_its_end(finetune, page):
    finetune("bert", "--save=out", kind="conll")
    theirs, text = transformers.pipeline("ner", "out", aggregation_strategy="first"), "w10 w30 w31 w10"
    with serving("out") as server:
        assert rounded(server.post("/classify", text).json()) == rounded(theirs(text)) != []
        assert server.post("/classify", "w10 " * 50 + text).json()[-1]["start"] > 200
        page.goto(server.url)
        page.get_by_role("textbox", name="A text to find").fill(text)
        page.get_by_role("button", name="Run").click()
        expect(page.locator("#newest mark")).to_have_text(["w30 w31 B"], timeout=60_000)


def exported(model, inputs):
    assert main(["export", str(model), "--to=shipped", "--onnx"]) == 0
    assert bytes(ROOT) not in Path("shipped/model.onnx").read_bytes()
    session = onnxruntime.InferenceSession("shipped/model.onnx")
    encoded = transformers.AutoTokenizer.from_pretrained("shipped")(
        inputs, padding=True, truncation=True, return_tensors="np"
    )
    return dict(
        zip((one.name for one in session.get_outputs()), session.run(None, dict(encoded)), strict=True)
    ), encoded


@pytest.mark.slow
def test_the_onnx_file_has_the_score_that_was_printed_and_no_other_file_is_copied(finetune):
    (printed,) = finetune("bert", "--save=out")
    Path("out/notes.txt").write_text("private")
    labels, outputs = json.loads(Path("out/config.json").read_text())["id2label"], exported("out", TEXTS)[0]
    right = [
        labels[str(number)] == label for number, (_, label) in zip(outputs["logits"].argmax(1), TEST_TEXTS, strict=True)
    ]
    assert np.mean(right) == printed["scores"][0]
    assert {path.name for path in Path("shipped").iterdir()} ^ {path.name for path in Path("out").iterdir()} == {
        "notes.txt",
        "model.onnx",
    }


@pytest.mark.slow
def test_an_embedding_models_onnx_file_gives_its_vectors(tmp_path):
    vectors = exported(model := save_embedder(tmp_path / "model", dense=True), TEXTS)[0]["sentence_embedding"]
    np.testing.assert_allclose(vectors, SentenceTransformer(str(model)).encode(TEXTS), atol=1e-4)


MODERN = {"local_attention": 4, "pad_token_id": 1, **{f"{role}_token_id": 2 for role in ("bos", "eos", "cls", "sep")}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "modernbert",
        *map(soak, ("bert", "roberta", "xlm-roberta", "distilbert", "electra", "deberta-v2", "albert", "mpnet")),
    ],
)
@pytest.mark.parametrize("head", ["TokenClassification", "MaskedLM"])
def test_each_family_takes_any_batch_and_length(tmp_path, family, head):
    save_peer(folder := tmp_path / "model", family, **MODERN if family == "modernbert" else {})
    (peer := getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder)).save_pretrained(folder)
    special = {
        "unk_token": "<unk>",
        "pad_token": "<pad>",
        "cls_token": "<s>",
        "sep_token": "</s>",
        "mask_token": "<mask>",
    }
    options = {} if family == "bert" else special | {"model_input_names": ["input_ids", "attention_mask"]}
    transformers.BertTokenizer(str(folder / "vocab.txt"), **options).save_pretrained(folder)
    outputs, encoded = exported(folder, TEXTS[:7])
    real, expected = encoded["attention_mask"] == 1, peer(**{name: torch.tensor(one) for name, one in encoded.items()})
    np.testing.assert_allclose(outputs["logits"][real], expected.logits.detach().numpy()[real], atol=1e-3)


@pytest.mark.slow
def test_an_export_that_differs_from_torch_fails_and_leaves_nothing(monkeypatch, capsys):
    export = onnx_file._export

    def without_the_mask(graph, *others, **options):
        forward = graph.forward
        graph.forward = lambda input_ids, attention_mask, token_type_ids: forward(
            input_ids, attention_mask * 0 + 1, token_type_ids
        )
        export(graph, *others, **options)

    monkeypatch.setattr(onnx_file, "_export", without_the_mask)
    assert main(["export", "bert", "--to=shipped", "--onnx"]) == 2
    assert "differ from torch's by" in capsys.readouterr().err and not Path("shipped").exists()
