"""Programs that a user might write. `scripts.py FUNCTION ARGUMENTS` prints the result; both are JSON."""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import runpy
import sys
import time
import typing
from pathlib import Path

import tokenizers
import torch
import transformers
from bert4torch.callbacks import Callback, CallbackList

import mlm_pretrain.cli
import producer.cli
from mlm_pretrain import TrainConfig, UserError, load_model, train


def make_models(folder):
    texts = runpy.run_path(str(Path(__file__).with_name("texts.py")))
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 66}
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


def train_until(words, step, ending, checkpoint):
    """The command line takes no callbacks, so the signal comes from bert4torch's list of them."""
    on_batch_end = CallbackList.on_batch_end

    def newest():
        return max((int(path.resolve().name[5:]) for path in Path().glob("**/latest")), default=0)

    def signal_at_the_step(self, global_step, *rest):
        if global_step + 1 == step:
            while newest() < checkpoint:  # Another thread writes it.
                time.sleep(0.01)
            os.kill(os.getpid(), ending)
        on_batch_end(self, global_step, *rest)

    CallbackList.on_batch_end = signal_at_the_step
    sys.exit(mlm_pretrain.cli.main(["train", *words]))


def train_with_hooks(settings, stop_at):
    calls, watcher = {}, Callback()

    def note(hook):
        def called(*arguments, **named):
            *counts, logs = *arguments, *named.values()
            calls.setdefault(hook, []).append({"counts": counts, "logs": dict(logs or {})})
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


def helps():
    def printed(main, *words):
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
            main([*words, "--help"])
        return out.getvalue()

    commands = re.findall(r"^  ([a-z-]+) ", printed(mlm_pretrain.cli.main), re.MULTILINE)
    return {name: printed(mlm_pretrain.cli.main, name) for name in commands} | {"produce": printed(producer.cli.main)}


def entry_points():
    sys.argv = ["program", "--no-such-flag"]
    trainer, produce = mlm_pretrain.cli.main, producer.cli.main
    return [trainer(["--version"]), trainer(), produce(["--no-such-flag"]), produce()]


def signatures():
    """Of each public name: its parameters' places and kinds, and whether they can be left out."""
    found = {}
    for name in mlm_pretrain.__all__:
        value, found[name] = getattr(mlm_pretrain, name), {}
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            for place, one in enumerate(inspect.signature(value).parameters.values()):
                place = None if one.kind is one.KEYWORD_ONLY else place
                found[name][one.name] = {"place": place, "kind": one.kind.name}
                found[name][one.name] |= {} if one.default is one.empty else {"optional": True}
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
