"""Find a tokenizer's files, and keep what transformers makes of them, so that it is asked only once."""

import gzip
import hashlib
import json
import pickle
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlm_pretrain.common import UserError, hub, log, user_path
from mlm_pretrain.text import auto_tokenizer
from mlm_pretrain.text.auto_tokenizer import SENTENCEPIECE, VOCABULARIES

# A key of the tokenizer_config.json that we write. While it matches the files, tokenizer.json is the whole truth.
DIGEST = "mlm_pretrain_digest"
_TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
_SMALL_FILES = ("tokenizer_config.json", "config.json", "chat_template.jinja", "merges.txt", *_TOKEN_LISTS)
_REMEDY = "Give --tokenizer a hub name, a model folder, a tokenizer.json or a vocab.txt."


class Stored(NamedTuple):
    backend: str  # as a tokenizer.json
    settings: dict[str, Any]
    folder: Path
    remarks: list[str]  # where transformers and the files disagree


def read(name: str) -> Stored:
    folder, paths = _locate(name)
    files = {file: _read_bytes(path) for file, path in paths.items()}
    files |= {file: json.dumps(_read_json(folder / file)).encode() for file in _TOKEN_LISTS if (folder / file).exists()}
    settings = _read_json(folder / "tokenizer_config.json")
    if settings.pop(DIGEST, None) == digest(files, settings):
        answer: dict[str, Any] = {"backend": files["tokenizer.json"].decode(), "settings": {}, "remarks": []}
    else:
        config: dict[str, Any] = {}
        with suppress(UserError):  # Whoever needs the model will say what is wrong with its config.
            config = _read_json(folder / "config.json")
        settings["tokenizer_class"] = settings.get("tokenizer_class") or config.get("tokenizer_class")
        answer = _cached_answer(files, settings, str(config.get("model_type") or ""))
    if "error" in answer:
        raise UserError(f"the files of {name} are not a tokenizer that can be used: {answer['error']}. {_REMEDY}")
    if (template := folder / "chat_template.jinja").is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8", errors="replace")
    return Stored(answer["backend"], settings | answer["settings"], folder, answer["remarks"])


def digest(files: dict[str, bytes], *values: object) -> str:
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return hashlib.sha256(json.dumps([hashes, *values], sort_keys=True).encode()).hexdigest()[:32]


def _locate(name: str) -> tuple[Path, dict[str, Path]]:
    """The folder, and the files with the vocabulary under the names that transformers knows."""
    if (path := user_path(name)).is_file():
        usual = {".json": "tokenizer.json", ".model": "tokenizer.model"}.get(path.suffix, "vocab.txt")
        folder, paths = path.parent, {path.name if path.name in VOCABULARIES else usual: path}
    else:
        folder = hub.locate(name, [*_SMALL_FILES, *(file for file in VOCABULARIES if file not in SENTENCEPIECE)])
        if (folder / "tokenizer.json").is_file():
            return folder, {"tokenizer.json": folder / "tokenizer.json"}
        folder = hub.locate(name, [*_SMALL_FILES, *VOCABULARIES])
        if not (paths := {file: folder / file for file in VOCABULARIES if (folder / file).is_file()}):
            raise UserError(f"{name} has no tokenizer.json, vocab.txt, vocab.json or SentencePiece model. {_REMEDY}")
    return folder, paths | ({"merges.txt": folder / "merges.txt"} if "vocab.json" in paths else {})


def _read_bytes(path: Path) -> bytes:
    hub.refuse_pointer(path)
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). {_REMEDY}") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(_read_bytes(path))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} and the files beside it are not a tokenizer ({error}). {_REMEDY}") from None


def _cached_answer(files: dict[str, bytes], settings: dict[str, Any], model_type: str) -> dict[str, Any]:
    """An entry is named after all that decides it. gzip's checksum shows one that is damaged or half written."""
    from importlib.metadata import version

    from huggingface_hub.constants import HF_ASSETS_CACHE

    program = {"program": Path(auto_tokenizer.__file__).read_bytes()}
    key = digest(files | program, settings, model_type, version("transformers"), version("tokenizers"))
    entry = Path(HF_ASSETS_CACHE, "mlm-pretrain", "tokenizers", f"{key}.json.gz")
    with suppress(OSError, EOFError, ValueError, zlib.error):
        return dict(json.loads(gzip.decompress(entry.read_bytes())))
    if "error" not in (answer := _ask(files, settings, model_type)):
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_bytes(gzip.compress(json.dumps(answer).encode(), compresslevel=1, mtime=0))
        except OSError as error:
            log.info("the tokenizer is built anew at each start (%s). HF_ASSETS_CACHE says where it is kept.", error)
    return answer


def _ask(*question: Any) -> dict[str, Any]:
    """In a child process, so that this one and the workers that it forks stay free of transformers."""
    if "transformers" in sys.modules:
        return auto_tokenizer.ask(*question)
    command = [sys.executable, "-P", auto_tokenizer.__file__]
    # In a session of its own, since Ctrl-C is for this process to heed.
    done = subprocess.run(command, input=pickle.dumps(question), capture_output=True, start_new_session=True)
    if done.returncode:
        raise RuntimeError(f"AutoTokenizer ended with status {done.returncode}\n{done.stderr.decode(errors='replace')}")
    return dict(json.loads(done.stdout.splitlines()[-1]))
