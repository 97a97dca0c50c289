"""Small causal models made by transformers, with a tokenizer like GPT-2's, and what transformers computes."""

import functools
import json

import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

from mlm_pretrain.text.records import CausalRecord
from tests.text.samples import documents

FAMILIES = ["gpt2", "llama"]
VOCABULARY, POSITIONS = 301, 40
END, EOS = "<|endoftext|>", 300  # also the pad token; id 0 is "!"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"

_SHAPES = {
    "gpt2": {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": POSITIONS},
    "llama": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "max_position_embeddings": POSITIONS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rope_theta": 50.0,
    },
}


@functools.cache
def backend():
    made = tokenizers.Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=EOS, initial_alphabet=alphabet, show_progress=False)
    made.train_from_iterator(documents(100), trainer)
    made.add_special_tokens([END])
    assert (made.token_to_id("!"), made.token_to_id(END)) == (0, EOS)
    return made


def write_tokenizer(folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    backend().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_peer(folder, family="gpt2", **settings):
    """Save a transformers model in which every parameter matters, and return it."""
    shape = _SHAPES[family] | {"vocab_size": VOCABULARY, "bos_token_id": EOS, "eos_token_id": EOS} | settings
    torch.manual_seed(0)
    peer = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **shape))
    for parameter in peer.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.2)
    peer.save_pretrained(folder)
    write_tokenizer(folder, eos_token=END, pad_token=END, chat_template=TEMPLATE)
    return peer.eval()


def make_records(lengths, seed=0):
    """Random records, full of id 0 and of the end token, in which they also end."""
    rng = np.random.default_rng(seed)
    rows = (np.where(rng.random(n) < 0.3, rng.choice([0, EOS], n), rng.integers(VOCABULARY, size=n)) for n in lengths)
    return [CausalRecord.of(np.append(row[:-1], (0, EOS)[index % 2])) for index, row in enumerate(rows)]


def run_peer(peer, records):
    """transformers' output for the records as one padded batch."""
    labels = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(record.ids) for record in records], True, -100)
    return peer(input_ids=labels.clamp(min=0), attention_mask=(labels >= 0).long(), labels=labels)


def gradient_error(model, peer):
    """The distance between the two gradients, relative to the norm of the peer's whole gradient."""
    family = model.architecture
    names = family.weight_names(model.network)
    ours = family.pack({names[name]: p.grad.cpu() for name, p in model.network.named_parameters()})
    theirs = {name: parameter.grad for name, parameter in peer.named_parameters()}
    assert ours.keys() == theirs.keys()
    found, expected = (torch.cat([side[name].flatten() for name in theirs]) for side in (ours, theirs))
    return ((found - expected).norm() / expected.norm()).item()


def assert_both_libraries_load(folder, ids, expected=None):
    """Returns transformers' model."""
    from bert4torch.models import build_transformer_model

    peer, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and peer.dtype == torch.float32
    with torch.no_grad():
        logits = peer(ids).logits
        found = build_transformer_model(checkpoint_path=str(folder), verbose=0).eval()([ids])
    torch.testing.assert_close(found, logits, atol=1e-3, rtol=0)
    if expected is not None:
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    return peer
