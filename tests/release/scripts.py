"""Programs that a user might write. `scripts.py FUNCTION ARGUMENTS` prints the result; both are JSON."""

import dataclasses
import inspect
import json
import os
import runpy
import signal
import sys
import threading
import time
import typing
from pathlib import Path

import tokenizers
import torch
import transformers
from bert4torch.callbacks import Callback

import mlm_pretrain.cli
import producer.cli
from mlm_pretrain import TrainConfig, UserError, load_model, train


def make_models(folder):
    texts = runpy.run_path(str(Path(__file__).with_name("texts.py")))
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": 66}
    shape |= {"vocab_size": 400, "initializer_range": 0.3}
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(texts["documents"](5000), 400, special_tokens=special, show_progress=False)
    roles = dict(zip(["bos_token", "pad_token", "eos_token", "unk_token", "mask_token"], special, strict=True))
    ends = {"bos_token_id": 0, "eos_token_id": 2}
    torch.manual_seed(0)
    for family, kind, settings in [
        ("bert", "MaskedLM", {"intermediate_size": 32, "vocab_size": len(texts["VOCABULARY"])}),
        ("gpt2", "CausalLM", ends),
        ("llama", "CausalLM", {"intermediate_size": 32, "num_key_value_heads": 1, **ends}),
        ("roberta", "MaskedLM", {"intermediate_size": 32, "type_vocab_size": 1}),
        ("xlm-roberta", "MaskedLM", {"intermediate_size": 32, "type_vocab_size": 1}),
    ]:
        config, target = transformers.AutoConfig.for_model(family, **shape | settings), Path(folder, family)
        getattr(transformers, f"AutoModelFor{kind}").from_config(config).save_pretrained(target)
        if family == "bert":
            (target / "vocab.txt").write_text("\n".join(texts["VOCABULARY"]) + "\n", encoding="utf-8")
            continue
        if family == "roberta":
            backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0), True, False)
        template = {"chat_template": "{% for m in messages %}{{ m.content }}|{% endfor %}"} if family == "llama" else {}
        backend.save(str(target / "tokenizer.json"))
        (target / "tokenizer_config.json").write_text(json.dumps(roles | template))


def train_and_die(settings, step, checkpoint):
    """SIGKILL after that step, once other threads have written that checkpoint and set the bad shard aside."""

    class Die(Callback):
        def on_batch_end(self, global_step, local_step, logs):
            if logs["step"] == step:
                while (
                    Path(settings["out"], "latest").resolve().name != f"step-{checkpoint}"
                    or not Path(settings["spool"], "quarantine/train_bad.dat").exists()
                    or "quarantined" not in Path(settings["out"], "shards.jsonl").read_text()
                ):
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)

    train(TrainConfig(**settings), [Die()])


def train_and_hang(settings):
    class Hang(Callback):
        def on_batch_begin(self, *_):
            print("hanging", file=sys.stderr, flush=True)
            threading.Event().wait()

    train(TrainConfig(**settings), [Hang()])


def train_with_hooks(settings, stop_at):
    calls, watcher = [], Callback()

    def note(hook):
        def called(*arguments, **named):
            *counts, logs = *arguments, *named.values()
            calls.append([hook, counts, dict(logs or {})])
            if hook == "on_batch_end" and logs["step"] == stop_at:
                watcher.trainer.stop_training = True

        return called

    for hook in [name for name in dir(Callback) if name.startswith("on_")]:
        setattr(watcher, hook, note(hook))
    latest = train(TrainConfig(**settings), callbacks=[watcher])
    return {
        "calls": calls,
        "latest": repr(latest),
        "model": {name: list(parameter.shape) for name, parameter in watcher.model.named_parameters()},
        "optimizer": [group["lr"] for group in watcher.optimizer.param_groups],
        "params": watcher.params,
        "trainer": [watcher.trainer.config.lr, watcher.trainer.config.batch_size, watcher.trainer.progress.step],
        "default": type(TrainConfig(spool="spool", out="run", model="tiny").max_steps).__name__,
    }


def loaded(name, text):
    model = load_model(name)
    ids = torch.tensor([model.tokenizer.backend.encode(text).ids])
    outputs = model.network([ids, torch.zeros_like(ids)] if hasattr(model.network, "mlmBias") else [ids])
    return {
        "network": [type(model.network).__module__, model.network.training],
        "backend": isinstance(model.tokenizer.backend, tokenizers.Tokenizer),
        "logits": outputs[-1].flatten().tolist()[::50],
    }


def refusal(settings):
    try:
        train(TrainConfig(**settings))
    except UserError as error:
        return [base.__name__ for base in type(error).__mro__ if base.__module__ == "builtins"]


def locations():
    return [inspect.getfile(one) for one in (train, TrainConfig, load_model, producer.cli.main)]


def entry_points():
    sys.argv = ["program", "--no-such-flag"]
    trainer, produce = mlm_pretrain.cli.main, producer.cli.main
    return [trainer(["--version"]), trainer(), produce(["--no-such-flag"]), produce()]


def signatures():
    """Of each public name: its parameters' places, kinds and defaults."""
    found = {}
    for name in mlm_pretrain.__all__:
        value, found[name] = getattr(mlm_pretrain, name), {}
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            for place, one in enumerate(inspect.signature(value).parameters.values()):
                place = None if one.kind is one.KEYWORD_ONLY else place
                found[name][one.name] = [
                    place,
                    one.kind.name,
                    "required" if one.default is one.empty else repr(one.default),
                ]
    return found


def fields():
    """Of each field of TrainConfig: the types and the literal values that its annotation allows."""

    def alternatives(hint):
        if typing.get_origin(hint) in (None, tuple):
            return [str(hint)]
        return [one for part in typing.get_args(hint) for one in alternatives(part)]

    hints = typing.get_type_hints(TrainConfig)
    return {field.name: dict.fromkeys(alternatives(hints[field.name])) for field in dataclasses.fields(TrainConfig)}


def accepted(values):
    """What each field of TrainConfig makes of each of these values that it takes."""
    found = {field.name: {} for field in dataclasses.fields(TrainConfig)}
    for name in found:
        for value in values:
            try:
                config = TrainConfig(**{"spool": "spool", "out": "run", "model": "tiny", name: value})
            except UserError:
                continue
            found[name][repr(value)] = repr(getattr(config, name))
    return found | {"step_size": config.step_size}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
