"""Small encoders of transformers' other families, in which every parameter matters."""

import copy

import torch
import transformers

from tests.models.samples import POSITIONS, VOCABULARY, write_vocabulary

_SHAPE = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 48}
_RELATIVE = {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["p2c", "c2p"]}
ENCODERS = {
    "modernbert": _SHAPE
    | {"num_hidden_layers": 4, "local_attention": 8, "pad_token_id": 0}
    | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
    "distilbert": {"dim": 32, "n_heads": 2, "n_layers": 2, "hidden_dim": 48},
    "deberta-v2": _SHAPE | _RELATIVE | {"position_buckets": 8, "share_att_key": True, "conv_kernel_size": 3},
    "deberta": _SHAPE | _RELATIVE,
    "albert": _SHAPE | {"embedding_size": 16},
    "electra": _SHAPE | {"embedding_size": 16},
    "ernie": _SHAPE | {"use_task_id": True},
    "mpnet": _SHAPE | {"max_position_embeddings": POSITIONS + 2},
    "roformer": _SHAPE,
    "longformer": _SHAPE | {"max_position_embeddings": POSITIONS + 2, "attention_window": 8},
}


def save_encoder(folder, family, **settings):
    values = {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS} | ENCODERS[family] | settings
    torch.manual_seed(0)
    peer = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(family, **values))
    for parameter in peer.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.2)
    peer.save_pretrained(folder)
    write_vocabulary(folder, "roberta" if peer.config.pad_token_id else "bert")
    if family == "roformer":  # Its own tokenizer is refused.
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    return peer.eval()


def gradient_error(model, peer):
    """The distance between the two gradients, relative to the norm of the peer's. They are paired as they are saved."""
    network = copy.deepcopy(model.network)
    for copied, original in zip(network.parameters(), model.network.parameters(), strict=True):
        copied.data = torch.zeros_like(original) if original.grad is None else original.grad
    ours = model.architecture.saved_tensors(network)
    theirs = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in peer.named_parameters()}
    found, expected = (torch.cat([side[name].flatten().cpu() for name in theirs]) for side in (ours, theirs))
    return ((found - expected).norm() / expected.norm()).item()
