"""A model folder in memory, where training does not touch it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mlm_pretrain.models.model import Model
from mlm_pretrain.models.saving import model_files, model_tensors

WEIGHTS = "model.safetensors"

TensorFiles = Mapping[str, dict[str, Tensor]]


@dataclass(frozen=True)
class Snapshot:
    plain_files: Mapping[str, bytes]
    tensor_files: TensorFiles

    @classmethod
    def of(
        cls, model: Model, more: TensorFiles | None = None, plain_files: Mapping[str, bytes] | None = None
    ) -> "Snapshot":
        """`plain_files` are `model_files(model)`, from a caller that keeps them: a tokenizer is slow to save."""
        copies = {
            file: {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
            for file, tensors in {WEIGHTS: model_tensors(model), **(more or {})}.items()
        }
        return cls(plain_files or model_files(model), copies)

    @property
    def size(self) -> int:
        tensors = sum(tensor.nbytes for named in self.tensor_files.values() for tensor in named.values())
        return tensors + sum(map(len, self.plain_files.values()))

    def write(self, folder: Path) -> None:
        for name, data in self.plain_files.items():
            (folder / name).write_bytes(data)
        for name, tensors in self.tensor_files.items():
            _save(tensors, folder / name)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    """safetensors hides the system's error in its own, and makes files that only their owner can read."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        if not (found := re.search(r"(?:os error|code:) (\d+)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)
