"""Two ways from texts to a frozen embedding model's vectors of length 1: sentence-transformers', and the tuned pass."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from mlm_pretrain.common import UserError, hub
from mlm_pretrain.models.configs import CONFIG_FILES, find_config, read_config
from mlm_pretrain.models.embedder import Embedder
from mlm_pretrain.models.forward_choice import choose_scoring_forward
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.text.crops import Role
from mlm_pretrain.text.model_kinds import MLM
from mlm_pretrain.text.sentence_modules import Usage, fetch

_TOLERANCE = 1e-3


class PaddedEncoder:
    """Takes any model, but nearly half of what it computes for short texts is padding."""

    def __init__(self, model: Any, prompt: str) -> None:
        self._model, self._prompt = model, prompt

    def move_to(self, device: torch.device) -> None:
        self._model.to(device)

    def encode(self, texts: list[str], dtype: torch.dtype) -> Tensor:
        options = {"prompt": self._prompt, "normalize_embeddings": True, "show_progress_bar": False}
        with torch.autocast(self._model.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return torch.from_numpy(self._model.encode(texts, batch_size=16, **options))


class PackedEncoder:
    def __init__(self, source: str) -> None:
        self._embedder = Embedder(load_model(source))
        self._embedder.model.network.requires_grad_(False)
        self.move_to(torch.device("cpu"))

    def move_to(self, device: torch.device) -> None:
        self._embedder.move_to(device)
        self._forward = choose_scoring_forward(self._embedder.model, device)

    def encode(self, texts: list[str], dtype: torch.dtype) -> Tensor:
        forward = self._forward.in_precision(dtype) if dtype == torch.bfloat16 else self._forward
        return self._embedder.embed(forward, self._embedder.examples(texts, Role.ANSWER))


def fastest_encoder(source: str, model: Any, sample: list[str]) -> PackedEncoder | PaddedEncoder:
    """The packed one, if it gives the vectors of `model`, which is sentence-transformers', for texts like `sample`."""
    folder = hub.locate(source, CONFIG_FILES)
    modules = fetch(source, folder)
    padded = PaddedEncoder(model, Usage.of(modules).prompt("document"))
    texts = [*sample[:4], " ".join(sample), f" A {model.tokenizer.unk_token} Café "]
    with suppress(UserError):
        shape = read_config(find_config(folder))
        if shape.kind == MLM and shape.tuned and modules:
            packed = PackedEncoder(source)
            found, exact = (encoder.encode(texts, torch.float32) for encoder in (packed, padded))
            if found.shape == exact.shape and (found - exact).norm(dim=1).max() < _TOLERANCE:
                return packed
    return padded
