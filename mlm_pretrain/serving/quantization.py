"""Quantization for `chat --low-memory`: matrices as 8-bit integers, with a scale for each row."""

import ctypes
import gc
import mmap
import platform
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_BLOCK = 2**18  # Elements that exist as floats at one time. They stay in a CPU's cache.
_GPU_BLOCK = 2**24
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class _Matrix(nn.Module):
    """Takes over `weight`, which is unusable afterwards."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.integers = nn.Buffer(torch.empty(weight.shape, dtype=torch.int8))
        self.scales = nn.Buffer(torch.empty(len(weight), dtype=dtype))
        rows = max(1, _BLOCK // weight.shape[1])
        blocks = zip(weight.split(rows), self.integers.split(rows), self.scales.split(rows), strict=True)
        for block, integers, scales in blocks:
            scales.copy_(block.float().abs().amax(1).clamp(min=1e-30) / 127)
            integers.copy_((block.float() / scales[:, None]).round().clamp(-127, 127))
            _release(block)
        _release(weight.T)  # The rows of a transposed matrix are not free until all are done.

    def rows(self, index: Tensor | slice) -> Tensor:
        return self.integers[index] * self.scales[index].unsqueeze(-1)


class _Layer(nn.Module):
    def __init__(self, matrix: _Matrix, original: nn.Module) -> None:
        super().__init__()
        self.matrix, self._transposed = matrix, type(original) is Conv1D
        self.bias: Tensor | None = getattr(original, "bias", None)
        self.padding_idx: int | None = getattr(original, "padding_idx", None)

    @property
    def weight(self) -> Tensor:
        """For the models that read a layer's weight instead of calling it."""
        weight = self.matrix.rows(slice(None))
        return weight.T if self._transposed else weight


class _Embedding(_Layer):
    def forward(self, ids: Tensor) -> Tensor:
        return self.matrix.rows(ids)


class _Linear(_Layer):
    def forward(self, inputs: Tensor) -> Tensor:
        integers = self.matrix.integers
        blocks = integers.split(max(1, (_GPU_BLOCK if inputs.is_cuda else _BLOCK) // integers.shape[1]))
        outputs = inputs.new_empty(*inputs.shape[:-1], len(integers))
        for block, output in zip(blocks, outputs.split(len(blocks[0]), -1), strict=True):
            output.copy_(F.linear(inputs, block.to(inputs.dtype)))
        outputs *= self.matrix.scales
        return outputs if self.bias is None else outputs.add_(self.bias)


# By exact type, since a subclass may compute something else.
_REPLACEMENTS: dict[type, type[_Layer]] = {nn.Linear: _Linear, Conv1D: _Linear, nn.Embedding: _Embedding}


@torch.no_grad()
def shrink(network: nn.Module, dtype: torch.dtype) -> None:
    """Replace the linear layers and embeddings of a network on the CPU. Tied weights stay one matrix."""
    users = defaultdict(list)
    for name, parameter in network.named_parameters(remove_duplicate=False):
        if parameter.ndim == 2:
            users[parameter.data_ptr()].append(name.rpartition(".")[0])
    for names in users.values():
        layers = [network.get_submodule(name) for name in names]
        if all(type(layer) in _REPLACEMENTS for layer in layers):
            weight = layers[0].get_parameter("weight")
            matrix = _Matrix(weight.T if type(layers[0]) is Conv1D else weight, dtype)
            for name, layer in zip(names, layers, strict=True):
                network.set_submodule(name, _REPLACEMENTS[type(layer)](matrix, layer))


def return_freed_memory() -> None:
    """glibc keeps what Python has freed, such as an answer's key-value cache, or what reading a tokenizer took."""
    gc.collect()
    if _LIBC:
        _LIBC.malloc_trim(0)


def _release(tensor: Tensor) -> None:
    """Give up the pages of a tensor that is done with. Else all of the mapped file is resident before any is freed."""
    if _LIBC and tensor.is_contiguous():
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
