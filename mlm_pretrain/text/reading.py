"""Read a tokenizer's files as AutoTokenizer does, or say why that cannot be done."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors

from mlm_pretrain.common import UserError, hub, user_path
from mlm_pretrain.text import backends, classes, roles
from mlm_pretrain.text.classes import GENERIC, Settings, TokenizerClass

_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "bpe.codes",
    "chat_template.jinja",
    "config.json",
)
_SENTENCEPIECE = ("spm.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "tokenizer.model")
_OWN_FILES = {models.WordPiece: ("vocab.txt",), models.BPE: ("vocab.json",), models.Unigram: _SENTENCEPIECE}
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PROBE = "It's the Café of  2024, in 東京 (ﬁne)."
_TO_KEEP_THE_FILE = f'To have both take the file as it is, set "tokenizer_class": "{GENERIC}" in tokenizer_config.json.'


class Stored(NamedTuple):
    backend: tokenizers.Tokenizer
    settings: dict[str, Any]  # Their `tokenizer_class` is the one that built the backend, if any did.
    folder: Path
    remarks: list[str]  # where transformers and the files disagree
    lowercased_elsewhere: bool  # Nothing says to lowercase, but transformers does so by default.


def read(name: str) -> Stored:
    path = user_path(name)
    folder = path.parent if path.is_file() else hub.locate(name, _FILES)
    settings, model_type = _read_settings(folder)
    declared = settings.pop("tokenizer_class")
    _refuse_code(name, folder, settings, declared, model_type)
    kind = classes.named(declared or model_type)
    file = path if path.is_file() else _main_file(name, folder, kind)
    if file.name == "tokenizer.json" and classes.is_generic(declared, model_type):
        declared, kind = GENERIC, None
    hub.refuse_pointer(file)
    if file.suffix == ".model":
        if not kind or kind.model is not models.Unigram:
            raise _needs_json(name, f"only a SentencePiece model, for {declared or model_type or 'no stated class'}")
    elif declared and not kind and not _is_whole(file) and not classes.is_generic(declared, None):
        raise _needs_json(name, f"the tokenizer_class {declared}, which cannot be built here from {file.name}")
    try:
        return _build(file, settings, kind, declared)
    except Exception as error:  # tokenizers raises nothing more exact.
        raise _not_a_tokenizer(file, error) from None


def _build(file: Path, settings: dict[str, Any], kind: TokenizerClass | None, declared: str | None) -> Stored:
    settings["tokenizer_class"] = kind and f"{kind.name}Tokenizer"
    backend, remarks, lowercased_elsewhere = _read_backend(file, settings, kind), [], False
    backend.no_padding()
    backend.no_truncation()
    if kind and not _suits(kind, backend):
        if (declared or _is_whole(file)) and kind.name != "Llama":  # For that one, transformers too takes the file.
            remarks.append(
                f"{file} is taken as it is, but transformers 5 would make a {kind.name}Tokenizer of it, with other "
                f"ids. {_TO_KEEP_THE_FILE}"
            )
        kind = settings["tokenizer_class"] = None
    elif declared and not kind and not classes.is_generic(declared, None):
        remarks.append(
            f"{file} is taken as it is. Its class {declared} is not known here, and transformers 5 may give other "
            f"ids with it. {_TO_KEEP_THE_FILE}"
        )
    if kind:
        own, before = backend.normalizer, backend.encode(_PROBE, add_special_tokens=False).ids if _is_whole(file) else 0
        if isinstance(own, normalizers.BertNormalizer) and settings.get("do_lower_case") is None:
            settings["do_lower_case"], lowercased_elsewhere = own.lowercase, not own.lowercase
        kind.rebuild(backend, settings)
        is_replaced = before and before != backend.encode(_PROBE, add_special_tokens=False).ids
        if is_replaced and not isinstance(own, normalizers.BertNormalizer):
            remarks.append(
                f"{file} and its class {kind.name}Tokenizer cut text differently. The class decides, as in "
                f"transformers 5. {_TO_KEEP_THE_FILE}"
            )
    elif isinstance(backend.normalizer, normalizers.BertNormalizer) and declared != GENERIC:
        _configure_bert(backend.normalizer, settings)
    remarks += _add_tokens(backend, file, settings, kind)
    if kind:
        _frame(backend, settings, kind)
    return Stored(backend, settings, file.parent, remarks, lowercased_elsewhere)


def _read_settings(folder: Path) -> tuple[dict[str, Any], str | None]:
    """Those of the tokenizer, and the model's type."""
    tokens, own = (_read_json(folder / name) for name in ("special_tokens_map.json", "tokenizer_config.json"))
    settings = tokens | own if "added_tokens_decoder" in own else own | tokens
    if (template := folder / "chat_template.jinja").is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8", errors="replace")
    try:
        config = _read_json(folder / "config.json")
    except UserError:  # Whoever needs the model will say so.
        config = {}
    declared, model_type = settings.get("tokenizer_class") or config.get("tokenizer_class"), config.get("model_type")
    return settings | {"tokenizer_class": declared and str(declared)}, model_type and str(model_type)


def _read_json(path: Path) -> dict[str, Any]:
    hub.refuse_pointer(path)
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError, OSError) as error:
        raise _not_a_tokenizer(path, error) from None


def _refuse_code(name: str, folder: Path, settings: Settings, declared: str | None, model_type: str | None) -> None:
    remote = settings.get("auto_map")
    remote = remote.get("AutoTokenizer") if isinstance(remote, dict) else remote
    if classes.is_python(declared or model_type):
        which = f"a {declared}" if declared else f"the one of a {model_type} model"
    elif remote and not classes.named(declared) and not classes.is_generic(declared, None):
        which = f"a {declared or remote[0]}"
    elif (folder / "bpe.codes").is_file() and not (folder / "tokenizer.json").is_file() and _has_counts(folder):
        which = "a PhobertTokenizer or a BertweetTokenizer, by its bpe.codes"
    else:
        return
    raise UserError(
        f"the tokenizer of {name} is {which}, which cuts text with Python code of its own. That code does not run "
        "here, and without it the ids would not be the model's. Choose a model whose tokenizer is WordPiece, "
        "byte-level BPE or SentencePiece alone."
    )


def _has_counts(folder: Path) -> bool:
    """Whether vocab.txt is fairseq's, with a frequency after each token."""
    file = folder / "vocab.txt"
    return file.is_file() and bool(re.search(rb"(?m)^\S+ \d+\r?$", file.read_bytes()[:1000]))


def _main_file(name: str, folder: Path, kind: TokenizerClass | None) -> Path:
    for file in ("tokenizer.json", *(_OWN_FILES[kind.model] if kind else ()), "vocab.txt", "vocab.json"):
        if file == _SENTENCEPIECE[0] and not user_path(name).exists():
            hub.locate(name, (*_FILES, *_SENTENCEPIECE))
        if (folder / file).is_file():
            return folder / file
    for file in _SENTENCEPIECE:
        if (folder / file).is_file():
            return folder / file
    raise UserError(
        f"{name} has no tokenizer.json, vocab.txt or vocab.json. Name a tokenizer with --tokenizer. "
        "For a SentencePiece model alone, transformers' save_pretrained writes the tokenizer.json."
    )


def _needs_json(name: str, what: str) -> UserError:
    return UserError(
        f"{name} has no tokenizer.json, and {what}. If transformers' save_pretrained writes a tokenizer.json for it, "
        "give --tokenizer that folder."
    )


def _not_a_tokenizer(file: Path, error: Exception) -> UserError:
    return UserError(
        f"{file} and the files beside it are not a tokenizer ({error}). "
        "Give --tokenizer a hub name, a model folder, a tokenizer.json or a vocab.txt."
    )


def _is_whole(file: Path) -> bool:
    return file.suffix == ".json" and file.name != "vocab.json"


def _read_backend(file: Path, settings: Settings, kind: TokenizerClass | None) -> tokenizers.Tokenizer:
    if _is_whole(file):
        return tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    if file.name == "vocab.json":
        hub.refuse_pointer(file.with_name("merges.txt"))
        return backends.from_merges(file, bool(settings.get("add_prefix_space")))
    if kind and file.suffix == ".model":
        return backends.from_sentencepiece(file, kind.name, {r: roles.names_for(r, settings)[0] for r in kind.roles})
    return backends.from_lines(file, roles.names_for("unk_token", settings))


def _suits(kind: TokenizerClass, backend: tokenizers.Tokenizer) -> bool:
    """Whether the vocabulary is of the sort that the class is made for."""
    steps = classes.steps_of(backend.pre_tokenizer)
    of_bytes = any(isinstance(step, pre_tokenizers.ByteLevel) for step in steps)
    return isinstance(backend.model, kind.model) and (
        kind.model is not models.BPE or of_bytes != (kind.name == "Llama")
    )


def _configure_bert(normalizer: normalizers.BertNormalizer, settings: Settings) -> None:
    names = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}
    for key, attribute in (names | {"tokenize_chinese_chars": "handle_chinese_chars"}).items():
        if isinstance(settings.get(key), bool):
            setattr(normalizer, attribute, settings[key])


def _add_tokens(
    backend: tokenizers.Tokenizer, file: Path, settings: Settings, kind: TokenizerClass | None
) -> list[str]:
    """Those that the files beside the vocabulary list. Return any remark."""
    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    extras = [*roles.listed_extras(settings), *roles.named_extras(settings).values()]
    with_roles = [roles.names_for(role, settings)[0] for role in roles.USUAL_NAMES]
    described = {int(number): token for number, token in (settings.get("added_tokens_decoder") or {}).items()}
    tokens: dict[int, Settings] = {
        number: {"content": word, "special": (special := word in extras + with_roles), "normalized": not special}
        for word, number in _read_json(file.with_name("added_tokens.json")).items()
        if word not in present
    }
    for _, values in sorted((tokens | described).items()):
        token = AddedToken(values["content"], **{key: values[key] for key in _TOKEN_OPTIONS if key in values})
        if repr(token) != repr(present.get(token.content)):
            backend.add_tokens([token])

    if kind and file.suffix == ".model":  # DeBERTa's has no mask token.
        order = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
        extras = [*(roles.names_for(f"{role}_token", settings)[0] for role in order), *extras]
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in extras if token not in added])

    unlisted = present.keys() - {token["content"] for token in described.values()} - {*extras, *with_roles}
    if kind and described and unlisted and _is_whole(file):
        return [
            f"{file} has added tokens, such as {min(unlisted)!r}, that added_tokens_decoder in tokenizer_config.json "
            "lacks. They count here, but transformers 5 drops them. Remove added_tokens_decoder."
        ]
    return []


def _frame(backend: tokenizers.Tokenizer, settings: Settings, kind: TokenizerClass) -> None:
    """Have the tokenizer that we save put the class's tokens around a text, if its file does not."""
    cls, sep = (roles.names_for(role, settings)[0] for role in ("cls_token", "sep_token"))
    ends = [(token, backend.token_to_id(token)) for token in (cls, sep)]
    framed = backend.post_processor and backend.encode("").ids == [number for _, number in ends]
    if kind.pair and not framed and all(number is not None for _, number in ends):
        pair = kind.pair.format(cls=cls, sep=sep)
        backend.post_processor = processors.TemplateProcessing(f"{cls} $A {sep}", pair, list(dict(ends).items()))
