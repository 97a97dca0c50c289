"""From what the user calls a model to a Model."""

from dataclasses import replace
from pathlib import Path

from mlm_pretrain.config.recipes import dropout_for
from mlm_pretrain.config.train import TrainConfig
from mlm_pretrain.errors import UserError
from mlm_pretrain.hub import locate
from mlm_pretrain.models import weights
from mlm_pretrain.models.architecture import CONFIG_FILES, SIZES, Architecture, find_config, of_size, read_config
from mlm_pretrain.models.model import Model, build_network
from mlm_pretrain.text.tokenizer import Tokenizer


def start_model(config: TrainConfig) -> Model:
    """The model that a new run starts from. The same settings give the same weights."""
    if config.model in SIZES:
        return _from_size(config)
    path = locate(config.model, CONFIG_FILES)
    if path.is_file() or config.from_scratch:
        return _from_config(config, path)
    return _pretrained(config.model, path, config.tokenizer, config.lowercase, dropout_for(config), config.seed)


def load_model(name_or_path: str, dropout: float | None = None) -> Model:
    """A model with its weights, from a hub name, a model folder or a run folder. It is in evaluation mode."""
    folder = locate(name_or_path, CONFIG_FILES)
    if folder.is_file():
        raise UserError(f"{name_or_path} is a file, but a model is a folder. Give the folder that holds its weights.")
    # A live run's `latest` may move on, so the folder stands in for a local name from here.
    model = _pretrained(str(folder) if Path(name_or_path).exists() else name_or_path, folder, dropout=dropout)
    model.network.eval()
    return model


def _from_size(config: TrainConfig) -> Model:
    if config.tokenizer is None:
        raise UserError(f"--model {config.model} is a size, which has no vocabulary of its own. Add --tokenizer.")
    tokenizer = Tokenizer.load(config.tokenizer, config.lowercase)
    return _new(config, of_size(config.model, tokenizer.vocab_size), tokenizer)


def _from_config(config: TrainConfig, path: Path) -> Model:
    """New weights in the shape of a config file, or of the model whose folder `path` is."""
    if path.is_dir():
        architecture = read_config(find_config(path))
        tokenizer = Tokenizer.load(config.tokenizer or config.model, config.lowercase)
        if config.tokenizer:
            architecture = replace(architecture, vocab_size=tokenizer.vocab_size)
        return _new(config, architecture, tokenizer)
    try:
        tokenizer = Tokenizer.load(config.tokenizer or str(Path(config.model).expanduser().parent), config.lowercase)
    except UserError as error:
        if config.tokenizer:
            raise
        read_config(path, vocab_size=2**31)  # If this is no config at all, that is the thing to say.
        raise UserError(f"{config.model} has no usable tokenizer beside it. Add --tokenizer.") from error
    return _new(config, read_config(path, tokenizer.vocab_size), tokenizer)


def _new(config: TrainConfig, architecture: Architecture, tokenizer: Tokenizer) -> Model:
    # The default length cannot be told from no choice, so it never takes positions away that a config asks for.
    length, stated = config.max_length, architecture.max_position_embeddings - architecture.first_position
    if length == TrainConfig.max_length:
        length = max(length, stated)
    architecture = replace(architecture, pad_token_id=tokenizer.pad_id)
    architecture = replace(architecture, max_position_embeddings=architecture.first_position + length)
    _check_vocabulary(config.model, architecture, tokenizer)
    network = build_network(architecture, dropout_for(config), config.seed)
    return Model(network, architecture, tokenizer, pretrained=False)


def _pretrained(
    name: str,
    folder: Path,
    tokenizer_name: str | None = None,
    lowercase: bool | None = None,
    dropout: float | None = None,
    seed: int = 0,
) -> Model:
    architecture = read_config(find_config(folder))
    family = architecture.family
    # Only now that the architecture is known to be supported, and in one format, since a hub model often has both.
    for patterns in (weights.SAFETENSORS, weights.PICKLES):
        if not weights.weight_files(folder):
            folder = locate(name, patterns)
    tensors = weights.read_weights(folder, family)
    if weights.has_own_decoder(tensors, family):
        architecture = replace(architecture, tie_word_embeddings=False)

    tokenizer = Tokenizer.load(tokenizer_name or name, lowercase)
    _check_vocabulary(name, architecture, tokenizer)
    network = build_network(architecture, dropout, seed)
    weights.fill(network, tensors, family, name)
    return Model(network, architecture, tokenizer, pretrained=True)


def _check_vocabulary(name: str, architecture: Architecture, tokenizer: Tokenizer) -> None:
    if tokenizer.vocab_size > architecture.vocab_size:
        raise UserError(
            f"{name} has a vocabulary of {architecture.vocab_size}, but the tokenizer has {tokenizer.vocab_size} "
            "tokens. Use the model's own tokenizer, or train a model of that vocabulary from scratch."
        )
