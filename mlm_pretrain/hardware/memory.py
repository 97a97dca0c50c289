"""What to tell a user whose device has too little memory, or more than is used."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mlm_pretrain.common import UserError
from mlm_pretrain.config.train import DeviceSettings, OptimizingSettings

_USABLE_SHARE = 0.8  # of a GPU's memory; the rest is for longer records and fragmentation


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.distributed.DistError):  # The ranks are then out of step, whatever the cause.
        return False
    # torch's CPU allocator and the CUDA libraries raise a plain RuntimeError.
    signs = ("can't allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def release_failed_attempt() -> None:
    """Once the error is gone, whose traceback holds the tensors."""
    with torch.enable_grad():
        torch.zeros((), requires_grad=True).backward()  # Autograd keeps a failed pass's queue until the next.
    torch.cuda.empty_cache()  # cuBLAS and NCCL cannot take memory from torch's cache.


@contextmanager
def if_out_of_memory(message: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(message) from None


def lack_of_memory(settings: OptimizingSettings, hardware: DeviceSettings, device: torch.device) -> str:
    """What to say when training does not fit. Under auto, the finest cut has been tried by then."""
    tokens, cut, remedies = hardware.micro_batch_tokens, "", []
    if isinstance(tokens, int):
        cut = f" at --micro-batch-tokens {tokens}"
        remedies.append("cut the same step finer with a lower one, or with auto")
    elif tokens is None:
        cut = f" at --batch-size {settings.batch_size}"
        if settings.batch_size > 1:
            remedies.append(f"cut the same step finer with {_batch_flags(settings, settings.batch_size // 2)}")
    if not hardware.activation_checkpointing:
        remedies.append("add --activation-checkpointing")
    remedy = ", or ".join(remedies) or "use a smaller model, shorter records or a device with more memory"
    return f"{device} ran out of memory{cut}. To go on, {remedy}."


def gpu_peak(peak: int, capacity: int) -> str:
    return f"Peak GPU memory is {peak / 2**30:.1f} of {capacity / 2**30:.1f} GiB."


def gpu_advice(settings: OptimizingSettings, peak: int, resting: int, capacity: int) -> str:
    """Report the peak, and a larger batch if one fits. `resting` is what weights and optimizer hold between steps."""
    report = gpu_peak(peak, capacity)
    per_record = max(peak - resting, 1) / settings.batch_size
    fitting = int((_USABLE_SHARE * capacity - resting) / per_record)
    if _largest_batch(settings, fitting) <= settings.batch_size:
        return report
    return f"{report} {_batch_flags(settings, fitting)} is the same step, should fit, and is usually faster."


def _largest_batch(settings: OptimizingSettings, limit: int) -> int:
    sizes = range(1, min(limit, settings.step_size) + 1)
    return max((size for size in sizes if settings.step_size % size == 0), default=1)


def _batch_flags(settings: OptimizingSettings, limit: int) -> str:
    size = _largest_batch(settings, limit)
    accumulation = "" if settings.grad_accum == "auto" else f" --grad-accum {settings.step_size // size}"
    return f"--batch-size {size}{accumulation}"
