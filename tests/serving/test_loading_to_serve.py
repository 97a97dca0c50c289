import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.config.serving import Loading
from mlm_pretrain.serving import loading
from mlm_pretrain.serving.loading import dtype_for
from mlm_pretrain.serving.source import Source
from tests.gpus import pretend_card
from tests.models.samples import save_peer
from tests.serving import samples

OWN_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class OwnConfig(transformers.GPT2Config):
    model_type = "own"
class OwnModel(transformers.GPT2LMHeadModel):
    config_class = OwnConfig
"""


def load(folder, small=False, **options):
    return Source(str(folder), Loading(device="cpu", **options), small=small).current.model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


DAMAGE = {
    "is not a model folder": lambda folder: (folder / "config.json").unlink(),
    "does not load": lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"),
    "has no weights for transformer.ln_f.bias": lambda f: edit_weights(f, lambda t: t.pop("transformer.ln_f.bias")),
    "not finite": lambda folder: edit_weights(folder, lambda t: t["transformer.ln_f.bias"].fill_(float("nan"))),
    "has no tokenizer": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    "encoder-decoder": lambda folder: transformers.T5Config().save_pretrained(folder),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_half_a_model_is_refused(tmp_path, causal, message):
    DAMAGE[message](shutil.copytree(causal, tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        load(tmp_path / "model")


def test_a_file_or_a_missing_path_is_refused(causal):
    with pytest.raises(UserError, match="is a file"):
        load(causal / "config.json")
    with pytest.raises(UserError, match="no such file or folder"):
        load(causal / "missing")


def test_a_models_own_code_runs_only_with_the_flag(tmp_path, causal, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = shutil.copytree(causal, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    edit_config(
        folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    with pytest.raises(UserError, match="--trust-remote-code"):
        load(folder)
    assert not mark.exists()
    assert type(load(folder, trust_remote_code=True).network).__name__ == "OwnModel"
    assert mark.exists()


def test_a_folder_in_googles_layout(tmp_path, masked):
    folder = shutil.copytree(masked, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["model_type"], config["architectures"]
    (folder / "config.json").unlink()
    (folder / "bert_config.json").write_text(json.dumps(config))
    assert load(folder).fill("w7 [MASK]") == load(masked).fill("w7 [MASK]")


@pytest.mark.parametrize(
    ("capability", "dtype", "small"),
    [((8, 0), torch.bfloat16, torch.bfloat16), ((7, 5), torch.float16, torch.float32), ((6, 1), *[torch.float32] * 2)],
)
def test_the_dtype_follows_the_card(monkeypatch, capability, dtype, small):
    pretend_card(monkeypatch, capability)
    assert [dtype_for(torch.device("cuda", 0), small=wanted) for wanted in (False, True)] == [dtype, small]


def test_a_model_that_overflows_fp16_gets_fp32(tmp_path, causal, monkeypatch):
    monkeypatch.setattr(loading, "dtype_for", lambda *_, **__: torch.float16)
    folder = shutil.copytree(causal, tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors["transformer.ln_f.bias"].fill_(1e5))
    assert [load(one).network.dtype for one in (causal, folder)] == [torch.float16, torch.float32]


def test_the_cpu_gets_fp32_whatever_the_file_has(tmp_path):
    assert load(samples.save(tmp_path, samples.make_causal().bfloat16())).network.dtype == torch.float32


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_the_low_memory_form_is_a_third_of_the_size_and_computes_nearly_the_same(tmp_path, family, monkeypatch):
    monkeypatch.setattr("mlm_pretrain.serving.quantization._BLOCK", 3000)  # Several blocks, and a short last one.
    if family == "bert":
        save_peer(tmp_path, hidden_size=64)
    else:
        samples.save(tmp_path, samples.make_causal(family, hidden_size=64, initializer_range=0.1).bfloat16())
    on_disk = (tmp_path / "model.safetensors").read_bytes()
    small, full = load(tmp_path, small=True).network, load(tmp_path).network

    def size(network):
        return sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers()))

    ids = torch.arange(5, 35)[None]
    with torch.no_grad():
        found, expected = small(ids).logits, full(ids).logits
    assert found.dtype == torch.float32
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert size(small) < size(full) / 3
    assert torch.allclose(small.get_input_embeddings().weight, full.get_input_embeddings().weight, atol=0.01)
    assert (tmp_path / "model.safetensors").read_bytes() == on_disk
