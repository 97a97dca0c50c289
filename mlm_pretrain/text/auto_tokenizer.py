"""Ask transformers' AutoTokenizer what a tokenizer's files mean. As a program, it answers one pickled question."""

import json
import pickle
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

GENERIC = "PreTrainedTokenizerFast"  # This class takes tokenizer.json as it is, in transformers 4 and 5.
SENTENCEPIECE = ("spm.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "tokenizer.model")
VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", *SENTENCEPIECE)
BERT_OPTIONS = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}  # and BertNormalizer's names for them
BERT_OPTIONS |= {"tokenize_chinese_chars": "handle_chinese_chars"}
_PROBE = "It's the Café of  2024, in 東京 (ﬁne)."
_TO_KEEP_THE_FILE = f'To have both take the file as it is, set "tokenizer_class": "{GENERIC}" in tokenizer_config.json.'


def ask(files: dict[str, bytes], settings: dict[str, Any], model_type: str) -> dict[str, Any]:
    """The `backend` as a tokenizer.json, the `settings` that go with it and `remarks` for the user, or an `error`."""
    try:
        return _answer(dict(files), dict(settings), model_type)
    except Exception as error:  # Neither library raises anything more exact.
        return {"error": " ".join(str(error).split())}


def _answer(files: dict[str, bytes], settings: dict[str, Any], model_type: str) -> dict[str, Any]:
    from transformers import PreTrainedTokenizerFast as Generic
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    declared = settings.get("tokenizer_class")
    name = declared or TOKENIZER_MAPPING_NAMES.get(model_type) or GENERIC
    kind = Generic if name in (GENERIC, "PythonBackend") else tokenizer_class_from_name(name.removesuffix("Fast"))
    remote = settings.pop("auto_map", None)
    is_remote = bool(remote.get("AutoTokenizer") if isinstance(remote, dict) else remote) and not (declared and kind)
    if is_remote or "RoFormer" in name or not (issubclass(kind, Generic) if kind else "tokenizer.json" in files):
        raise ValueError(
            f"{remote if is_remote else name} cuts text with Python code of its own, which does not run here. "
            "Choose a model whose tokenizer is WordPiece, byte-level BPE or SentencePiece alone"
        )
    expected = (kind or Generic).vocab_files_names["vocab_file"]
    main = next(file for file in ("tokenizer.json", expected, *VOCABULARIES) if file in files)
    if main in SENTENCEPIECE:
        if kind is Generic or expected not in SENTENCEPIECE:
            raise ValueError(f'{main} alone does not fix the ids. Set "tokenizer_class" in tokenizer_config.json')
        theirs = _from_pretrained(files | {expected: files[main]}, settings, model_type)
        return {"backend": theirs.backend_tokenizer.to_str(), "settings": _settings_of(theirs), "remarks": []}

    # Given a vocabulary of another sort than it expects, a class silently builds a tokenizer that is of no use.
    own, theirs, remarks = _read_vocabulary(main, files, settings), None, []
    files["tokenizer.json"] = own.to_str().encode()
    if kind and kind.model in (None, type(own.model)) and not (main == "vocab.txt" and expected in SENTENCEPIECE):
        theirs = _from_pretrained(files, settings, model_type)
    if theirs is None or _sort_of(theirs.backend_tokenizer) != _sort_of(own):
        theirs = _from_pretrained(files, settings | {"tokenizer_class": GENERIC}, "")
        if declared or main == "tokenizer.json":
            remarks.append(f"{main} is taken as it is, but transformers may cut text as a {name}. {_TO_KEEP_THE_FILE}")

    backend = theirs.backend_tokenizer
    if isinstance(own.normalizer, normalizers.BertNormalizer) and (not declared or kind is not Generic):
        if backend.normalizer.lowercase and not own.normalizer.lowercase and settings.get("do_lower_case") is None:
            remarks.append(
                'capitals are kept, but transformers lowercases. Set "do_lower_case" in tokenizer_config.json.'
            )
        backend.normalizer.lowercase = own.normalizer.lowercase
        for key in BERT_OPTIONS.keys() & {key for key, value in settings.items() if isinstance(value, bool)}:
            setattr(backend.normalizer, BERT_OPTIONS[key], settings[key])
    elif main == "tokenizer.json" and own.encode(_PROBE, add_special_tokens=False).tokens != theirs.tokenize(_PROBE):
        remarks.append(f"{main} and {name} cut text differently. The class decides. {_TO_KEEP_THE_FILE}")
    return {"backend": _with_listed_tokens(theirs, own), "settings": _settings_of(theirs), "remarks": remarks}


def _from_pretrained(files: dict[str, bytes], settings: dict[str, Any], model_type: str) -> Any:
    from transformers import AutoTokenizer

    configs = {"tokenizer_config.json": settings, "config.json": {"model_type": model_type}}
    with TemporaryDirectory() as folder:
        for name, data in (files | {name: json.dumps(value).encode() for name, value in configs.items()}).items():
            Path(folder, name).write_bytes(data)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def _sort_of(backend: tokenizers.Tokenizer) -> object:
    return type(backend.model), "ByteLevel" in repr(backend.pre_tokenizer), backend.get_vocab(with_added_tokens=False)


def _with_listed_tokens(theirs: Any, own: tokenizers.Tokenizer) -> str:
    """Only tokens that the files list: transformers makes up one for each role, and the model has no row for those."""
    description = json.loads(theirs.backend_tokenizer.to_str())
    listed = {token.content for token in theirs.init_kwargs["added_tokens_decoder"].values()}
    made_up = {theirs.special_tokens_map.get(role) for role in type(theirs).SPECIAL_TOKENS_ATTRIBUTES} - listed
    added = [token for token in description["added_tokens"] if token["content"] not in made_up]
    by_content = {token["content"]: token for token in (*json.loads(own.to_str())["added_tokens"], *added)}
    return json.dumps(description | {"added_tokens": [*by_content.values()]})


def _settings_of(theirs: Any) -> dict[str, Any]:
    """With the special tokens that have no usual role in the two forms that transformers 4 reads too."""
    roles, usual = theirs.special_tokens_map, type(theirs).SPECIAL_TOKENS_ATTRIBUTES
    return roles | {
        "tokenizer_class": type(theirs).__name__.replace("TokenizersBackend", GENERIC),
        "model_input_names": theirs.model_input_names,
        "additional_special_tokens": [*map(str, theirs.extra_special_tokens)],
        "extra_special_tokens": {role: roles[role] for role in roles if role not in usual},
    }


def _read_vocabulary(main: str, files: dict[str, bytes], settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """For a folder that names no class, this is the whole tokenizer."""
    text = files[main].decode("utf-8-sig")
    if main == "tokenizer.json":
        return tokenizers.Tokenizer.from_str(text)
    if main == "vocab.txt":
        # Only a line feed ends a line: a token may hold a carriage return, and U+2028 is one of bert-base-chinese.
        end = "\n" if "\n" in text else "\r"
        tokens = [line.rstrip(" \t\r") or line.rstrip("\r") for line in text.removesuffix(end).split(end)]
        # Google's folders do not say whether they are cased, but their vocabularies show it.
        is_cased = any(re.fullmatch("[A-Z][a-z]+", token) for token in tokens)
        unknown = next((name for name in (settings.get("unk_token"), "[UNK]", "<unk>") if name in tokens), "[UNK]")
        return wordpiece({token: number for number, token in enumerate(tokens)}, not is_cased, unknown)
    vocabulary, spaced = json.loads(text), bool(settings.get("add_prefix_space"))
    merges = re.findall(r"(?m)^(?!#version)(\S+) (\S+)", files["merges.txt"].decode("utf-8-sig"))
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=spaced), decoders.ByteLevel()
    if "</s>" in vocabulary and "<s>" in vocabulary:
        ends = ("</s>", vocabulary["</s>"]), ("<s>", vocabulary["<s>"])
        backend.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=spaced)
    return backend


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


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # Without torch, transformers answers in half the time.
    print(json.dumps(ask(*pickle.load(sys.stdin.buffer))))
