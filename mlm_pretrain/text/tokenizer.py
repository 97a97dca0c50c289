"""A tokenizer and the roles of its special tokens, saved so that transformers reads the same."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from mlm_pretrain.common import UserError, log
from mlm_pretrain.config.fields import Lowercase
from mlm_pretrain.text import tokenizer_files
from mlm_pretrain.text.auto_tokenizer import BERT_OPTIONS, GENERIC, wordpiece

__all__ = ["Tokenizer", "wordpiece"]

_USUAL_NAMES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>", "<|endoftext|>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
    "bos_token": ("[CLS]", "<s>", "<|endoftext|>"),  # Last, since RoBERTa has it too, as an unused leftover.
    "eos_token": ("[SEP]", "</s>", "<|endoftext|>"),
}
_FOR_MASKING = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
_KEPT_SETTINGS = ("model_max_length", "chat_template", "split_special_tokens")
_SPACE_IN_CHINESE = re.compile("(?<={0}) | (?={0})".format("[\u3001-\u9fff\uff00-\uffef]"))  # as BERT decodes it
_EXTRA_TOKENS = ("additional_special_tokens", "extra_special_tokens")


class Tokenizer:
    """A `tokenizers.Tokenizer`, and the roles of its special tokens.

    `settings` are those of a `tokenizer_config.json`. `lowercase` overrides what the backend says.
    A causal model's tokenizer may have no special token but the one that ends a text. Asking it for the id of
    another raises UserError.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        settings: Mapping[str, Any] | None = None,
        lowercase: Lowercase = None,
        name: str = "the tokenizer",
        folder: Path | None = None,
    ) -> None:
        self.backend, self.name, self.folder, self._settings = backend, name, folder, dict(settings or {})
        backend.no_padding()
        backend.no_truncation()
        self._roles = {role: token for role in _USUAL_NAMES if (token := self._token_for(role))}
        if "eos_token" not in self._roles:
            self.require_masking()
            self._roles["eos_token"] = self._roles["sep_token"]
        added = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        # As in RoBERTa, `<mask>` stands for a word together with the space before it.
        missing = [token for token in dict.fromkeys(self._roles.values()) if token not in added]
        backend.add_special_tokens([AddedToken(t, lstrip=t == "<mask>", normalized=False) for t in missing])
        self.ids_by_role = {role: self._id_for(role) for role in self._roles}
        self.eos_id, self.unk_id = self.ids_by_role["eos_token"], self.ids_by_role.get("unk_token")
        self.special_ids = frozenset(n for n, token in backend.get_added_tokens_decoder().items() if token.special)
        if lowercase == "auto":
            lowercase = None if self.has_capitals else True
        if lowercase is not None and lowercase != self.lowercase:
            _set_lowercase(backend, lowercase)

    @classmethod
    def load(cls, name_or_path: str, lowercase: Lowercase = None) -> "Tokenizer":
        """Load from a hub name, a model or run folder, or a `tokenizer.json` or `vocab.txt` file."""
        stored = tokenizer_files.read(name := str(name_or_path))
        for remark in stored.remarks:
            _warn_once(f"{name}: {remark}")
        return cls(tokenizers.Tokenizer.from_str(stored.backend), stored.settings, lowercase, name, stored.folder)

    @property
    def pad_id(self) -> int:
        return self._id_for("pad_token")

    @property
    def cls_id(self) -> int:
        return self._id_for("cls_token")

    @property
    def sep_id(self) -> int:
        return self._id_for("sep_token")

    @property
    def mask_id(self) -> int:
        return self._id_for("mask_token")

    @property
    def mask_token(self) -> str:
        return str(self.backend.id_to_token(self.mask_id))

    def require_masking(self) -> None:
        for role in _FOR_MASKING:
            self._id_for(role)

    @property
    def lowercase(self) -> bool:
        normalizer = self.backend.normalizer
        return normalizer is not None and "A" not in normalizer.normalize_str("A")

    @functools.cached_property
    def vocab_size(self) -> int:
        """Blank lines at the end of a `vocab.txt` do not count: no text has their ids."""
        blank = " \t" if isinstance(self.backend.model, models.WordPiece) else ""
        return int(max(number for token, number in self.backend.get_vocab().items() if token.strip(blank))) + 1

    @functools.cached_property
    def has_capitals(self) -> bool:
        pieces = (token.lstrip("#▁") for token in self.backend.get_vocab(with_added_tokens=False))
        return any(piece.isalpha() and piece != piece.lower() for piece in pieces)

    def warn_if_cased(self) -> None:
        """For a program that was told to lowercase."""
        if self.has_capitals:
            log.warning(
                "text is lowercased, but the vocabulary has capitals, which the model will then never see. "
                'Unless you mean that, start anew with lowercase = "auto", or without --lowercase.'
            )

    def added_beyond(self, size: int) -> list[str]:
        """The tokens that a model with `size` embeddings lacks, if all of them were added to the vocabulary."""
        added = self.backend.get_added_tokens_decoder()
        beyond = sorted(number for token, number in self.backend.get_vocab().items() if token and number >= size)
        return [added[number].content for number in beyond] if added.keys() >= set(beyond) else []

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the token-to-id map. Ids mean the same under tokenizers that share it."""
        vocabulary = self.backend.get_vocab()
        pairs = [(token, vocabulary[token]) for token in sorted(vocabulary)]
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:32]

    @functools.cached_property
    def plain(self) -> tokenizers.Tokenizer:
        """A backend for corpora: `[MASK]` or `</s>` in a text stays text, and no special tokens are added.

        A special token without such a role, like a user's `[URL]`, is found.
        """
        plain = tokenizers.Tokenizer(self.backend.model)
        plain.normalizer, plain.pre_tokenizer = self.backend.normalizer, self.backend.pre_tokenizer
        added = self.backend.get_added_tokens_decoder()
        as_text = self.special_ids if self._settings.get("split_special_tokens") else {*self.ids_by_role.values()}
        if added.keys() - as_text:
            plain.add_tokens([_copy(added[number], special=number in as_text) for number in sorted(added)])
        plain.encode_special_tokens = True
        # That setting is not enough for a SentencePiece model, which has them among its own pieces and finds them.
        special = {added[number].content: number for number in as_text}
        if any(number in plain.encode(token).ids for token, number in special.items() if number != self.unk_id):
            plain.model = _without(plain.model, special)
        return plain

    def encode_masked(self, text: str) -> list[int]:
        """The ids of a text to fill in, between the start and end tokens. Here the mask token is special."""
        return [self.cls_id, *self.backend.encode(text, add_special_tokens=False).ids, self.sep_id]

    def decode(self, ids: Iterable[int]) -> str:
        """The text as well as its ids tell it, for a model with another tokenizer."""
        return _SPACE_IN_CHINESE.sub("", self.backend.decode([*map(int, ids)])).strip()

    @property
    def max_length(self) -> int | None:
        stated = self._settings.get("model_max_length")
        return int(stated) if stated else None

    def files(self, *, token_types: bool = True) -> dict[str, bytes]:
        """The tokenizer's part of a model folder, by file name. `token_types` is whether the model takes any."""
        # BERT has no tokens to begin and end a text, and Llama none to classify and separate. Only we pair them up.
        borrowed = ["bos_token", "eos_token"] if self.is_standard_bert else []
        borrowed += [] if "mask_token" in self._roles else ["cls_token", "sep_token"]
        settings: dict[str, Any] = {
            **{role: token for role, token in self._roles.items() if role not in borrowed or self._settings.get(role)},
            **{key: self._settings[key] for key in (*_KEPT_SETTINGS, *_EXTRA_TOKENS) if self._settings.get(key)},
            "do_lower_case": self.lowercase,
            **self._class_settings(token_types),
        }
        files = {"tokenizer.json": self.backend.to_str().encode()}
        settings[tokenizer_files.DIGEST] = tokenizer_files.digest(files, settings)
        files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
        if isinstance(self.backend.model, models.WordPiece):
            tokens = (self.backend.id_to_token(number) or f"[absent{number}]" for number in range(self.vocab_size))
            files["vocab.txt"] = "".join(f"{token}\n" for token in tokens).encode()
        return files

    def _class_settings(self, token_types: bool) -> dict[str, Any]:
        """A named class rebuilds the pipeline from its settings, so it serves only where that gives this one."""
        name, model = self._settings.get("tokenizer_class", GENERIC), self.backend.model
        if (
            self.is_standard_bert
            and self.backend.normalizer.clean_text
            and (model.continuing_subword_prefix, model.max_input_chars_per_word) == ("##", 100)
            and not isinstance(self.backend.decoder, decoders.Sequence)
        ):
            options = {key: getattr(self.backend.normalizer, attribute) for key, attribute in BERT_OPTIONS.items()}
            inputs = {} if token_types else {"model_input_names": ["input_ids", "attention_mask"]}
            return {"tokenizer_class": "BertTokenizer" if name == GENERIC else name, **options, **inputs}
        types = ["token_type_ids"] * (token_types and "token_type_ids" in self._settings.get("model_input_names", ()))
        settings = {"tokenizer_class": GENERIC, "model_input_names": ["input_ids", *types, "attention_mask"]}
        # transformers 4 sets a lone ByteLevel's option to this one, or else to false.
        spaced = getattr(self.backend.pre_tokenizer, "add_prefix_space", False)
        return settings | ({"add_prefix_space": True} if spaced else {})

    @property
    def is_standard_bert(self) -> bool:
        return (
            isinstance(self.backend.model, models.WordPiece)
            and isinstance(self.backend.normalizer, normalizers.BertNormalizer)
            and isinstance(self.backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        )

    def _names_for(self, role: str) -> list[str]:
        """What the token may be called, with the likeliest first."""
        return list(dict.fromkeys(filter(None, [self._settings.get(role), *_USUAL_NAMES[role]])))

    def _token_for(self, role: str) -> str | None:
        return next((name for name in self._names_for(role) if self.backend.token_to_id(name) is not None), None)

    def _id_for(self, role: str) -> int:
        if role not in self._roles:
            causal = "pass --objective causal" if "eos_token" in self._roles else "one with an eos_token, if causal"
            names = " or ".join(self._names_for(role))
            raise UserError(
                f"{self.name} has no {role.replace('_', ' ')} ({names}), which "
                f"a masked language model needs. Give --tokenizer one of the BERT, RoBERTa or XLM-R kind, or {causal}."
            )
        return cast(int, self.backend.token_to_id(self._roles[role]))


@functools.cache
def _warn_once(remark: str) -> None:
    log.warning("%s", remark)


def _copy(token: AddedToken, *, special: bool) -> AddedToken:
    options = {key: getattr(token, key) for key in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(token.content, special=special, **options)


def _without(model: models.Model, tokens: Mapping[str, int]) -> models.Model:
    """A copy of `model` in which these tokens have spellings that no text has, and keep their ids."""
    hidden = {token: f"\0\U0010ffff{number}\0" for token, number in tokens.items()}
    description = json.loads(tokenizers.Tokenizer(model).to_str())
    values = description["model"]
    if isinstance(values["vocab"], list):
        values["vocab"] = [[hidden.get(token, token), score] for token, score in values["vocab"]]
    else:
        values["vocab"] = {hidden.get(token, token): number for token, number in values["vocab"].items()}
    if values.get("unk_token") in hidden:
        values["unk_token"] = hidden[values["unk_token"]]
    if "merges" in values:
        values["merges"] = [pair for pair in values["merges"] if hidden.keys().isdisjoint([*pair, "".join(pair)])]
    return tokenizers.Tokenizer.from_str(json.dumps(description)).model


def _set_lowercase(backend: tokenizers.Tokenizer, lowercase: bool) -> None:
    current = backend.normalizer
    if isinstance(current, normalizers.BertNormalizer):
        current.lowercase = lowercase
        return
    steps = list(cast(Any, current)) if isinstance(current, normalizers.Sequence) else [current]
    kept = [step for step in steps if step is not None and not isinstance(step, normalizers.Lowercase)]
    backend.normalizer = normalizers.Sequence([*kept, normalizers.Lowercase()] if lowercase else kept)
