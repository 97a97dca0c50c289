"""What sentence-transformers keeps beside a model: its pooling, its other modules and its length limit."""

import glob
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from mlm_pretrain.common import UserError, files, hub, log
from mlm_pretrain.config.families import as_size

MODULES = "modules.json"
_LIMITS = "sentence_*_config.json"  # Early releases name it after the family.
_PROMPTS = "config_sentence_transformers.json"
_SETTINGS = (MODULES, _LIMITS, _PROMPTS)
# These were trained with prompts that only their cards state.
_E5 = re.compile(r"intfloat/(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?")
_E5_PROMPTS = files.to_json({"prompts": {"query": "query: ", "document": "passage: "}})
_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
_TAKEN = ("..", "/", "trainer")  # A checkpoint has a folder of that name.


class Usage(NamedTuple):
    """How texts are given to the model."""

    limit: int | None  # in tokens
    lowercase: bool
    prompts: dict[str | None, str]  # None has the one for a text of no stated kind.

    @classmethod
    def of(cls, kept: Mapping[str, bytes]) -> Self:
        try:
            limits: dict[str, Any] = next(iter(_limits(kept).values()), {})
            stated = json.loads(kept.get(_PROMPTS, "{}"))
            prompts = {name: text for name, text in (stated.get("prompts") or {}).items() if text}
            prompts[None] = prompts.get(stated.get("default_prompt_name"), "")
            return cls(limits.get("max_seq_length"), bool(limits.get("do_lower_case")), prompts)
        except (ValueError, AttributeError) as error:
            raise UserError(f"the model's {_LIMITS} or {_PROMPTS} is damaged ({error}). Copy it again.") from None

    def prompt(self, kind: str | None) -> str:
        names = (kind, "passage", "corpus", None) if kind == "document" else (kind, None)
        return next(self.prompts[name] for name in names if name in self.prompts)

    def written(self, text: str, kind: str | None) -> str:
        return (self.prompt(kind) + text).lower() if self.lowercase else self.prompt(kind) + text


def is_embedding_model(name: str) -> bool:
    """Whatever is wrong with the name is left for loading the model to say."""
    with suppress(UserError):
        return not as_size(name) and (hub.locate(name, (MODULES, "config.json")) / MODULES).is_file()
    return False


def fetch(name: str, folder: Path) -> dict[str, bytes]:
    """Those files, by their paths in `folder`, which is where `name` was found. None for any other model."""
    if not folder.is_dir():
        return {}
    on_hub = not files.user_path(name).exists()
    if on_hub:
        folder = hub.locate(name, (*_SETTINGS, "config.json"))
    if not (folder / MODULES).is_file():
        return {}
    modules = _folders(folder / MODULES)
    for endings in ((".json", ".txt", ".safetensors"), (".bin",)) if on_hub else ():
        if lacking := [module for module in modules if not (folder / module / _SAFETENSORS).exists()]:
            hub.locate(name, [MODULES, *(f"{glob.escape(module)}/*{end}" for module in lacking for end in endings)])
    paths = [path for pattern in _SETTINGS for path in folder.glob(pattern)]
    paths += [path for module in modules for path in (folder / module).rglob("*") if _is_needed(path)]
    unstated = {_PROMPTS: _E5_PROMPTS} if on_hub and _E5.fullmatch(hub.split(name)[0]) else {}
    return unstated | {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)}


def mean_pooling(width: int, tokens: int) -> dict[str, bytes]:
    """The files of a model whose vector is the mean of its tokens', at a length of 1."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(paths.items())
    ]
    return {
        MODULES: files.to_json(modules),
        "sentence_bert_config.json": files.to_json({"max_seq_length": tokens}),
        "1_Pooling/config.json": files.to_json({"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}),
    }


def with_limit(kept: Mapping[str, bytes], tokens: int) -> dict[str, bytes]:
    """The files that state the length limit, with a new one."""
    stated = {name: settings for name, settings in _limits(kept).items() if "max_seq_length" in settings}
    return {name: files.to_json(settings | {"max_seq_length": tokens}) for name, settings in stated.items()}


def _limits(kept: Mapping[str, bytes]) -> dict[str, Any]:
    return {name: json.loads(data) for name, data in kept.items() if PurePosixPath(name).match(_LIMITS)}


def _folders(listing: Path) -> list[str]:
    try:
        modules = [(PurePosixPath(one["path"]), str(one["type"])) for one in json.loads(listing.read_bytes())]
    except (ValueError, KeyError, TypeError) as error:
        log.warning("%s is not a list of sentence-transformers' modules (%r), so none is kept", listing, error)
        return []
    for path, kind in modules:
        if not set(path.parts).isdisjoint(_TAKEN):
            raise UserError(f"{listing} has a module in {path}. Move it to a folder such as 1_Pooling in the model's.")
        if not kind.startswith("sentence_transformers."):
            log.warning("%s names %s, whose code is not kept. Copy it into what you export.", listing, kind)
    return [str(path) for path, _ in modules if path.parts]


def _is_needed(path: Path) -> bool:
    return path.is_file() and not (path.name == _PICKLE and path.with_name(_SAFETENSORS).exists())
