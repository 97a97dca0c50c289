"""Load a tokenizer from any of the ways that models store one, and save it so that transformers reads the same."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from mlm_pretrain.common import UserError, hub, log, user_path
from mlm_pretrain.config.fields import Lowercase

_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "config.json",  # The producer looks there for the objective.
]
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
_KEPT_SETTINGS = ("model_max_length", "chat_template", "additional_special_tokens", "extra_special_tokens")


class Tokenizer:
    """A `tokenizers.Tokenizer`, and the roles of its special tokens.

    `settings` are those of a `tokenizer_config.json`. `lowercase` overrides what they and the backend say.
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
        if isinstance(backend.normalizer, normalizers.BertNormalizer):
            _configure_bert(backend.normalizer, self._settings)
        if lowercase == "auto":
            lowercase = None if self.has_capitals else True
        if lowercase is not None and lowercase != self.lowercase:
            _set_lowercase(backend, lowercase)

    @classmethod
    def load(cls, name_or_path: str, lowercase: Lowercase = None) -> "Tokenizer":
        """Load from a hub name, a model or run folder, or a `tokenizer.json` or `vocab.txt` file."""
        path = user_path(name_or_path)
        file = path if path.is_file() else _main_file(hub.locate(str(name_or_path), _FILES), name_or_path)
        try:
            settings = _read_json(file.with_name("special_tokens_map.json"))
            settings |= _read_json(file.with_name("tokenizer_config.json"))
            if (template := file.with_name("chat_template.jinja")).is_file():
                settings["chat_template"] = template.read_text(encoding="utf-8")
            backend = _read_backend(file, settings)
        except Exception as error:  # tokenizers raises nothing more exact.
            raise UserError(
                f"{file} and the files beside it are not a tokenizer ({error}). "
                "Give --tokenizer a hub name, a model folder, a tokenizer.json or a vocab.txt."
            ) from None
        return cls(backend, settings, lowercase, str(name_or_path), file.parent)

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
        return int(max(number for token, number in self.backend.get_vocab().items() if token)) + 1

    @functools.cached_property
    def has_capitals(self) -> bool:
        pieces = (token.lstrip("#▁") for token in self.backend.get_vocab(with_added_tokens=False))
        return any(piece.isalpha() and piece != piece.lower() for piece in pieces)

    def warn_if_cased(self) -> None:
        """For a program that was told to lowercase."""
        if self.has_capitals:
            log.warning(
                "text is lowercased, but the vocabulary of %s has capitals, which the model will then never see. "
                'Unless you mean that, start anew with lowercase = "auto", or without --lowercase.',
                self.name,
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
        """A backend for corpora: `[MASK]` or `</s>` in a text stays text, and no special tokens are added."""
        plain = tokenizers.Tokenizer(self.backend.model)
        plain.normalizer, plain.pre_tokenizer = self.backend.normalizer, self.backend.pre_tokenizer
        added = self.backend.get_added_tokens_decoder()
        if added.keys() - self.special_ids:
            plain.add_tokens([added[number] for number in sorted(added)])
        plain.encode_special_tokens = True
        # That setting is not enough for a SentencePiece model, which has them among its own pieces and finds them.
        special = {added[number].content: number for number in self.special_ids}
        if any(number in plain.encode(token).ids for token, number in special.items() if number != self.unk_id):
            plain.model = _without(plain.model, special)
        return plain

    def encode_masked(self, text: str) -> list[int]:
        """The ids of a text to fill in, between the start and end tokens. Here the mask token is special."""
        return [self.cls_id, *self.backend.encode(text, add_special_tokens=False).ids, self.sep_id]

    def files(self) -> dict[str, bytes]:
        """The tokenizer's part of a model folder, by file name."""
        # BERT has no tokens to begin and end a text, and Llama none to classify and separate. Only we pair them up.
        borrowed = ["bos_token", "eos_token"] if self.is_standard_bert else []
        borrowed += [] if "mask_token" in self._roles else ["cls_token", "sep_token"]
        settings: dict[str, Any] = {
            **{role: token for role, token in self._roles.items() if role not in borrowed or self._settings.get(role)},
            **{key: self._settings[key] for key in _KEPT_SETTINGS if self._settings.get(key)},
            "do_lower_case": self.lowercase,
        }
        # The named classes of transformers rebuild the pipeline from their settings. The generic one takes it as it is.
        if self.is_standard_bert:
            settings["tokenizer_class"] = "BertTokenizer"
            settings["strip_accents"] = self.backend.normalizer.strip_accents
            settings["tokenize_chinese_chars"] = self.backend.normalizer.handle_chinese_chars
        else:
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            settings["model_input_names"] = ["input_ids", "attention_mask"]
        files = {"tokenizer.json": self.backend.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2)}
        if isinstance(self.backend.model, models.WordPiece):
            tokens = (self.backend.id_to_token(number) or f"[absent{number}]" for number in range(self.vocab_size))
            files["vocab.txt"] = "".join(f"{token}\n" for token in tokens)
        return {name: text.encode() for name, text in files.items()}

    @property
    def is_standard_bert(self) -> bool:
        return (
            isinstance(self.backend.model, models.WordPiece)
            and isinstance(self.backend.normalizer, normalizers.BertNormalizer)
            and isinstance(self.backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        )

    def _token_for(self, role: str) -> str | None:
        return next((n for n in _names_for(role, self._settings) if self.backend.token_to_id(n) is not None), None)

    def _id_for(self, role: str) -> int:
        if role not in self._roles:
            causal = "pass --objective causal" if "eos_token" in self._roles else "one with an eos_token, if causal"
            raise UserError(
                f"{self.name} has no {role.replace('_', ' ')} ({' or '.join(_names_for(role, self._settings))}), which "
                f"a masked language model needs. Give --tokenizer one of the BERT, RoBERTa or XLM-R kind, or {causal}."
            )
        return cast(int, self.backend.token_to_id(self._roles[role]))


def _names_for(role: str, settings: Mapping[str, Any]) -> list[str]:
    declared = settings.get(role)
    declared = declared.get("content") if isinstance(declared, dict) else declared
    return list(dict.fromkeys(filter(None, [declared, *_USUAL_NAMES[role]])))


def wordpiece(vocabulary: dict[str, int], lowercase: bool, unknown: str = "[UNK]") -> tokenizers.Tokenizer:
    """BERT's pipeline around a vocabulary."""
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    if "[SEP]" in vocabulary and "[CLS]" in vocabulary:
        ends = ("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"])
        backend.post_processor = processors.BertProcessing(*ends)
    return backend


def _byte_level(vocabulary: Path, prefix_space: bool) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocabulary), str(vocabulary.with_name("merges.txt"))))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    backend.decoder = decoders.ByteLevel()
    end, start = backend.token_to_id("</s>"), backend.token_to_id("<s>")
    if end is not None and start is not None:
        ends = ("</s>", end), ("<s>", start)
        backend.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=prefix_space)
    return backend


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


def _main_file(folder: Path, name: str) -> Path:
    for file in (folder / "tokenizer.json", folder / "vocab.txt", folder / "vocab.json"):
        if file.is_file():
            return file
    raise UserError(
        f"{name} has no tokenizer.json, vocab.txt or vocab.json. Name a tokenizer with --tokenizer. "
        "For a SentencePiece model alone, transformers' save_pretrained writes the tokenizer.json."
    )


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8-sig"))) if path.is_file() else {}


def _read_backend(file: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    if file.name == "vocab.json":
        backend = _byte_level(file, bool(settings.get("add_prefix_space")))
    elif file.suffix == ".json":
        return tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    else:
        # Not `splitlines`: U+2028 is a token of bert-base-chinese.
        tokens = file.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        vocabulary = {token: number for number, token in enumerate(tokens)}
        unknown = next((name for name in _names_for("unk_token", settings) if name in vocabulary), "[UNK]")
        # Google's folders do not say whether they are cased, but their vocabularies show it.
        cased = any(re.fullmatch("[A-Z][a-z]+", token) for token in tokens)
        backend = wordpiece(vocabulary, not cased, unknown)
    added = _read_json(file.with_name("added_tokens.json"))
    backend.add_tokens(sorted(added, key=added.__getitem__))
    return backend


def _configure_bert(normalizer: normalizers.BertNormalizer, settings: Mapping[str, Any]) -> None:
    """Let `tokenizer_config.json` win over `tokenizer.json`, as it does in transformers."""
    names = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}
    for key, attribute in (names | {"tokenize_chinese_chars": "handle_chinese_chars"}).items():
        if isinstance(settings.get(key), bool):
            setattr(normalizer, attribute, settings[key])


def _set_lowercase(backend: tokenizers.Tokenizer, lowercase: bool) -> None:
    current = backend.normalizer
    if isinstance(current, normalizers.BertNormalizer):
        current.lowercase = lowercase
        return
    steps = list(cast(Any, current)) if isinstance(current, normalizers.Sequence) else [current]
    kept = [step for step in steps if step is not None and not isinstance(step, normalizers.Lowercase)]
    backend.normalizer = normalizers.Sequence([*kept, normalizers.Lowercase()] if lowercase else kept)
