"""The contents of a model folder that both bert4torch and transformers load."""

import json

from torch import Tensor

from mlm_pretrain.models.model import Model


def model_files(model: Model) -> dict[str, bytes]:
    """Every file of the folder but model.safetensors."""
    special = {"bos_token_id": model.tokenizer.cls_id, "eos_token_id": model.tokenizer.sep_id}
    configs = {
        "config.json": model.architecture.for_transformers() | special,
        "bert4torch_config.json": model.architecture.for_bert4torch() | {"mapping": _saved_names(model)},
    }
    files = {name: (json.dumps(config, indent=2) + "\n").encode() for name, config in configs.items()}
    return model.tokenizer.files() | files


def model_tensors(model: Model) -> dict[str, Tensor]:
    """The live weights under transformers' names. Copy each before saving: an untied model lists one bias twice."""
    state = model.network.state_dict()
    return {saved: state[name] for name, saved in _saved_names(model).items()}


def _saved_names(model: Model) -> dict[str, str]:
    names = model.architecture.family.weight_names(model.network)
    if model.architecture.tie_word_embeddings:
        names["mlmDecoder.weight"] = names["embeddings.word_embeddings.weight"]
        names["mlmDecoder.bias"] = names["mlmBias"]
    return names
