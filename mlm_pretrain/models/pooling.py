"""From the last hidden states to one vector a text, as the modules of a sentence-transformers model do it."""

import io
import json
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load
from torch import Tensor, nn

from mlm_pretrain.common import UserError, cause_of
from mlm_pretrain.text.sentence_modules import MODULES

# Each takes states [texts, longest, width], and a mask [texts, longest, 1] of the tokens that count.
_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: (states * mask * (mask.cumsum(1) == 1)).sum(1),
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp(min=1e-9),
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp(min=1e-9).sqrt(),
    "weightedmean": lambda states, mask: _MODES["mean"](states, mask * torch.ones_like(mask).cumsum(1)),
    "lasttoken": lambda states, mask: (states * mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))).sum(1),
}
_OLD_NAMES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "weightedmean": "weightedmean_tokens"}


class Pooling(nn.Module):
    """All the modules after the transformer, from the model's `files`. Their weights are never trained."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__()
        try:
            modules = [(one["type"].rpartition(".")[2], one["path"]) for one in json.loads(files[MODULES])]
            (first, _), (second, path), *later = modules
            if (first, second) != ("Transformer", "Pooling"):
                raise ValueError(f"they begin with {first} and {second}")
            config = json.loads(files[str(PurePosixPath(path, "config.json"))])
            self._modes, self._counts_prompt = (
                [_MODES[mode] for mode in _modes(config)],
                config.get("include_prompt", True),
            )
            self.later = nn.Sequential(*(_module(kind, PurePosixPath(path), files) for kind, path in later))
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise UserError(
                f"the modules in the model's {MODULES} cannot be used ({cause_of(error)}). Choose a model with a "
                "Transformer and a Pooling, and then only Dense and Normalize modules."
            ) from None
        self.requires_grad_(False)

    def forward(self, states: Tensor, real: Tensor, prompts: Tensor | int = 0) -> Tensor:
        """Padding is at the end, where `real` is 0. `prompts` says how many first tokens are each text's prompt."""
        mask = real.to(states.dtype)
        if not self._counts_prompt:
            mask = mask * (mask.cumsum(1) > prompts)
        return self.later(torch.cat([mode(states, mask[..., None]) for mode in self._modes], dim=1))


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


def _modes(config: dict[str, Any]) -> list[str]:
    stated = config.get("pooling_mode") or [
        one for one in _MODES if config.get(f"pooling_mode_{_OLD_NAMES.get(one, one)}")
    ]
    return [stated] if isinstance(stated, str) else stated or ["mean"]


def _module(kind: str, folder: PurePosixPath, files: Mapping[str, bytes]) -> nn.Module:
    if kind == "Normalize":
        return _Normalize()
    if kind != "Dense" or (config := json.loads(files[f"{folder}/config.json"])).get("use_residual"):
        raise ValueError(f"{folder} is unknown")
    data, linear = (
        files.get(f"{folder}/model.safetensors"),
        nn.utils.skip_init(nn.Linear, 1, 1, config.get("bias", True)),
    )
    weights = load(data) if data else torch.load(io.BytesIO(files[f"{folder}/pytorch_model.bin"]), "cpu")
    for name, tensor in weights.items():
        setattr(linear, name.removeprefix("linear."), nn.Parameter(tensor.float()))
    return nn.Sequential(linear, getattr(nn, config.get("activation_function", "Tanh").rpartition(".")[2])())
