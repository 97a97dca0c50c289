"""Read weights, and put them into a network strictly."""

import json
import pickle
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mlm_pretrain.common import UserError, counted, hub, log
from mlm_pretrain.models.architecture import Architecture, Tensors
from mlm_pretrain.models.forward import Network
from mlm_pretrain.text.tokenizer import Tokenizer

SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin")
_FINISH = "Finish the copy. For a hub name, the same command finishes the download once the hub can be reached."
_NATIVE_LAYERS = ("encoderLayer.", "decoderLayer.")
_SHARD = re.compile(r".*-\d+-of-0*([2-9]|[1-9]\d+)")
_WRAPPERS = re.compile(r"^(module\.)+|(?<![^.])_orig_mod\.(module\.)*")  # DataParallel's, and torch.compile's


def weight_files(folder: Path) -> list[Path]:
    """The files with the folder's weights: safetensors before .bin, and usual names before a lone other one."""
    for whole, index, _ in (SAFETENSORS, PICKLES):
        if (folder / whole).is_file():
            return [folder / whole]
        if (folder / index).is_file():
            return _indexed_files(folder / index)
    for pattern in ("*.safetensors", "*.bin"):
        if len(found := list(folder.glob(pattern))) == 1 and not _SHARD.fullmatch(found[0].stem):
            return found
    return []


def are_complete(folder: Path) -> bool:
    """A download that was interrupted may have left the index, or some of the files that it lists."""
    files = weight_files(folder)
    return bool(files) and all(file.is_file() for file in files)


def check_embeddings(name: str, rows: int, tokenizer: Tokenizer) -> None:
    if tokenizer.vocab_size <= rows:
        return
    remedy = "Use the model's own tokenizer, or train a model of that vocabulary from scratch."
    if added := tokenizer.added_beyond(rows):
        remedy = (
            f"It was given {counted(len(added), 'more token')} ({some(added)}), and the model was not resized. "
            "List them in a file, and give the model with its original tokenizer to "
            "`mlm-pretrain extend MODEL --to NEW_FOLDER --words FILE`, which grows the embeddings too."
        )
    elif (blank := tokenizer.backend.token_to_id("")) is not None and blank < tokenizer.vocab_size:
        remedy = f"Line {blank + 1} of its vocab.txt is blank, and shifts every later id. Remove it. Or else: {remedy}"
    raise UserError(f"{name} has a vocabulary of {rows}, but the tokenizer has {tokenizer.vocab_size} tokens. {remedy}")


def _indexed_files(index: Path) -> list[Path]:
    hub.refuse_pointer(index)
    try:
        return [index.with_name(name) for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{index} is not an index of weights ({error}). Copy or download the model again.") from None


def read_tensors(path: Path) -> Tensors:
    """Those of a file or a model folder, without the prefixes that a wrapper around the model gave their names."""
    files = weight_files(path) if path.is_dir() else [path]
    if not files:
        remedy = "Add one, or pass --from-scratch to start from new weights."
        if any(path.glob("*.ckpt.index")):
            remedy = "Its TensorFlow checkpoint cannot be read here: convert that to pytorch_model.bin first."
        elif any(_SHARD.fullmatch(file.stem) for file in path.iterdir()):
            remedy = f"It has parts of a sharded model, but no index of them. {_FINISH}"
        raise UserError(f"{path} has no {SAFETENSORS[0]} or {PICKLES[0]}. {remedy}")
    if path.is_dir() and (absent := [file.name for file in files if not file.is_file()]):
        raise UserError(f"{path} lacks {some(absent)}, which its index lists. {_FINISH}")
    return {_WRAPPERS.sub("", name): tensor for file in files for name, tensor in _read(file).items()}


def read_weights(path: Path, family: Architecture) -> Tensors:
    """The tensors of a file or a model folder, under bert4torch's names or those that transformers uses today."""
    tensors = read_tensors(path)
    if _is_native(tensors):
        return tensors
    return family.unpack({_modern(name, family): tensor for name, tensor in tensors.items()})


def _is_native(tensors: Tensors) -> bool:
    """Whether these have bert4torch's own names, as in the stock trainer's bert_model.ckpt."""
    return any(name.startswith(_NATIVE_LAYERS) for name in tensors)


def _read(path: Path) -> Tensors:
    if not path.is_file():
        raise UserError(f"{path}: no such file. Check the path.")
    hub.refuse_pointer(path)
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and could run code. Use the model's safetensors file."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({error}). Copy or download it again.") from None
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise UserError(f"{path} is not a table of named tensors. Save the model's state_dict() alone.")
    return tensors


def _modern(name: str, family: Architecture) -> str:
    """Old files say gamma and beta, and those of a model without its head have no prefix."""
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
    return f"{family.prefix}.{name}" if name.startswith(tuple(f"{part}." for part in family.parts)) else name


def has_own_decoder(tensors: Tensors, family: Architecture) -> bool:
    native, output = _is_native(tensors), family.reference.output
    decoder = tensors.get(f"{output if native else family.head[output]}.weight")
    embeddings = tensors.get("embeddings.word_embeddings.weight" if native else family.embeddings)
    return decoder is not None and embeddings is not None and not torch.equal(decoder, embeddings)


def fill(network: Network, tensors: Tensors, family: Architecture, source: str) -> set[str]:
    """Load every parameter. Only a whole MLM head or pooler may be missing, and a missing head's names are returned."""
    names = family.weight_names(network)
    if _is_native(tensors):
        # The stock trainer has no token types. Zeros compute the same, and fine-tuning can then train them.
        no_types = {name: torch.zeros_like(p) for name, p in network.named_parameters() if "segment_embed" in name}
        tensors = {names.get(name, name): tensor for name, tensor in (no_types | tensors).items()}
    # One bias has two names. Where they differ, which an untied model allows, transformers computes with the decoder's.
    if names.get("mlmDecoder.bias") in tensors:
        tensors = tensors | {names["mlmBias"]: tensors[names["mlmDecoder.bias"]]}

    parameters = dict(network.named_parameters())
    missing = {name for name in parameters if names[name] not in tensors}
    head = {name for name in parameters if name.startswith("mlm")}
    pooler = {name for name in parameters if name.startswith("pooler.")}
    new = {name for part in (head, pooler) if part <= missing for name in part}
    if lacking := [names[name] for name in parameters if name in missing - new]:
        raise UserError(
            f"{source} has no weights for {some(lacking)}, which would stay random. "
            "Check that the weights and the config belong to one model."
        )

    for name, parameter in parameters.items():
        if name in new:
            continue
        tensor = tensors[names[name]]
        if tensor.shape != parameter.shape:
            raise UserError(
                f"{source}: {names[name]} has shape {tuple(tensor.shape)}, but the config asks for "
                f"{tuple(parameter.shape)}. Check that the weights and the config belong to one model."
            )
        parameter.detach().copy_(tensor)

    layers = (family.layers, *_NATIVE_LAYERS)
    if unused := sorted(name for name in tensors.keys() - names.values() if name.startswith(layers)):
        log.warning("%s: the config has no place for %s, which training leaves out.", source, some(unused))
    return {names[name] for name in head & new}


def some(names: list[str], shown: int = 5) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
