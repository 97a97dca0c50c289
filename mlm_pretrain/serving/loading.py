"""Load a model through transformers, and make sure that it is whole and that it runs."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from mlm_pretrain.common import UserError, cause_of, hub, log
from mlm_pretrain.hardware.device import PRECISIONS, choose_precision
from mlm_pretrain.models.configs import find_config, fine_tuned_head, read_config
from mlm_pretrain.serving import out_of_memory, quantization
from mlm_pretrain.serving.causal import CausalModel
from mlm_pretrain.serving.classifier import Classifier
from mlm_pretrain.serving.embedding import EmbeddingModel, Vectors
from mlm_pretrain.serving.fill_mask import MaskedModel
from mlm_pretrain.text import sentence_modules

Model = CausalModel | MaskedModel | EmbeddingModel | Classifier

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 2048


def dtype_for(device: torch.device, *, small: bool = False) -> torch.dtype:
    dtype = PRECISIONS[choose_precision("auto", device)] if device.type == "cuda" else torch.float32
    # The low-memory form sums its integers before it scales them, which would overflow fp16.
    return torch.float32 if small and dtype == torch.float16 else dtype


def set_up_transformers(*, progress_bars: bool) -> None:
    transformers.logging.set_verbosity_error()  # Its warnings are for programmers. `load` checks what users must know.
    if not progress_bars:
        transformers.logging.disable_progress_bar()
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # Or the hub is asked to convert a .bin model.


def load(name: str, folder: Path, device: torch.device, *, trust_remote_code: bool, small: bool = False) -> Model:
    """`name` is a hub name or a folder, and `folder` has its config. `small` asks for the low-memory form."""
    try:
        with out_of_memory.explaining(f"loading {name}"):
            model = _build_finite(name, folder, device, trust_remote_code, small)
    except UserError:
        raise
    except Exception as error:  # Each file format and each model's code raises its own.
        if "trust_remote_code=True" in str(error):
            raise UserError(
                f"{name} needs its own Python code to run. Read that code, and if you trust it, add "
                "--trust-remote-code."
            ) from None
        raise UserError(
            f"{name} does not load as a causal or masked language model ({cause_of(error)}). Check that it is one, "
            "and that its files are whole."
        ) from error
    if small:
        quantization.return_freed_memory()
    return model


def _build_finite(name: str, folder: Path, device: torch.device, trust: bool, small: bool) -> Model:
    dtype = dtype_for(device, small=small)
    model = _build(name, folder, device, dtype, trust, small)
    if dtype == torch.float16 and not _is_finite(model):
        log.info("%s overflows fp16, so it is loaded in fp32", name)
        del model
        model = _build(name, folder, device, torch.float32, trust, small)
    if not _is_finite(model):
        raise UserError(f"{name} computes values that are not finite. Use an earlier checkpoint.")
    return model


def _build(name: str, folder: Path, device: torch.device, dtype: torch.dtype, trust: bool, small: bool) -> Model:
    source = hub.for_transformers(name) | {"trust_remote_code": trust}
    config = _config(source, folder)
    if config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder model. Give a causal or a masked language model.")
    head = fine_tuned_head(config.architectures)
    masked = _is_masked(config) and not head
    tokenizer = transformers.AutoTokenizer.from_pretrained(**source, config=config)
    # Without its files, a tokenizer comes back with only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer. Put the tokenizer's files beside the weights.")

    auto = getattr(transformers, f"AutoModelFor{head or ('MaskedLM' if masked else 'CausalLM')}")
    # In the file's own dtype the weights are mapped, not read, so the low-memory form never holds them all.
    options = {"dtype": "auto" if small else dtype, "use_kernels": False}  # Kernels are code from the hub.
    network, report = auto.from_pretrained(**source, config=config, output_loading_info=True, **options)
    kept, missing = sentence_modules.fetch(name, folder) if masked else {}, sorted(report["missing_keys"])
    if is_headless := bool(kept and missing):
        missing = [key for key in missing if key.startswith(f"{network.base_model_prefix}.")]
    if missing:
        more = f" and {len(missing) - 1} more" * (len(missing) > 1)
        raise UserError(f"{name} has no weights for {missing[0]}{more}. Give a whole language model, with its head.")
    check_embeddings(name, network, tokenizer)
    context = context_length(network, tokenizer)
    if small:
        quantization.shrink(network, dtype)
        network.config.dtype = dtype
        copy_weights(network, network.config.dtype)
    network.to(device)
    if is_headless:
        return EmbeddingModel(network, tokenizer, Vectors(network.base_model, tokenizer, context, kept))
    if not masked:
        return (Classifier if head else CausalModel)(network, tokenizer, context)
    model = MaskedModel(network, tokenizer, context)
    with suppress(UserError):  # It fills masks whatever its other modules are.
        model.vectors = Vectors(network.base_model, tokenizer, context, kept) if kept else None
    return model


def check_embeddings(name: str, network: Any, tokenizer: Any) -> None:
    """On a GPU, one id without a row fails every later request too. No text has the id of a vocab.txt's blank line."""
    added = tokenizer.get_added_vocab()
    ids = 1 + max(number for token, number in tokenizer.get_vocab().items() if token.strip() or token in added)
    if ids > (rows := len(network.get_input_embeddings().weight)):
        raise UserError(
            f"{name} has a vocabulary of {rows}, but the tokenizer has {ids} tokens. Use the model's own tokenizer, "
            "or resize its embeddings."
        )


def copy_weights(network: torch.nn.Module, dtype: torch.dtype | None = None) -> None:
    """Make a network independent of the file that its weights are mapped from."""
    for parameter in network.parameters():
        if parameter.is_cpu and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype=dtype, copy=True)


def _config(source: dict[str, Any], folder: Path) -> Any:
    path = find_config(folder)
    if path.name == "config.json" and "model_type" in json.loads(path.read_bytes()):
        return transformers.AutoConfig.from_pretrained(**source)
    return transformers.AutoConfig.for_model(**read_config(path).for_transformers())  # Google's, or bert4torch's.


def _is_masked(config: Any) -> bool:
    """BERT and its kin also have a causal class, which is meant only if the config says so."""
    has_class = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    has_own_class = "AutoModelForMaskedLM" in getattr(config, "auto_map", {})
    return (has_class or has_own_class) and not getattr(config, "is_decoder", False)


def context_length(network: Any, tokenizer: Any) -> int:
    config = network.config.get_text_config()
    stated = [getattr(config, key, None) for key in _CONTEXT_KEYS] + [tokenizer.model_max_length]
    context = next((size for size in stated if isinstance(size, int) and 0 < size < 2**31), _UNSTATED_CONTEXT)
    positions = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    pad = getattr(positions, "padding_idx", None)
    return context if pad is None else context - pad - 1  # RoBERTa's positions start after the pad id.


@torch.no_grad()
def _is_finite(model: Model) -> bool:
    """This also settles the tokenizer: its first call changes its state, which two threads must not do at once."""
    ids = model.tokenizer("a")["input_ids"] or [0]
    return bool(model.network(input_ids=torch.tensor([ids], device=model.network.device)).logits.isfinite().all())
