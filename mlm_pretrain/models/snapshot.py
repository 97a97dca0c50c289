"""A model folder that both bert4torch and transformers load, held in memory where training does not touch it."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mlm_pretrain.models.model import Model
from mlm_pretrain.text.objectives import MLM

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
        spare = replacing.tensor_files if replacing else {}
        copies = {
            file: {name: _copy(tensor, spare.get(file, {}).get(name)) for name, tensor in tensors.items()}
            for file, tensors in {WEIGHTS: model_tensors(model), **(more or {})}.items()
        }
        return cls(replacing.plain_files if replacing else model_files(model), copies)

    @property
    def size(self) -> int:
        tensors = sum(tensor.nbytes for named in self.tensor_files.values() for tensor in named.values())
        return tensors + sum(map(len, self.plain_files.values()))

    def write(self, folder: Path) -> None:
        for name, data in self.plain_files.items():
            (folder / name).write_bytes(data)
        for name, tensors in self.tensor_files.items():
            _save(tensors, folder / name)


def model_files(model: Model) -> dict[str, bytes]:
    """Every file of the folder but model.safetensors."""
    ids = model.tokenizer.ids_by_role
    special = {f"{role}_id": ids.get(role) for role in ("pad_token", "bos_token", "eos_token")}
    # bert4torch knows the decoders' names, and has to transpose GPT-2's itself.
    mapping = {"mapping": _saved_names(model)} if model.objective is MLM else {}
    configs = {
        "config.json": special | model.architecture.for_transformers(),
        "bert4torch_config.json": model.architecture.for_bert4torch() | mapping,
    }
    files = {name: (json.dumps(config, indent=2) + "\n").encode() for name, config in configs.items()}
    return model.kept_files | model.tokenizer.files() | files


def model_tensors(model: Model) -> dict[str, Tensor]:
    """The live weights under transformers' names. Copy each before saving: an untied model lists one bias twice."""
    state = model.network.state_dict()
    return model.architecture.pack({saved: state[name] for name, saved in _saved_names(model).items()})


def _saved_names(model: Model) -> dict[str, str]:
    architecture = model.architecture
    names = architecture.weight_names(model.network)
    if architecture.tie_word_embeddings:
        names[f"{architecture.reference.output}.weight"] = architecture.embeddings
        if "mlmBias" in names:
            names["mlmDecoder.bias"] = names["mlmBias"]
    return names


def _copy(tensor: Tensor, spare: Tensor | None) -> Tensor:
    if spare is None or (spare.shape, spare.dtype) != (tensor.shape, tensor.dtype):
        spare = torch.empty(tensor.shape, dtype=tensor.dtype)
    return spare.copy_(tensor.detach())


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    """safetensors hides the system's error in its own, and makes files that only their owner can read."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        if not (found := re.search(r"(?:os error|code:) (\d+)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)
