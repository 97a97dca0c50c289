"""Load the producer's tokenizer, after training it if that is asked for, and find the objective that it is for."""

import json
import random
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError, files, hub, log, user_path
from mlm_pretrain.config.families import as_size
from mlm_pretrain.config.produce import TokenizerSettings
from mlm_pretrain.formats.documents import Cursor
from mlm_pretrain.formats.problems import Unreadable
from mlm_pretrain.text.model_kinds import BY_MODEL_TYPE, KINDS, MLM, ModelKind
from mlm_pretrain.text.tokenizer import Tokenizer
from mlm_pretrain.text.vocabulary import train_tokenizer
from producer.cleaning.holdout_file import is_held_out
from producer.records.max_length import longest_record
from producer.sources.contents import Contents
from producer.sources.inputs import Source
from producer.sources.rejections import Rejections

SAMPLE = 50_000_000  # characters
_CONFIGS = ("config.json", "bert_config.json", "bert4torch_config.json")


def fit_to_model(settings: TokenizerSettings, texts: Iterable[str]) -> tuple[Tokenizer, ModelKind, int | None]:
    """The tokenizer, the objective, and the longest record that the model takes, if that is known."""
    name = settings.tokenizer or settings.model or ""
    if settings.train_tokenizer:
        folder = user_path(name).resolve()
        if (folder / "tokenizer.json").is_file():
            log.info("%s has a tokenizer already, so none is trained. Delete the folder to train a new one.", folder)
        else:
            _train(folder, settings.train_tokenizer, settings.lowercase is True, texts)
    elif not settings.tokenizer and as_size(name):
        raise UserError(f"the model {name!r} is a size, and has no tokenizer of its own. Give --tokenizer.")
    tokenizer = Tokenizer.load(name, settings.lowercase)
    if settings.lowercase is True:
        tokenizer.warn_if_cased()
    config = _config_of_model(settings, tokenizer)
    of_model = BY_MODEL_TYPE.get(str(config.get("model_type")), MLM)
    objective = KINDS[settings.objective] if settings.objective else of_model
    objective.check(tokenizer)
    return tokenizer, objective, longest_record(config)


def _config_of_model(settings: TokenizerSettings, tokenizer: Tokenizer) -> dict[str, Any]:
    """The config that the trainer would find: that of --model, or else of the model that has the tokenizer."""
    if settings.model and (size := as_size(settings.model)):
        return {"model_type": size[1]}
    with suppress(UserError, OSError, ValueError, TypeError):  # There need not be any model.
        named = settings.tokenizer and settings.model
        if path := hub.locate(named, _CONFIGS) if named else tokenizer.folder:
            for file in filter(Path.is_file, (path, *(path / name for name in _CONFIGS))):
                return dict(json.loads(file.read_bytes()))
    return {}


def _train(folder: Path, size: int, lowercase: bool, texts: Iterable[str]) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is in use. Give --tokenizer a new or empty folder for the tokenizer to train.")
    log.info("training a tokenizer of %s tokens", f"{size:,}")
    tokenizer = train_tokenizer(texts, size, lowercase)
    aside = folder.with_name(f".{folder.name}.{secrets.token_hex(3)}")
    files.make_folder(aside)
    try:
        for name, data in tokenizer.files().items():
            files.write(aside / name, data)
        files.rename(aside, folder)
    except OSError:
        if not (folder / "tokenizer.json").is_file():  # If it is, another producer of this corpus was first.
            raise
    finally:
        files.remove(aside)
    log.info("saved a tokenizer of %s tokens in %s", f"{tokenizer.vocab_size:,}", folder)


def sample(sources: Sequence[Source], seed: int, held_out: float, stop: threading.Event) -> Iterator[str]:
    """Text to train a tokenizer on. Nothing is read unless one is trained."""
    rejections = Rejections(gives_advice=False)  # The first pass gives the advice.
    if not (texts := [text for source in sources for text in _sample(source, seed, held_out, rejections, stop)]):
        raise rejections.no_text()
    yield from texts


def _sample(source: Source, seed: int, held_out: float, rejections: Rejections, stop: threading.Event) -> Iterator[str]:
    """The start of each file, up to its share by size, with nothing that goes to a held-out file."""
    sizes = {path: signature.size for path, signature in source.files().items()} | dict.fromkeys(source.pipes, SAMPLE)
    paths, total, allowance = list(sizes), max(1, sum(sizes.values())), 0.0
    random.Random(seed).shuffle(paths)
    for path in paths:
        allowance += SAMPLE * source.weight * sizes[path] / total
        if allowance <= 0:
            continue
        try:
            for section, _ in Contents(source, stop).read(path, source.reading, Cursor(), rejections.of_lines(path)):
                if not is_held_out(section.text, held_out):
                    yield section.body
                    if (allowance := allowance - len(section.body)) <= 0:
                        break
        except (Unreadable, OSError) as error:
            rejections.file(path, error)
