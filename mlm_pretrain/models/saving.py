"""The contents of a model folder that both bert4torch and transformers load."""

import json

from torch import Tensor

from mlm_pretrain.models.model import Model
from mlm_pretrain.text.objectives import MLM


def model_files(model: Model) -> dict[str, bytes]:
    """Every file of the folder but model.safetensors."""
    ids = model.tokenizer.ids_by_role
    special = {f"{role}_id": ids.get(role) for role in ("pad_token", "bos_token", "eos_token")}
    # bert4torch knows the decoders' names, and has to transpose GPT-2's itself.
    mapping = {"mapping": _saved_names(model)} if model.objective is MLM else {}
    configs = {
        "config.json": special | model.architecture.for_transformers(),
        "bert4torch_config.json": model.architecture.for_bert4torch() | mapping,
    }
    files = {name: (json.dumps(config, indent=2) + "\n").encode() for name, config in configs.items()}
    return model.kept_files | model.tokenizer.files() | files


def model_tensors(model: Model) -> dict[str, Tensor]:
    """The live weights under transformers' names. Copy each before saving: an untied model lists one bias twice."""
    state = model.network.state_dict()
    return model.architecture.pack({saved: state[name] for name, saved in _saved_names(model).items()})


def _saved_names(model: Model) -> dict[str, str]:
    architecture = model.architecture
    names = architecture.weight_names(model.network)
    if architecture.tie_word_embeddings:
        names[f"{architecture.reference.output}.weight"] = architecture.embeddings
        if "mlmBias" in names:
            names["mlmDecoder.bias"] = names["mlmBias"]
    return names
