"""Running out of memory: recognising it, recovering from it, and what to tell the user."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mlm_pretrain.common import UserError
from mlm_pretrain.config.train import DeviceSettings, OptimizingSettings


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.distributed.DistError):  # The ranks are then out of step, whatever the cause.
        return False
    # torch's CPU allocator and the CUDA libraries raise a plain RuntimeError.
    signs = ("can't allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def release_failed_attempt() -> None:
    """Free what a failed pass has left. Call it after the `except` block, as the traceback holds the tensors."""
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
    """What to say when training does not fit. Under auto, the smallest micro-batch has been tried by then."""
    tokens, cut, remedies = hardware.micro_batch_tokens, "", []
    if isinstance(tokens, int):
        cut = f" at --micro-batch-tokens {tokens}"
        remedies.append("cut the same step finer with a lower one, or with auto")
    elif tokens is None:
        cut = f" at --batch-size {settings.batch_size}"
        if settings.batch_size > 1:
            remedies.append(f"cut the same step finer with {_half_the_batch(settings)}")
    if not hardware.activation_checkpointing:
        remedies.append("add --activation-checkpointing")
    remedy = ", or ".join(remedies) or "use a smaller model, shorter records or a device with more memory"
    return f"{device} ran out of memory{cut}. To go on, {remedy}."


def gpu_peak(device: torch.device) -> str:
    capacity = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return f"Peak GPU memory is {torch.cuda.max_memory_allocated(device) / 2**30:.1f} of {capacity / 2**30:.1f} GiB."


def _half_the_batch(settings: OptimizingSettings) -> str:
    """The flags for micro-batches of at most half the size, in the same step."""
    size = max(size for size in range(1, settings.batch_size // 2 + 1) if settings.step_size % size == 0)
    accumulation = "" if settings.grad_accum == "auto" else f" --grad-accum {settings.step_size // size}"
    return f"--batch-size {size}{accumulation}"
