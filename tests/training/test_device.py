import os

import pytest
import torch

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.models.tuned import cpu
from mlm_pretrain.models.tuned.attention import varlen_fits
from mlm_pretrain.training.device import choose_device, choose_precision
from tests.models.samples import CPU, write_vocabulary
from tests.support import TRAINER

A_GPU = 'echo "GPU 0: NVIDIA A100 (UUID: GPU-1234)"'
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a GPU here")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Puts a shell script of that name first on the PATH."""

    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


@without_gpu
def test_a_gpu_that_torch_cannot_use_ends_the_trainer_with_the_remedy(tmp_path, nvidia_smi, processes):
    nvidia_smi(A_GPU)
    model = ["--model", "tiny", "--tokenizer", write_vocabulary(tmp_path)]
    folders = ["--spool", tmp_path / "spool", "--out", tmp_path / "run", "--exit-when-idle", 0]
    log = processes.run(*TRAINER, "train", *model, *folders, status=2).log
    assert "NVIDIA A100" in log
    assert "Install a build" in log
    assert "--device cpu" in log


@without_gpu
def test_the_cpu_can_still_be_asked_for(nvidia_smi, monkeypatch):
    nvidia_smi(A_GPU)
    assert choose_device("cpu") == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto") == CPU


@without_gpu
@pytest.mark.parametrize("script", ["echo 'No devices were found'; exit 6", "echo 'No devices found.'", "exit 0"])
def test_a_driver_without_a_gpu_means_the_cpu(nvidia_smi, script):
    nvidia_smi(script)
    assert choose_device("auto") == CPU
    with pytest.raises(UserError, match="sees no GPU"):
        choose_device("cuda")


def test_an_unknown_device_is_refused():
    with pytest.raises(UserError, match="auto, cpu, cuda or cuda:N"):
        choose_device("gpu")


@pytest.mark.parametrize(
    ("capability", "precision", "varlen"), [((9, 0), "bf16", True), ((7, 5), "fp16", False), ((6, 1), "fp32", False)]
)
def test_precision_and_attention_follow_the_card(monkeypatch, capability, precision, varlen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_precision("auto", torch.device("cuda")) == precision
    assert varlen_fits(torch.device("cuda"), torch.float16, 64, 0.0) == varlen


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_cpu_gets_bf16_only_if_it_is_native(monkeypatch, native, precision):
    monkeypatch.setattr(cpu, "has_bf16", lambda: native)
    assert choose_precision("auto", CPU) == precision
    assert choose_precision("fp16", CPU) == "fp16"
