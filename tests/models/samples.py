"""Small models made by transformers, records for them, and what transformers computes from both."""

from pathlib import Path

import numpy as np
import torch
import transformers

from mlm_pretrain.config.recipes import dropout_for, resolve
from mlm_pretrain.config.train import DeviceSettings, ModelSettings, OptimizingSettings, TrainConfig
from mlm_pretrain.models.loading import start_model
from mlm_pretrain.objectives import build_objective
from mlm_pretrain.objectives.base import ObjectiveSettings
from mlm_pretrain.text.records import Record
from mlm_pretrain.training.step import Learner, LearnerSettings

FAMILIES = ["bert", "roberta", "xlm-roberta"]
VOCABULARY, POSITIONS = 120, 40
CPU = torch.device("cpu")


def write_vocabulary(folder, family="bert", size=VOCABULARY):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    if family != "bert":
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(special + [f"w{n}" for n in range(5, size)]) + "\n")
    return folder


def save_peer(folder, family="bert", **settings):
    """Save a transformers model in which every parameter matters, and return it."""
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 48}
    shape |= {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS, "layer_norm_eps": 1e-12}
    if family != "bert":
        shape |= {"max_position_embeddings": POSITIONS + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    torch.manual_seed(0)
    peer = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(family, **shape | settings))
    for parameter in peer.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.2)
    peer.save_pretrained(folder)
    write_vocabulary(folder, family)
    return peer.eval()


def make_records(lengths, seed=0, vocabulary=VOCABULARY):
    """Random records with uneven numbers of labels, at least one each."""
    rng = np.random.default_rng(seed)
    records = []
    for length in lengths:
        ids, labels = rng.integers(5, vocabulary, (2, length))
        chosen = rng.random(length) < rng.uniform(0.05, 0.4)
        chosen[rng.integers(length)] = True
        records.append(Record(ids, labels * chosen))
    return records


def settings(model, **options):
    plain = {"precision": "fp32", "grad_accum": 1, "continual": False, "micro_batch_tokens": None}
    return TrainConfig(model=str(model), **plain | {"spool": Path("spool"), "out": Path("run")} | options)


def start(model, **options):
    config = settings(model, **options)
    return start_model(config.only(ModelSettings), dropout_for(config), config.seed)


def make_learner(model, device=CPU, **options):
    config, started = settings(model, **options), start(model, **options)
    optimizing = resolve(config.only(OptimizingSettings), started.pretrained, started.architecture.hidden_size)
    objective = build_objective(started, config.only(ObjectiveSettings))
    hardware = config.only(DeviceSettings)
    return Learner(objective, LearnerSettings(optimizing, hardware, config.max_length, config.continual), device)


def train(learner, records, position=0, lr=1e-3):
    return learner.step(learner.prepare(records, position), lr)


def run_peer(peer, records):
    """transformers' output for the records as one padded batch."""
    ids = torch.full((len(records), max(len(record.ids) for record in records)), peer.config.pad_token_id)
    labels, mask = torch.full_like(ids, -100), torch.zeros_like(ids)
    for row, record in enumerate(records):
        ids[row, : len(record.ids)] = torch.from_numpy(record.ids)
        labels[row, : len(record.ids)] = torch.from_numpy(np.where(record.labels, record.labels, -100))
        mask[row, : len(record.ids)] = 1
    return peer(input_ids=ids, attention_mask=mask, labels=labels)


def assert_same_logits(model, peer):
    (record,) = make_records([17])
    ids = torch.from_numpy(record.ids)[None]
    ours = model.network.eval()([ids, torch.zeros_like(ids)])[-1]
    torch.testing.assert_close(ours, peer(ids).logits, atol=1e-4, rtol=0)


def gradient_error(model, peer):
    """The distance between the two gradients, relative to the norm of the peer's whole gradient."""
    names = model.architecture.weight_names(model.network)
    theirs = dict(peer.named_parameters(remove_duplicate=False))
    names["mlmBias"] = names["mlmDecoder.bias"]
    pairs = [
        (p.grad.cpu(), theirs[names[name]].grad) for name, p in model.network.named_parameters() if p.requires_grad
    ]
    assert len(pairs) == sum(parameter.grad is not None for parameter in peer.parameters())
    ours, expected = (torch.cat([gradient.flatten() for gradient in side]) for side in zip(*pairs, strict=True))
    return ((ours - expected).norm() / expected.norm()).item()


def weights_of(model):
    return {name: tensor.clone() for name, tensor in model.network.state_dict().items()}


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
