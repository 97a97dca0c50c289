import sys

import pytest
import torch

from mlm_pretrain.cli import main
from mlm_pretrain.common.errors import UserError
from mlm_pretrain.hardware import cpu
from mlm_pretrain.hardware import nvidia_smi as driver
from mlm_pretrain.hardware.device import choose_device, choose_precision
from mlm_pretrain.models.tuned.attention import flash_fits
from tests.gpus import A100, V100, listing, pretend_card, raising
from tests.models.samples import CPU, write_vocabulary
from tests.support import TRAINER

A_GPU = listing(A100)
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a GPU here")


def refusal(name="auto"):
    with pytest.raises(UserError) as caught:
        choose_device(name)
    assert "--device cpu" in str(caught.value)
    return str(caught.value)


@pytest.mark.skipif(bool(torch.version.cuda), reason="this torch is built for CUDA")
def test_a_gpu_that_torch_cannot_use_ends_the_trainer_with_the_remedy(tmp_path, nvidia_smi, processes):
    nvidia_smi(A_GPU)
    model = ["--model", "tiny", "--tokenizer", write_vocabulary(tmp_path)]
    folders = ["--spool", tmp_path / "spool", "--out", tmp_path / "run", "--exit-when-idle", 0]
    log = processes.run(*TRAINER, "train", *model, *folders, status=2).log
    assert "NVIDIA A100" in log
    assert f"{sys.executable} -m pip install --force-reinstall torch==2.13.0+cu126 --extra-index-url" in log
    assert "--device cpu" in log


@without_gpu
@pytest.mark.parametrize("script", [A_GPU, "exit 9"])
def test_the_cpu_can_still_be_asked_for(nvidia_smi, monkeypatch, script):
    nvidia_smi(script)
    assert choose_device("cpu") == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto") == CPU


@without_gpu
@pytest.mark.parametrize("script", ["echo 'No devices found.'", "exit 0"])
def test_a_driver_without_a_gpu_means_the_cpu(nvidia_smi, script):
    nvidia_smi(script)
    assert choose_device("auto") == CPU
    with pytest.raises(UserError, match="sees no GPU"):
        choose_device("cuda")


@without_gpu
def test_no_driver_means_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert choose_device("auto") == CPU


@without_gpu
@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo 'Failed to initialize NVML:'; echo 'version mismatch' >&2; exit 18", "NVML: version mismatch"),
        ("echo 'No devices were found'; exit 6", "status 6 (No devices were found)"),
        ("kill -SEGV $$", "no message"),
    ],
)
def test_a_failing_driver_is_refused_with_what_it_said(nvidia_smi, script, said):
    nvidia_smi(script)
    assert said in refusal() and said in refusal("cuda")


@without_gpu
def test_a_driver_that_hangs_or_cannot_be_run_is_refused(nvidia_smi, monkeypatch):
    monkeypatch.setattr(driver, "PATIENCE_SECONDS", 0.05)
    path = nvidia_smi("exec tail -f /dev/null")
    assert "no answer in 0.05 seconds" in refusal()
    monkeypatch.setenv("PATH", str(path.parent))
    path.chmod(0o644)
    assert "cannot be run (Permission denied)" in refusal()
    path.unlink()
    path.symlink_to("gone")
    assert "cannot be run (No such file" in refusal()


@without_gpu
@pytest.mark.parametrize(
    "words",
    [
        "train --model tiny --spool spool --out run",
        "train --model tiny --spool spool --out run --gpus all",
        "eval model --data text",
        "chat -p model",
        "finetune model --train task.csv --test task.csv",
    ],
)
def test_each_command_exits_2_on_a_failing_driver(nvidia_smi, tmp_path, monkeypatch, capsys, words):
    nvidia_smi("echo 'GPU is lost'; exit 15")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "task.csv").write_text("text,label\nsome words,a\nother words,b\n")
    assert main(words.split()) == 2
    assert "GPU is lost" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020).", "torch==2.13.0+cu126"),
        ("No CUDA GPUs are available", "CUDA_VISIBLE_DEVICES, which is '7'"),
        ("Error 802: system not yet initialized", "a reboot"),
    ],
)
def test_a_gpu_that_torch_does_not_find_gets_its_cause(nvidia_smi, monkeypatch, error, remedy):
    nvidia_smi(A_GPU)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError(error)))
    message = refusal()
    assert error in message and remedy in message and ("pip install" in message) == ("cu126" in remedy)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "exclusive mode"),
        ("CUDA error: out of memory", "(its memory is full). End the process"),
        ("CUDA error: uncorrectable ECC error encountered", "ECC error encountered). Check nvidia-smi"),
        ("CUDA error: no kernel image is available for execution on the device", "torch==2.13.0+cu126"),
    ],
)
def test_a_gpu_that_does_not_compute_gets_its_cause(nvidia_smi, monkeypatch, error, remedy):
    nvidia_smi(listing("NVIDIA B200, 580.65.06, 10.0", V100))
    pretend_card(monkeypatch, (7, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", raising(RuntimeError(error)))
    message = refusal("cuda:1")
    assert remedy in message and ("pip install" in message) == ("cu126" in remedy)


def test_bf16_is_checked_against_the_card(monkeypatch):
    gpu = torch.device("cuda", 0)
    pretend_card(monkeypatch, (7, 0))
    with pytest.raises(UserError, match=r"Tesla V100\) has 7.0. Use --precision auto, which is fp16"):
        choose_precision("bf16", gpu)
    assert choose_precision("fp32", gpu) == "fp32"
    pretend_card(monkeypatch, (8, 0))
    assert choose_precision("bf16", gpu) == "bf16"


def test_an_unknown_device_is_refused():
    with pytest.raises(UserError, match="auto, cpu, cuda or cuda:N"):
        choose_device("gpu")


@pytest.mark.parametrize(
    ("capability", "precision", "varlen"), [((9, 0), "bf16", True), ((7, 5), "fp16", False), ((6, 1), "fp32", False)]
)
def test_precision_and_attention_follow_the_card(monkeypatch, capability, precision, varlen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_precision("auto", torch.device("cuda")) == precision
    assert flash_fits(torch.device("cuda"), torch.float16, 64) == varlen


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_cpu_gets_bf16_only_if_it_is_native(monkeypatch, native, precision):
    monkeypatch.setattr(cpu, "has_bf16", lambda: native)
    assert choose_precision("auto", CPU) == precision
    assert choose_precision("fp16", CPU) == "fp16"
