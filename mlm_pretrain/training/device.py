"""Which device to train on, and in which precision."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mlm_pretrain.common import UserError, cause_of, counted
from mlm_pretrain.models.tuned import cpu

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str, index: int = 0) -> torch.device:
    """`index` is the GPU to take if `name` does not say."""
    if name == "cpu":
        return torch.device("cpu")
    if not re.fullmatch(r"auto|cuda(:\d+)?", name):
        raise UserError(f"--device {name} is not known. Use auto, cpu, cuda or cuda:N.")
    if torch.cuda.is_available():
        return _usable_gpu(int(name.partition(":")[2] or index))
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # The usual way to ask for the CPU.
    if not hidden and (gpu := _gpu_that_the_driver_sees()):
        raise UserError(f"nvidia-smi shows a GPU ({gpu}), but torch cannot use it. {_remedy()}")
    if name != "auto":
        raise UserError(f"--device {name}: this process sees no GPU. Check nvidia-smi, or pass --device cpu.")
    return torch.device("cpu")


def _usable_gpu(index: int) -> torch.device:
    if index >= (count := torch.cuda.device_count()):
        raise UserError(f"--device cuda:{index} does not exist. The GPUs here are numbered 0 to {count - 1}.")
    device = torch.device("cuda", index)
    try:
        torch.ones(1, device=device).item()  # A build without kernels for this card gets as far as here.
    except RuntimeError as error:
        raise UserError(f"torch cannot compute on {device} ({cause_of(error)}). {_remedy()}") from None
    return device


def _gpu_that_the_driver_sees() -> str | None:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    answer = listing.stdout.strip()
    return None if answer.startswith("No devices") else answer.partition("\n")[0].partition(" (UUID")[0]


def _remedy() -> str:
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return (
        f"This torch ({torch.__version__}) {build}. Install a build that suits the card and its driver "
        "(https://pytorch.org/get-started/locally/) and check CUDA_VISIBLE_DEVICES, or pass --device cpu to train "
        "on the CPU."
    )


def choose_precision(name: str, device: torch.device) -> str:
    """`auto` is bf16 where the device has it natively; otherwise fp16 on a GPU with tensor cores, and else fp32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return "bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"
    return "bf16" if cpu.has_bf16() else "fp32"


def tune(device: torch.device) -> None:
    """Settings of the whole process that make training on `device` faster."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
        # Newer cards prefer cuDNN's attention, which builds a graph for each new shape, and ours rarely repeat.
        torch.backends.cuda.enable_cudnn_sdp(False)
    elif device.type == "cpu":
        cpu.keep_freed_memory()
        cpu.limit_kernel_caches()
        cpu.multiply_with_onednn()


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({counted(torch.get_num_threads(), 'thread')})"
