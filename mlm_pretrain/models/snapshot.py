"""A model folder that transformers loads, held in memory where training does not touch it."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mlm_pretrain.models.model import Model

WEIGHTS = "model.safetensors"

TensorFiles = Mapping[str, dict[str, Tensor]]


@dataclass(frozen=True)
class Snapshot:
    plain_files: Mapping[str, bytes]
    tensor_files: TensorFiles

    @classmethod
    def of(cls, model: Model, more: TensorFiles | None = None, replacing: "Snapshot | None" = None) -> "Snapshot":
        """`replacing` is a snapshot of the same model that nobody needs any more. This one takes over its memory.

        Fresh memory costs several times what the copy itself does, and a tokenizer is slow to save.
        """
        spare = defaultdict(list)
        for tensor in reversed(replacing.tensors if replacing else []):
            spare[tensor.shape, tensor.dtype].append(tensor)
        copies = {
            file: {name: _copy(tensor, spare[tensor.shape, tensor.dtype]) for name, tensor in tensors.items()}
            for file, tensors in {WEIGHTS: model_tensors(model), **(more or {})}.items()
        }
        return cls(replacing.plain_files if replacing else model_files(model), copies)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for named in self.tensor_files.values() for tensor in named.values()]

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors) + sum(map(len, self.plain_files.values()))

    def write(self, folder: Path) -> None:
        for name, data in self.plain_files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        for name, tensors in self.tensor_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            _save(tensors, folder / name)


def model_files(model: Model) -> dict[str, bytes]:
    """Every file of the folder but model.safetensors."""
    ids = model.tokenizer.ids_by_role
    special = {f"{role}_id": ids.get(role) for role in ("pad_token", "bos_token", "eos_token")}
    configs = {
        "config.json": special | model.architecture.for_transformers(),
        **model.architecture.files(model.network),
    }
    files = {name: (json.dumps(config, indent=2) + "\n").encode() for name, config in configs.items()}
    return model.kept_files | model.tokenizer.files(token_types=model.architecture.takes_token_types) | files


def model_tensors(model: Model) -> dict[str, Tensor]:
    tensors = model.architecture.saved_tensors(model.network)
    return {name: tensor for name, tensor in tensors.items() if name not in model.lacking}


def _copy(tensor: Tensor, spare: list[Tensor]) -> Tensor:
    return (spare.pop() if spare else torch.empty(tensor.shape, dtype=tensor.dtype)).copy_(tensor.detach())


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    """safetensors hides the system's error in its own, and makes files that only their owner can read."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        if not (found := re.search(r"(?:os error|code:) (\d+)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)
