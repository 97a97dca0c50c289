"""Write a model folder with more words or positions, once it is sure to compute what the old one did."""

import json
from dataclasses import replace

import numpy as np
import torch

from mlm_pretrain.common import UserError, counted, files, log
from mlm_pretrain.config.commands import Extend
from mlm_pretrain.extending import tables
from mlm_pretrain.extending.corpus import FEWEST, Corpus
from mlm_pretrain.extending.vocabulary import Extension, with_words
from mlm_pretrain.formats.word_lists import read_words
from mlm_pretrain.models.export import require_free, staged
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.snapshot import WEIGHTS, Snapshot, model_files, model_tensors
from mlm_pretrain.text import sentence_modules
from mlm_pretrain.text.records import Record
from mlm_pretrain.text.tokenizer import Tokenizer

WORDS = "new_words.txt"
_CHOSEN = 1000
_CHECKED_LENGTH = 512


def extend(settings: Extend) -> list[str]:
    """Return what to tell the user."""
    require_free(target := settings.to.resolve(), "--to")
    listed = [*read_words(settings.words, "--words", settings.encoding)] if settings.words else []
    old = load_model(settings.model)
    length = settings.positions or old.max_length
    if length < old.max_length:
        raise UserError(
            f"{settings.model} has {old.max_length:,} positions already. Give --positions more, or train on shorter "
            "records with --max-length."
        )
    corpus = Corpus(settings.corpus, old) if settings.corpus else None
    most = settings.choose or (0 if listed else _CHOSEN)
    chosen = corpus.costliest(most, besides=listed) if corpus and most else []
    extension = with_words(old.tokenizer, listed + chosen)
    if not extension.words and length == old.max_length:
        raise UserError(f"there is nothing to add: {_why_nothing(settings, most)}.")

    new = _described(old, extension, length)
    said = [_about_words(old, new, extension, listed + chosen)] if settings.words or corpus else []
    if corpus and extension.words:
        saved = corpus.tokens - (tokens := corpus.tokens_under(new))
        share = f"{saved:,} ({saved / max(1, corpus.tokens):.1%})"
        said.append(f"That saves {share} of the tokens of {settings.corpus}: {tokens:,}, not {corpus.tokens:,}.")
    if length > old.max_length:
        said.append(f"It has {length:,} positions, not {old.max_length:,}. Train them with --max-length {length}.")
    with staged(target, "--to") as staging:
        _snapshot(old, new, extension).write(staging)
        _require_same_logits(old, load_model(staging), settings.model)
    return [*said, f"Wrote {settings.to}. Make new shards with it, and continue pretraining from it."]


def _described(old: Model, extension: Extension, length: int) -> Model:
    """The new model, but for its network."""
    settings = json.loads(old.tokenizer.files()["tokenizer_config.json"])
    settings |= {"model_max_length": length} if length > old.max_length else {}
    tokenizer = Tokenizer(extension.backend, settings)
    architecture = replace(
        old.architecture,
        vocab_size=max(old.vocab_size, tokenizer.vocab_size),
        max_position_embeddings=old.architecture.first_position + length,
    )
    kept = old.kept_files | (sentence_modules.with_limit(old.kept_files, length) if length > old.max_length else {})
    return replace(old, architecture=architecture, tokenizer=tokenizer, kept_files=kept)


def _snapshot(old: Model, new: Model, extension: Extension) -> Snapshot:
    plain, tensors = model_files(new), model_tensors(old)
    if extension.words:
        tensors = tables.with_tokens(old, tensors, extension.pieces)
        plain[WORDS] = "".join(f"{word}\n" for word in extension.words).encode()
    if new.max_length > old.max_length:
        tensors = tables.with_positions(old, tensors, new.max_length)
        config = json.loads(plain["config.json"])
        if config.get("max_relative_positions", 1) < 1:  # DeBERTa's distances would be scaled to the new length.
            plain["config.json"] = files.to_json(config | {"max_relative_positions": old.max_length})
    apart = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    return Snapshot(plain, {WEIGHTS: apart})


@torch.no_grad()
def _require_same_logits(old: Model, new: Model, name: str) -> None:
    tokens, length = old.tokenizer.vocab_size, min(old.max_length, _CHECKED_LENGTH)
    ids = np.random.default_rng(0).integers(1, tokens, length)
    record = Record(ids, ids * np.isin(np.arange(length), (0, length // 2, length - 1)))
    before, after = (one.architecture.reference(one.network)(one.batch([record]))[:, :tokens] for one in (old, new))
    if not torch.allclose(before, after, rtol=1e-3, atol=1e-3):
        raise UserError(
            f"{name} cannot be extended: its logits on old text would change, or are not finite. Nothing was written."
        )


def _about_words(old: Model, new: Model, extension: Extension, wanted: list[str]) -> str:
    added = {word.lower() for word in extension.words}
    if left := [word for word in wanted if word.lower() not in added]:
        shown = ", ".join(left[:10]) + ", ..." * (len(left) > 10)
        log.info("left out %s that the tokenizer has already: %s", counted(len(left), "word"), shown)
    sizes = f"{new.tokenizer.vocab_size:,} tokens, not {old.tokenizer.vocab_size:,}"
    shown = ", ".join(extension.words[:5]) + f" and the others in {WORDS}" * (len(extension.words) > 5)
    return f"Added {counted(len(extension.words), 'word')}: {shown}. It has {sizes}." if added else "Added no words."


def _why_nothing(settings: Extend, most: int) -> str:
    reasons = [f"the tokenizer has every word of {settings.words}"] if settings.words else []
    reasons += (
        [f"no word of several tokens occurs {FEWEST} times in {settings.corpus}"] if settings.corpus and most else []
    )
    reasons += [f"the model has {settings.positions:,} positions"] if settings.positions else []
    return ", and ".join(reasons)
