"""The model card of an exported checkpoint, in the model hub's format."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlm_pretrain.common import BadShard, counted, formatting, hub
from mlm_pretrain.config.families import FAMILIES
from mlm_pretrain.config.train import OptimizingSettings
from mlm_pretrain.reports.totals import by_source, mean_loss
from mlm_pretrain.run.checkpoints import LIVE_WEIGHTS, read_progress, step_folders
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.journal import Journal, Line
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.format import Manifest

_MOST_SOURCES = 30

_USE = """\
```python
from transformers import AutoTokenizer, {auto_class}

tokenizer = AutoTokenizer.from_pretrained({name})
model = {auto_class}.from_pretrained({name})
```"""
_USE_BERT4TORCH = """\
```python
from bert4torch.models import build_transformer_model

model = build_transformer_model(checkpoint_path={name}{head})
```"""
_USE_FOR_SENTENCES = """\
```python
from sentence_transformers import SentenceTransformer

vectors = SentenceTransformer({name}).encode(["A sentence."])
```

Its pooling, later modules and length limit are the base model's. Only the language model was trained, which moves the
vectors: train it on pairs of texts again before you rely on them, and compute any stored vectors anew."""


def model_card(run: RunFolder, step: int, name: str, model: Path, blend: float = 0.0) -> str:
    """It tells of the run up to `step`, however far that has come since. `model` is the folder that it is for."""
    settings, config = read_json(run.settings) or {}, json.loads((model / "config.json").read_bytes())
    steps = [line for line in Journal(run.metrics).read() if line["step"] <= step]
    folder = run.checkpoints / f"step-{step}"  # A milestone does not say, so the settings must.
    averaged = (folder / LIVE_WEIGHTS).exists() if folder.exists() else bool(settings.get("continual"))
    masked = config["model_type"] not in FAMILIES or FAMILIES[config["model_type"]].objective == "mlm"
    library, task, uses = "transformers", "fill-mask" if masked else "text-generation", [_USE]
    if (model / "bert4torch_config.json").exists():
        uses.append(_USE_BERT4TORCH)
    if (model / "modules.json").exists():
        library, task, uses = "sentence-transformers", "sentence-similarity", [_USE_FOR_SENTENCES, *uses]
    header = [f"library_name: {library}", f"pipeline_tag: {task}"]
    quoted = json.dumps(formatting.printable(name), ensure_ascii=False)
    if settings["pretrained"] and not settings["weights"] and not os.path.isabs(settings["model"]):
        header.append(f"base_model: {json.dumps(hub.split(settings['model'])[0])}")
    auto_class, head = ("AutoModelForMaskedLM", ", with_mlm=True") if masked else ("AutoModelForCausalLM", "")
    sections = [
        "\n".join(["---", *header, "tags:", "- mlm-pretrain", "---"]),
        f"# {_text(name)}",
        f"A `{config['architectures'][0]}`, trained with mlm-pretrain. Its weights are in {config['dtype']}.",
        "## Training",
        _table(["", ""], _training(settings, steps, step, blend, averaged=averaged)),
        "## Data",
        _table(["Source", "Shards", "Records", "Tokens"], _data(run, settings, steps, step)),
        "## Held-out loss",
        _held_out(run, step),
        "## Use",
        *(use.format(auto_class=auto_class, head=head, name=quoted) for use in uses),
    ]
    return "\n\n".join(sections) + "\n"


def _training(
    settings: dict[str, Any], steps: Sequence[Line], step: int, blend: float, *, averaged: bool
) -> Iterator[list[str]]:
    model = formatting.short_paths(settings["model"])
    if settings["weights"]:
        yield ["Base model", f"{model}, with the weights of {formatting.short_paths(settings['weights'])}"]
    else:
        yield ["Base model", model if settings["pretrained"] else f"none: from scratch, in the shape of {model}"]
    cut = OptimizingSettings(batch_size=settings["batch_size"], grad_accum=settings["grad_accum"])
    size = f"{cut.step_in_words} records" if cut.grad_accum == "auto" else counted(cut.step_size, "record")
    of = f" of {settings['max_steps']:,}" if settings["max_steps"] else ""
    yield ["Steps", f"{step:,}{of}, with {size} a step"]
    yield ["Tokens", f"{sum(line['tokens'] for line in steps):,}"]
    rate = f"peak learning rate {settings['lr']:g}, {counted(settings['warmup_steps'], 'step')} of warm-up"
    yield ["Recipe", f"{settings['recipe']}: {rate}, {settings['schedule']} schedule, seed {settings['seed']}"]
    if replayed := sum(line.get("replayed", 0) for line in steps):
        yield ["Old text", f"{counted(replayed, 'record')} came from replay or the anchor, and are not under Data"]
    if averaged:
        yield ["Weights", "a running average over the last steps"]
    if blend:
        yield ["Blend", f"{blend:.0%} of the base model's weights, which the losses here do not include"]
    if last := steps[-100:]:
        yield [
            "Training loss",
            f"{formatting.loss(mean_loss(last))} over the last {counted(len(last), 'step')}",
        ]


def _data(run: RunFolder, settings: dict[str, Any], steps: Sequence[Line], step: int) -> Iterator[list[str]]:
    trained = [line for line in Journal(run.ledger).read() if line["outcome"] == "trained"]
    shards = [line for line in trained if line["last_step"] <= step]
    part = {key: sum(s[key] for s in steps) - sum(s[key] for s in shards) for key in ("samples", "tokens")}
    part["tokens"] -= sum(line.get("replayed_tokens", 0) for line in steps)
    if part["samples"] > 0:  # The shards that the step ended in. How it divides among several is not recorded.
        named = [line["source"] for line in trained if line["first_step"] <= step < line["last_step"]]
        named += _claimed_sources(settings, run, step, {line["claim"] for line in trained})
        source = " and ".join(dict.fromkeys(filter(None, named))) or None
        shards.append(part | {"source": source, "loss": None})
        shards += [{"source": source, "loss": None, "samples": 0, "tokens": 0}] * (len(named) - 1)
    sources = by_source(shards)
    for total in sources[:_MOST_SOURCES]:
        source = formatting.short_paths(total["source"] or "not named")
        yield [source, *(f"{total[key]:,}" for key in ("shards", "samples", "tokens"))]
    if rest := sources[_MOST_SOURCES:]:
        sums = (f"{sum(total[key] for total in rest):,}" for key in ("shards", "samples", "tokens"))
        yield [counted(len(rest), "other source"), *sums]


def _claimed_sources(settings: dict[str, Any], run: RunFolder, step: int, retired: set[int]) -> Iterator[str | None]:
    """Of the shards that were begun by `step` and have not retired, and so are not in the ledger."""
    claims = Claims(Path(settings["spool"]), settings["run_id"])
    with suppress(OSError, ValueError, IndexError, BadShard):  # They may have been released, or the spool be elsewhere.
        for number, tally in read_progress(step_folders(run.checkpoints)[-1]).open.items():
            if tally.first_step <= step and number not in retired:
                yield Manifest.read(claims.stem(number)).source


def _held_out(run: RunFolder, step: int) -> str:
    sets = Scores([line for line in Journal(run.evaluations).read() if line["step"] <= step]).sets
    if not sets:
        return "It was not evaluated while it trained. `mlm-pretrain eval` scores it on a text."
    rows = []
    for name, lines in sets.items():
        losses = (f"{formatting.loss(line['loss'])} at step {line['step']:,}" for line in (lines[0], lines[-1]))
        rows.append([name, *losses, f"{lines[-1]['accuracy']:.1%}", f"{lines[-1]['labels']:,}"])
    return _table(["Set", "First", "Last", "Accuracy", "Labels"], rows)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *(list(map(_text, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _text(text: str) -> str:
    """Keep a name from being read as Markdown or HTML. An underscore within a word is neither."""
    return re.sub(r"[\\`*|<>\[\]&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", formatting.printable(text))
