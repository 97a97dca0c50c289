"""Which device to train on, and in which precision."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mlm_pretrain.common import UserError, cause_of, counted, log
from mlm_pretrain.hardware import cpu, nvidia_smi, torch_builds
from mlm_pretrain.hardware.memory import is_out_of_memory
from mlm_pretrain.hardware.nvidia_smi import Card, DriverFault

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_OR_THE_CPU = "To use the CPU instead, pass --device cpu or set CUDA_VISIBLE_DEVICES=-1."


def choose_device(name: str, index: int = 0) -> torch.device:
    """`index` is the GPU to take if `name` does not say."""
    if name == "cpu":
        return torch.device("cpu")
    if not re.fullmatch(r"auto|cuda(:\d+)?", name):
        raise UserError(f"--device {name} is not known. Use auto, cpu, cuda or cuda:N.")
    if torch.cuda.is_available():
        return _usable_gpu(int(name.partition(":")[2] or index))
    if not nvidia_smi.gpus_are_hidden():
        _require_no_gpu()
    if name != "auto":
        raise UserError(f"--device {name}: this process sees no GPU. Check {_suspects()}, or pass --device cpu.")
    return torch.device("cpu")


def _require_no_gpu() -> None:
    """Refuse if there is a GPU that torch cannot use, or the run would crawl on the CPU beside it."""
    try:
        cards = nvidia_smi.cards()
    except DriverFault as fault:
        raise UserError(f"{fault}. Repair the GPU or its driver; a reboot often does. {_OR_THE_CPU}") from None
    if not cards:
        if nvidia_smi.is_installed():
            log.warning("nvidia-smi lists no GPU")
        return
    try:
        torch.cuda.init()  # Unlike is_available, it says why not.
        error: Exception = RuntimeError("it finds none")
    except Exception as raised:
        error = raised
    raise UserError(
        f"nvidia-smi shows a GPU ({cards[0].name}), but torch cannot use it ({cause_of(error)}). {_remedy(error)}"
    )


def _usable_gpu(index: int) -> torch.device:
    if index >= (count := torch.cuda.device_count()):
        raise UserError(f"--device cuda:{index} does not exist. The GPUs here are numbered 0 to {count - 1}.")
    device = torch.device("cuda", index)
    try:
        torch.ones(1, device=device).item()  # A build without kernels for this card gets as far as here.
    except RuntimeError as error:
        cause = "its memory is full" if is_out_of_memory(error) else cause_of(error)
        raise UserError(f"torch cannot compute on {device} ({cause}). {_remedy(error, device)}") from None
    return device


def _remedy(error: Exception, device: torch.device | None = None) -> str:
    free_it = "End the process that nvidia-smi shows on it, or choose another GPU with CUDA_VISIBLE_DEVICES."
    if is_out_of_memory(error):
        remedy = free_it
    elif "busy or unavailable" in str(error):
        remedy = f"A GPU in exclusive mode takes one process at a time. {free_it}"
    elif torch_builds.is_misfit(str(error)):
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        remedy = f"This torch ({torch.__version__}) is built {build}. {_another_build(device)}"
    else:
        remedy = f"Check {_suspects()}. If the driver has failed, a reboot often repairs it."
    return f"{remedy} {_OR_THE_CPU}"


def _another_build(device: torch.device | None) -> str:
    try:
        cards = nvidia_smi.cards()
    except DriverFault as fault:
        return f"Which build suits cannot be told, since {fault}."
    if not cards:
        return "Install a build that suits the card and its driver (https://pytorch.org/get-started/locally/)."
    if device:  # Of mixed cards, this is the one that needs code.
        major, minor = torch.cuda.get_device_capability(device)
        cards = [Card(torch.cuda.get_device_name(device), cards[0].driver, 10 * major + minor)]
    return torch_builds.advice(cards, sys.executable)


def _suspects() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "nvidia-smi" if visible is None else f"nvidia-smi and CUDA_VISIBLE_DEVICES, which is {visible!r}"


def choose_precision(name: str, device: torch.device) -> str:
    """`auto` is bf16 where the device has it natively; otherwise fp16 on a GPU with tensor cores, and else fp32."""
    if device.type != "cuda":
        return name if name != "auto" else "bf16" if cpu.has_bf16() else "fp32"
    capability = torch.cuda.get_device_capability(device)
    best = "bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"
    if name == "bf16" and best != "bf16":
        raise UserError(
            f"--precision bf16 needs compute capability 8.0, but {describe(device)} has "
            f"{capability[0]}.{capability[1]}. Use --precision auto, which is {best} on it."
        )
    return best if name == "auto" else name


def tune(device: torch.device, *, shapes_repeat: bool = False) -> None:
    """Settings of the whole process that make work on `device` faster."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = True
        # A CPU's tuning sets this, and torch.compile's getter of the GPU's precision then raises.
        torch.backends.mkldnn.matmul.fp32_precision = "none"  # type: ignore[attr-defined]
        # Newer cards prefer cuDNN's attention, which builds a graph for each new shape, and ours rarely repeat.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if not any(map(os.environ.get, _ALLOCATOR_VARIABLES)):
            # Each larger batch would otherwise take new blocks, and strand those of the smaller ones.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    elif device.type == "cpu":
        cpu.keep_freed_memory()
        cpu.limit_kernel_caches(shapes_repeat=shapes_repeat)
        if not torch.cuda.is_initialized():  # oneDNN's switch makes torch's getter of the GPU's precision raise.
            cpu.multiply_with_onednn()


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    # Of torch's two interfaces, only the newer can always be read, and only the older sets both.
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.fp32_precision == "tf32", False
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({counted(torch.get_num_threads(), 'thread')})"
