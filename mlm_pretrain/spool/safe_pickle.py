"""Load a pickle that holds plain data, and refuse any other before it can run code or take all the memory."""

import io
import pickle
import pickletools
import re
from collections import OrderedDict
from typing import Any

import numpy as np

from mlm_pretrain.common import BadShard

MAX_INSTRUCTIONS = 100_000  # Besides integers. Tuples nested much deeper than this overflow the C stack.

# Each turn of the repeat costs far more than a byte does, so runs of one kind are spelt out.
_INTEGERS = re.compile(b"(?:%s|%s|%s|M..|K.|J....)*+" % (b"M.." * 16, b"K." * 16, b"K." * 4), re.DOTALL)


def load(data: bytes, *, screened: bool = False) -> Any:
    """Return the pickled value. `screened` says that these bytes were loaded before, which saves a pass over them."""
    try:
        if not screened:
            _screen(data)
        return _Unpickler(io.BytesIO(data)).load()
    except BadShard:
        raise
    except Exception as error:  # Damaged bytes make the unpickler raise nearly anything.
        raise BadShard(f"is damaged ({error!r:.100}). Copy or produce the shard again.") from None


def _screen(data: bytes) -> None:
    """Walk the instructions: the unpickler allocates whatever a length or a memo index asks for, 64 GB if need be."""
    file = io.BytesIO(data)
    instructions = pickletools.genops(file)
    for _ in range(MAX_INSTRUCTIONS):
        file.seek(_INTEGERS.match(data, file.tell()).end())  # type: ignore[union-attr]
        opcode, argument, _ = next(instructions)
        if opcode.name == "STOP":
            return
        if opcode.name in ("PUT", "LONG_BINPUT") and argument not in range(len(data) + 1):
            raise pickle.UnpicklingError("memo index out of range")
    raise BadShard(f"has over {MAX_INSTRUCTIONS:,} parts that are not integers. Store ids as lists of int.")


# NumPy's own constructors can be made to allocate without bound or to follow pointers, so these stand in for them.


class _Dtype:
    __slots__ = ("value",)

    def __init__(self, name: str, *_: object) -> None:
        if not re.fullmatch(r"[biufSU]\d{1,4}", name):
            raise BadShard(f"holds a NumPy array of type {name!r:.20}, which is not plain data. Store lists of int.")
        self.value = np.dtype(name)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class Array:
    """A NumPy array in a record. `values` has its contents."""

    __slots__ = ("values",)

    def __init__(self, *_: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, _, data = state
        self.values = np.frombuffer(data, dtype.value).reshape(shape)


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], *_: object) -> Array:
    array = Array()
    array.__setstate__((1, shape, dtype, False, data))
    return array


def _scalar(dtype: _Dtype, data: bytes) -> object:
    return np.frombuffer(data, dtype.value).item()


def _encode(text: str, _: str) -> bytes:
    return text.encode("latin-1")


_ALLOWED: dict[str, object] = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": _encode,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": Array,
    "numpy.core.multiarray._reconstruct": Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module}.{name}"
        if allowed := _ALLOWED.get(wanted.replace("numpy._core.", "numpy.core.")):
            return allowed
        raise BadShard(
            f"is a pickle that asks for {wanted!r:.100}, which is not plain data, and was not run. "
            "Records may hold only lists and NumPy arrays: check where this shard came from."
        )
