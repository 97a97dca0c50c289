"""Settings of the whole process that make a CPU train faster."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def has_bf16() -> bool:
    """Whether the CPU multiplies bf16 natively. Emulated, it is slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor's pages to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def limit_kernel_caches(*, shapes_repeat: bool) -> None:
    """oneDNN and torch each keep a kernel for the last 1,024 shapes, and most batches bring new ones.

    Kernels are made among a step's activations and outlive them, which fragments the heap. One cache is enough, and it
    need only last from one layer to the next, or for a whole step if the next will have the same shapes.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256" if shapes_repeat else "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")


def multiply_with_onednn() -> None:
    """Send fp32 products to oneDNN instead of MKL, which runs at half the speed on recent AMD processors.

    torch's only switch for that is the permission to round the inputs to bf16. oneDNN uses the permission only with
    Intel's AMX, and otherwise computes in full fp32. A probe makes sure.
    """
    if not has_bf16():
        return
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    beyond_bf16 = torch.full((256, 256), 1 + 2**-20)
    if torch.cpu._is_amx_tile_supported() or not torch.equal(beyond_bf16 @ torch.eye(256), beyond_bf16):
        matmul.fp32_precision = before


@contextmanager
def multiplying_with_mkl() -> Iterator[None]:
    """For fp32 products so small that oneDNN would take longer to compile a kernel for each shape than MKL to run."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "none"
    try:
        yield
    finally:
        matmul.fp32_precision = before
