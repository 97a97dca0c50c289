"""From what the user calls a model to a Model."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError, hub, user_path
from mlm_pretrain.config.families import as_size
from mlm_pretrain.config.fields import fields_of
from mlm_pretrain.config.train import ModelSettings
from mlm_pretrain.models import weights
from mlm_pretrain.models.adapter import Adapted
from mlm_pretrain.models.architecture import Architecture
from mlm_pretrain.models.configs import CONFIG_FILES, find_config, of_size, read_config
from mlm_pretrain.models.model import Model, build_network, seeded
from mlm_pretrain.text import model_kinds, sentence_modules
from mlm_pretrain.text.tokenizer import Tokenizer

# It may list more tokens that end an answer than the tokenizer knows of.
_KEPT_FILES = ("generation_config.json",)


def start_model(settings: ModelSettings, dropout: float | None = None, seed: int = 0) -> Model:
    """The model that a new run starts from. The same arguments give the same weights."""
    if settings.weights and settings.from_scratch:
        raise UserError("--weights starts from a file's weights, and --from-scratch from new ones. Drop one of them.")
    name, path = settings.model, None
    if size := as_size(name, settings.objective):
        architecture, tokenizer = _shape_of_size(settings, *size)
    else:
        architecture, tokenizer = _shape_in(settings, path := hub.locate(name, CONFIG_FILES))
    model_kinds.require(settings.objective, architecture.kind, name)
    if settings.weights:
        return _with_weights(str(settings.weights), settings.weights, architecture, tokenizer, dropout, seed)
    if path and path.is_dir() and not settings.from_scratch:
        return _with_weights(name, _fetch_weights(name, path), architecture, tokenizer, dropout, seed)

    architecture = replace(architecture, pad_token_id=_pad_id(tokenizer))
    # The default length cannot be told from no choice, so it never takes away positions that a config asks for.
    length = settings.max_length
    if length == ModelSettings.max_length:
        length = max(length, architecture.max_position_embeddings - architecture.first_position)
    architecture = replace(architecture, max_position_embeddings=architecture.first_position + length)
    _check_vocabulary(name, architecture, tokenizer)
    return Model(build_network(architecture, dropout, seed), architecture, tokenizer, pretrained=False)


def start_again(stored: Mapping[str, Any]) -> Model:
    """The model that a run with these settings started from: the hub's files as they were, local ones as they are."""
    pinned = {name: f"{hub.split(stored[name])[0]}@{commit}" for name, commit in stored.get("revisions", {}).items()}
    values: dict[str, Any] = {**stored, **pinned}
    settings = ModelSettings(**{name: values[name] for name in fields_of(ModelSettings) if name in values})
    return start_model(settings, seed=stored["seed"])


def load_model(name_or_path: str | os.PathLike[str], dropout: float | None = None) -> Model:
    """A model with its weights, from a hub name, a model folder or a run folder. It is in evaluation mode."""
    name = os.fspath(name_or_path)
    folder = hub.locate(name, CONFIG_FILES)
    if folder.is_file():
        raise UserError(f"{name} is a file, but a model is a folder. Give the folder that holds its weights.")
    if Path(name).exists():
        name = str(folder)  # A live run's `latest` may move on.
    architecture = read_config(find_config(folder))
    model = _with_weights(name, _fetch_weights(name, folder), architecture, Tokenizer.load(name), dropout)
    model.network.eval()
    return model


def _shape_of_size(settings: ModelSettings, size: str, model_type: str) -> tuple[Architecture, Tokenizer]:
    if settings.tokenizer is None:
        raise UserError(f"--model {settings.model} is a size, which has no vocabulary of its own. Add --tokenizer.")
    tokenizer = Tokenizer.load(settings.tokenizer, settings.lowercase)
    shape = of_size(size, tokenizer.vocab_size, model_type)
    return replace(shape, pad_token_id=_pad_id(tokenizer), max_position_embeddings=settings.max_length), tokenizer


def _shape_in(settings: ModelSettings, path: Path) -> tuple[Architecture, Tokenizer]:
    """The architecture and the tokenizer of a model folder or a config file."""
    if path.is_dir():
        architecture = read_config(find_config(path))
        tokenizer = Tokenizer.load(settings.tokenizer or settings.model, settings.lowercase)
        if settings.from_scratch and settings.tokenizer:
            architecture = replace(architecture, vocab_size=tokenizer.vocab_size)
        return architecture, tokenizer
    try:
        tokenizer = Tokenizer.load(settings.tokenizer or str(user_path(settings.model).parent), settings.lowercase)
    except UserError as error:
        if settings.tokenizer:
            raise
        read_config(path, vocab_size=2**31)  # If this is no config at all, that is the thing to say.
        raise UserError(f"{settings.model} has no usable tokenizer beside it. Add --tokenizer. {error}") from error
    return read_config(path, tokenizer.vocab_size), tokenizer


def _pad_id(tokenizer: Tokenizer) -> int:
    return tokenizer.ids_by_role.get("pad_token", 0)  # Only a decoder's tokenizer has none, and a decoder needs none.


def _fetch_weights(name: str, folder: Path) -> Path:
    """Download a hub model's weights, in one format although it may have both."""
    for patterns in (weights.SAFETENSORS, weights.PICKLES):
        if not weights.are_complete(folder):
            folder = hub.locate(name, (*patterns, *_KEPT_FILES))
    return folder


def _with_weights(
    name: str, path: Path, architecture: Architecture, tokenizer: Tokenizer, dropout: float | None, seed: int = 0
) -> Model:
    _check_vocabulary(name, architecture, tokenizer)
    tensors = weights.read_weights(path, architecture)
    if isinstance(architecture, Adapted):
        with seeded(seed):
            architecture, network, lacking = architecture.load(tensors, dropout, name)
    else:
        if weights.has_own_decoder(tensors, architecture):
            architecture = replace(architecture, tie_word_embeddings=False)
        network = build_network(architecture, dropout, seed)
        lacking = weights.fill(network, tensors, architecture, name)
    kept = {file: (path / file).read_bytes() for file in _KEPT_FILES if (path / file).is_file()}
    kept |= sentence_modules.fetch(name, path)
    model = Model(network, architecture, tokenizer, pretrained=True, kept_files=kept, lacking=lacking)
    if sentence_modules.MODULES not in kept:
        model.take_new_head(name)
    return model


def _check_vocabulary(name: str, architecture: Architecture, tokenizer: Tokenizer) -> None:
    architecture.kind.check(tokenizer)
    weights.check_embeddings(name, architecture.vocab_size, tokenizer)
