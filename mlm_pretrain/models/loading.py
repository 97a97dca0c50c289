"""From what the user calls a model to a Model."""

import os
from dataclasses import replace
from pathlib import Path

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.common.files import user_path
from mlm_pretrain.common.hub import locate
from mlm_pretrain.config.families import as_size
from mlm_pretrain.config.recipes import dropout_for
from mlm_pretrain.config.train import TrainConfig
from mlm_pretrain.models import weights
from mlm_pretrain.models.architecture import CONFIG_FILES, Architecture, find_config, of_size, read_config
from mlm_pretrain.models.model import Model, build_network
from mlm_pretrain.text import objectives
from mlm_pretrain.text.tokenizer import Tokenizer

# It may list more tokens that end an answer than the tokenizer knows of.
_KEPT_FILES = ("generation_config.json",)


def start_model(config: TrainConfig) -> Model:
    """The model that a new run starts from. The same settings give the same weights."""
    if config.weights and config.from_scratch:
        raise UserError("--weights starts from a file's weights, and --from-scratch from new ones. Drop one of them.")
    dropout = dropout_for(config)
    path = None if as_size(config.model) else locate(config.model, CONFIG_FILES)
    architecture, tokenizer = _shape(config, path)
    objectives.require(config.objective, architecture.objective, config.model)
    if config.weights:
        return _with_weights(str(config.weights), config.weights, architecture, tokenizer, dropout, config.seed)
    if path and path.is_dir() and not config.from_scratch:
        folder = _fetch_weights(config.model, path)
        return _with_weights(config.model, folder, architecture, tokenizer, dropout, config.seed)

    # The default length cannot be told from no choice, so it never takes away positions that a config asks for.
    length = config.max_length
    if length == TrainConfig.max_length:
        length = max(length, architecture.max_position_embeddings - architecture.first_position)
    architecture = replace(architecture, pad_token_id=_pad_id(tokenizer))
    architecture = replace(architecture, max_position_embeddings=architecture.first_position + length)
    _check_vocabulary(config.model, architecture, tokenizer)
    return Model(build_network(architecture, dropout, config.seed), architecture, tokenizer, pretrained=False)


def load_model(name_or_path: str | os.PathLike[str], dropout: float | None = None) -> Model:
    """A model with its weights, from a hub name, a model folder or a run folder. It is in evaluation mode."""
    name = os.fspath(name_or_path)
    folder = locate(name, CONFIG_FILES)
    if folder.is_file():
        raise UserError(f"{name} is a file, but a model is a folder. Give the folder that holds its weights.")
    if Path(name).exists():
        name = str(folder)  # A live run's `latest` may move on.
    architecture = read_config(find_config(folder))
    model = _with_weights(name, _fetch_weights(name, folder), architecture, Tokenizer.load(name), dropout)
    model.network.eval()
    return model


def _shape(config: TrainConfig, path: Path | None) -> tuple[Architecture, Tokenizer]:
    """The architecture and tokenizer of a model folder or a config file, or with no `path`, of a size."""
    if path is None:
        if config.tokenizer is None:
            raise UserError(f"--model {config.model} is a size, which has no vocabulary of its own. Add --tokenizer.")
        tokenizer = Tokenizer.load(config.tokenizer, config.lowercase)
        size, family = as_size(config.model, config.objective)  # type: ignore[misc]
        architecture = replace(of_size(size, tokenizer.vocab_size, family), pad_token_id=_pad_id(tokenizer))
        return replace(architecture, max_position_embeddings=config.max_length), tokenizer
    if path.is_dir():
        architecture = read_config(find_config(path))
        tokenizer = Tokenizer.load(config.tokenizer or config.model, config.lowercase)
        if config.from_scratch and config.tokenizer:
            architecture = replace(architecture, vocab_size=tokenizer.vocab_size)
        return architecture, tokenizer
    try:
        tokenizer = Tokenizer.load(config.tokenizer or str(user_path(config.model).parent), config.lowercase)
    except UserError as error:
        if config.tokenizer:
            raise
        read_config(path, vocab_size=2**31)  # If this is no config at all, that is the thing to say.
        raise UserError(f"{config.model} has no usable tokenizer beside it. Add --tokenizer.") from error
    return read_config(path, tokenizer.vocab_size), tokenizer


def _pad_id(tokenizer: Tokenizer) -> int:
    return tokenizer.ids_by_role.get("pad_token", 0)  # Only a decoder's tokenizer has none, and a decoder needs none.


def _fetch_weights(name: str, folder: Path) -> Path:
    """Download a hub model's weights, in one format although it may have both."""
    for patterns in (weights.SAFETENSORS, weights.PICKLES):
        if not weights.weight_files(folder):
            folder = locate(name, (*patterns, *_KEPT_FILES))
    return folder


def _with_weights(
    name: str, path: Path, architecture: Architecture, tokenizer: Tokenizer, dropout: float | None, seed: int = 0
) -> Model:
    _check_vocabulary(name, architecture, tokenizer)
    tensors = weights.read_weights(path, architecture.family)
    if weights.has_own_decoder(tensors, architecture.family):
        architecture = replace(architecture, tie_word_embeddings=False)
    network = build_network(architecture, dropout, seed)
    weights.fill(network, tensors, architecture.family, name)
    kept = {file: (path / file).read_bytes() for file in _KEPT_FILES if (path / file).is_file()}
    return Model(network, architecture, tokenizer, pretrained=True, kept_files=kept)


def _check_vocabulary(name: str, architecture: Architecture, tokenizer: Tokenizer) -> None:
    architecture.objective.check(tokenizer)
    if tokenizer.vocab_size > architecture.vocab_size:
        raise UserError(
            f"{name} has a vocabulary of {architecture.vocab_size}, but the tokenizer has {tokenizer.vocab_size} "
            "tokens. Use the model's own tokenizer, or train a model of that vocabulary from scratch."
        )
