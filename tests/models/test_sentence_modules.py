"""A sentence-transformers model stays one. The library itself is asked where it is installed."""

import json

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import save

from mlm_pretrain.common import UserError
from mlm_pretrain.config.commands import Extend
from mlm_pretrain.extending.command import extend
from mlm_pretrain.models.export import export
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.run.checkpoints import Checkpoints
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.text import sentence_modules
from tests.models.samples import save_peer
from tests.shards import fill

PATHS = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
SETTINGS = {
    "modules.json": [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(PATHS.items())
    ],
    "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": False},
    "config_sentence_transformers.json": {"prompts": {"query": "w9 "}},
    "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode": "cls"},
    "2_Dense/config.json": {"in_features": 32, "out_features": 8, "bias": False},
}
FILES = {name: json.dumps(value).encode() for name, value in SETTINGS.items()}
FILES["2_Dense/model.safetensors"] = save({"linear.weight": torch.eye(8, 32)})


def write_model(folder):
    save_peer(folder)
    for name, data in (FILES | {"2_Dense/pytorch_model.bin": b"a copy", "onnx/model.onnx": b"stale"}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def kept(folder):
    paths = [*folder.glob("[!t]*/*"), *folder.glob("*sentence*"), folder / "modules.json"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_its_files_survive_a_resume_pruning_and_export(job, tmp_path):
    job.settings |= {"model": write_model(tmp_path / "base"), "keep_checkpoints": 1, "milestone_steps": 1}
    fill(job.spool, [4])
    job.train()
    (tmp_path / "base/modules.json").unlink()
    fill(job.spool, [4], first=4)
    job.train()
    run = RunFolder(job.run)
    run.best.symlink_to("checkpoints/step-2")
    Checkpoints(run).mark_best(Scores([]))  # The former best becomes a milestone.
    (tmp_path / "empty").mkdir()
    export(run, tmp_path / "empty")
    export(run, tmp_path / "first", 1)
    for folder in (run.latest, run.milestones / "step-2", tmp_path / "empty", tmp_path / "first"):
        assert kept(folder) == FILES and (folder / "trainer").exists() == (folder == run.latest)
    card = ModelCard.load(tmp_path / "first/README.md")
    assert card.data.library_name == "sentence-transformers" and 'SentenceTransformer("first")' in card.text

    (run.latest / "1_Pooling/config.json").write_text("{}")
    with pytest.raises(UserError, match=r"1_Pooling/config\.json has changed"):
        export(run, tmp_path / "damaged")


def test_extend_keeps_them_and_more_positions_raise_the_limit(tmp_path):
    extend(Extend(model=str(write_model(tmp_path / "base")), to=tmp_path / "new", positions=99))
    found, limits = kept(tmp_path / "new"), "sentence_bert_config.json"
    assert json.loads(found[limits]) == {"max_seq_length": 99, "do_lower_case": False}
    assert found | {limits: FILES[limits]} == FILES


@pytest.mark.parametrize("path", ["../other", "/other", "trainer"])
def test_a_module_that_a_checkpoint_has_no_place_for_is_refused(tmp_path, path):
    (tmp_path / "modules.json").write_text(json.dumps([{"path": path, "type": "sentence_transformers.models.Dense"}]))
    with pytest.raises(UserError, match=f"has a module in {path}"):
        sentence_modules.fetch(str(tmp_path), tmp_path)


@pytest.mark.slow
@pytest.mark.network
def test_a_published_model_brings_them_from_the_hub():
    files = load_model("sentence-transformers/all-MiniLM-L6-v2").kept_files
    assert files.keys() == {name for name in FILES if "Dense" not in name}
    assert json.loads(files["sentence_bert_config.json"])["max_seq_length"] == 256


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
def test_the_library_computes_the_same_vectors_from_an_export(job, tmp_path, bf16):
    library = pytest.importorskip("sentence_transformers")
    fill(job.spool, [4])
    job.train(model=write_model(tmp_path / "base"), lr=1e-9)
    export(RunFolder(job.run), tmp_path / "out", bf16=bf16)
    before, after = (library.SentenceTransformer(str(tmp_path / name), device="cpu") for name in ("base", "out"))
    vectors = [one.encode(["w7 w8", "w7 w8 " * 15], prompt_name="query") for one in (before, after)]
    assert after.max_seq_length == 12 and vectors[1].shape == (2, 8)
    torch.testing.assert_close(vectors[1], vectors[0], atol=5e-2 if bf16 else 1e-5, rtol=0)
