"""A model to fine-tune, held in memory: a run may move on, and every seed must begin from the same weights."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import pre_tokenizers
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

from mlm_pretrain.common import UserError, cause_of, hub, log, user_path
from mlm_pretrain.models.configs import CONFIG_FILES, find_config
from mlm_pretrain.models.loading import load_model, start_again
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.snapshot import Snapshot
from mlm_pretrain.run.checkpoints import Checkpoints
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.serving import out_of_memory
from mlm_pretrain.serving.loading import check_embeddings, context_length, set_up_transformers
from mlm_pretrain.tasks.task import Task
from mlm_pretrain.text.tokenizer import Tokenizer

_LONGEST = 512  # tokens


@dataclass(frozen=True)
class Pretrained:
    name: str
    kind: Any  # transformers' class for the task
    config: Any
    tokenizer: Any
    weights: dict[str, Tensor]  # without any head

    def with_new_head(self, seed: int) -> Any:
        torch.manual_seed(seed)
        network = self.kind.from_config(copy.deepcopy(self.config), dtype=torch.float32)
        network.base_model.load_state_dict(self.weights, strict=False)  # A tagger has no pooler.
        return network


def load_all(names: tuple[str, ...], task: Task) -> list[Pretrained]:
    set_up_transformers(progress_bars=False)
    models = [load(name, task) for name in names]
    return [_start_of(names[0], task), *models] if len(names) == 1 and _is_run(names[0]) else models


def _is_run(name: str) -> bool:
    run = RunFolder(user_path(name))
    return run.settings.is_file() and run.checkpoints.is_dir()


def _start_of(name: str, task: Task) -> Pretrained:
    run = RunFolder(user_path(name))
    stored = read_json(run.settings) or {}
    origin = (stored["weights"] or stored["model"]) if stored["pretrained"] else "new weights"
    if Checkpoints(run).has_first():
        return replace(load(str(run.first), task), name=origin)
    if _is_run(origin) or _is_run(str(Path(origin).parent)):
        log.warning("%s began from %s, which is taken as it is now, and may have trained on since", name, origin)
    try:
        return _from_ours(origin, start_again(stored), task)
    except UserError as error:
        raise UserError(
            f"{name} began from a model that cannot be had now: {error} Or name the model to compare with before "
            f"the run, or give {Path(name, 'latest')} to score the run alone."
        ) from None


def load(name: str, task: Task) -> Pretrained:
    """Again, if a trainer pruned the checkpoint meanwhile."""
    while True:
        folder = hub.locate(name, CONFIG_FILES)
        if folder.is_file():
            raise UserError(f"{name} is a file, but a model is a folder. Give the folder that holds its weights.")
        source = str(folder) if user_path(name).exists() else name
        try:
            config = find_config(folder)
            is_theirs = config.name == "config.json" and b'"model_type"' in config.read_bytes()
            model = _from_files(name, source, task) if is_theirs else _from_ours(name, load_model(source), task)
        except (UserError, OSError):
            if folder.exists():
                raise
        else:
            if folder.exists():
                return model


def _from_ours(name: str, model: Model, task: Task) -> Pretrained:
    """For what transformers cannot read as it is, such as bert4torch's folders, or a size."""
    with TemporaryDirectory() as folder:
        Snapshot.of(model).write(Path(folder))
        return _from_files(name, folder, task)


def _from_files(name: str, source: str, task: Task) -> Pretrained:
    tokenizer = _tokenizer(name, source, task)
    try:
        with out_of_memory.explaining(f"loading {name}", "Free some, or compare fewer or smaller models."):
            return _for_task(name, source, tokenizer, task)
    except UserError:
        raise
    except Exception as error:  # Each file format and each model's code raises its own.
        kind = "tagger" if task.kind == "tags" else "classifier"
        raise UserError(
            f"transformers cannot make a {kind} of {name} ({cause_of(error)}). "
            "Check that it is a language model, and that its files are whole."
        ) from error


def _for_task(name: str, source: str, tokenizer: Any, task: Task) -> Pretrained:
    body, weights = _body(name, source)
    check_embeddings(name, body, tokenizer)
    tokenizer.model_max_length = min(_LONGEST, context_length(body, tokenizer))
    config = body.config
    config.id2label = dict(enumerate(task.labels))
    config.label2id = {label: number for number, label in enumerate(task.labels)}
    config.pad_token_id = tokenizer.pad_token_id
    config.problem_type = f"{'multi' if task.kind == 'classes' else 'single'}_label_classification"
    if getattr(config, "type_vocab_size", 0) < 2:  # Its tokenizer may be of a class that numbers a pair's texts.
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    kind = AutoModelForTokenClassification if task.kind == "tags" else AutoModelForSequenceClassification
    _try_out(model := Pretrained(name, kind, config, tokenizer, weights))
    return model


def _body(name: str, source: str) -> tuple[Any, dict[str, Tensor]]:
    """The network without a head, and copies of the weights that its file has."""
    options = hub.for_transformers(source) | {"trust_remote_code": False, "use_kernels": False}  # Both are hub code.
    body, report = AutoModel.from_pretrained(**options, dtype=torch.float32, output_loading_info=True)
    missing = report["missing_keys"]
    if body.config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder model. Give a masked or a causal language model.")
    if lacking := sorted(key for key in missing if not key.startswith("pooler.")):
        raise UserError(f"{name} has no weights for {lacking[0]}. Check that its files are whole.")
    return body, {key: tensor.clone() for key, tensor in body.state_dict().items() if key not in missing}


def _tokenizer(name: str, source: str, task: Task) -> Any:
    """As pretraining reads it, so that a model and a run from it cut a text into the same tokens."""
    try:
        ours = Tokenizer.load(source)
    except UserError as error:
        raise UserError(f"{name} has no usable tokenizer. {error}") from error
    if task.kind == "tags" and isinstance(ours.backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        ours.backend.pre_tokenizer.add_prefix_space = True  # Or each word would look like the end of the one before.
    with TemporaryDirectory() as folder:
        for file, data in ours.files().items():
            Path(folder, file).write_bytes(data)
        tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


@torch.no_grad()
def _try_out(model: Pretrained) -> None:
    if not model.with_new_head(0)(input_ids=torch.tensor([[0, 0]])).logits.isfinite().all():
        raise UserError(f"{model.name} computes values that are not finite. Use an earlier checkpoint.")
