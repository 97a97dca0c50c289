"""The model card of an exported checkpoint, in the model hub's format."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from mlm_pretrain.common import counted, formatting, hub
from mlm_pretrain.config.families import EMBEDDING, FAMILIES
from mlm_pretrain.config.features import Features
from mlm_pretrain.config.train import OptimizingSettings
from mlm_pretrain.reports.judging import judge
from mlm_pretrain.reports.markdown import as_table, as_text
from mlm_pretrain.reports.totals import by_source, describe_loss, in_steps, recent_loss
from mlm_pretrain.run.checkpoints import LIVE_WEIGHTS
from mlm_pretrain.run.evaluations import downsample
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.journal import Journal, Line
from mlm_pretrain.run.metric import TASK, score_in
from mlm_pretrain.run.partly_trained import partly_trained
from mlm_pretrain.run.scores import Scores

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
```"""
_VECTORS_MOVED = "Its vectors are not the base model's, so any stored vectors must be computed again."
_VECTORS_HARMED = " Only the language model was trained, which makes them worse."


def model_card(run: RunFolder, step: int, name: str, model: Path, blend: float = 0.0) -> str:
    """It tells of the run up to `step`, however far that has come since. `model` is the folder that it is for."""
    settings, config = read_json(run.settings) or {}, json.loads((model / "config.json").read_bytes())
    sums = Counter[str]()
    for line in _up_to(step, run.metrics):
        sums.update({key: line.get(key, 0) for key in ("samples", "tokens", "replayed", "replayed_tokens")})
    folder = run.checkpoints / f"step-{step}"  # A milestone does not say, so the settings must.
    averaged = (folder / LIVE_WEIGHTS).exists() if folder.exists() else Features.of(settings).ema
    masked = config["model_type"] not in FAMILIES or FAMILIES[config["model_type"]].objective == "mlm"
    library, task, uses = "transformers", "fill-mask" if masked else "text-generation", [_USE]
    if (model / "bert4torch_config.json").exists():
        uses.append(_USE_BERT4TORCH)
    if (model / "modules.json").exists():
        library, task, uses = "sentence-transformers", "sentence-similarity", [_USE_FOR_SENTENCES, *uses]
        uses[1:] = [
            _VECTORS_MOVED + _VECTORS_HARMED * (settings["objective"] == "mlm"),
            *uses[1:] * (settings["objective"] != EMBEDDING),
        ]
    header = [f"library_name: {library}", f"pipeline_tag: {task}"]
    quoted = json.dumps(formatting.printable(name), ensure_ascii=False)
    if settings["pretrained"] and not settings["weights"] and not os.path.isabs(settings["model"]):
        header.append(f"base_model: {json.dumps(hub.split(settings['model'])[0])}")
    scores = Scores(downsample(run, _up_to(step, run.evaluations)))
    verdict = as_text(judge(scores, settings, step, is_final=True).text.replace("`", ""))
    auto_class, head = ("AutoModelForMaskedLM", ", with_mlm=True") if masked else ("AutoModelForCausalLM", "")
    sections = [
        "\n".join(["---", *header, "tags:", "- mlm-pretrain", "---"]),
        f"# {as_text(name)}",
        *[verdict] * (TASK in scores.sets),
        f"A `{config['architectures'][0]}`, trained with mlm-pretrain. Its weights are in {config['dtype']}.",
        "## Training",
        as_table(["", ""], _training(run, settings, sums, step, blend, averaged=averaged)),
        "## Data",
        as_table(["Source", "Shards", "Records", "Tokens"], _data(run, sums, step)),
        _held_out(scores, verdict),
        "## Use",
        *(use.format(auto_class=auto_class, head=head, name=quoted) for use in uses),
    ]
    return "\n\n".join(sections) + "\n"


def _up_to(step: int, journal: Path) -> Iterator[Line]:
    return takewhile(lambda line: line["step"] <= step, Journal(journal).forwards())


def _training(
    run: RunFolder, settings: dict[str, Any], sums: Counter[str], step: int, blend: float, *, averaged: bool
) -> Iterator[list[str]]:
    model = formatting.short_paths(settings["model"])
    if settings["weights"]:
        yield ["Base model", f"{model}, with the weights of {formatting.short_paths(settings['weights'])}"]
    else:
        yield ["Base model", model if settings["pretrained"] else f"none: from scratch, in the shape of {model}"]
    if teacher := settings.get("teacher"):
        yield ["Teacher", f"{formatting.short_paths(teacher)}, whose view of the training texts it learned"]
    cut = OptimizingSettings(batch_size=settings["batch_size"], grad_accum=settings["grad_accum"])
    size = f"{cut.step_in_words} records" if cut.grad_accum == "auto" else counted(cut.step_size, "record")
    of = f" of {settings['max_steps']:,}" if settings["max_steps"] else ""
    yield ["Steps", f"{step:,}{of}, with {size} a step"]
    yield ["Tokens", f"{sums['tokens']:,}"]
    rate = f"peak learning rate {settings['lr']:g}, {counted(settings['warmup_steps'], 'step')} of warm-up"
    yield ["Recipe", f"{settings['recipe']}: {rate}, {settings['schedule']} schedule, seed {settings['seed']}"]
    if replayed := sums["replayed"]:
        yield ["Old text", f"{counted(replayed, 'record')} came from replay or the anchor, and are not under Data"]
    if averaged:
        yield ["Weights", "a running average over the last steps"]
    if blend:
        yield ["Blend", f"{blend:.0%} of the base model's weights, which the losses here do not include"]
    if step:
        yield ["Training loss", describe_loss(recent_loss(run, step))]


def _data(run: RunFolder, sums: Counter[str], step: int) -> Iterator[list[str]]:
    sources = by_source(_shards(run, sums, step))
    for total in sources[:_MOST_SOURCES]:
        source = formatting.short_paths(total["source"] or "not named")
        yield [source, *(f"{total[key]:,}" for key in ("shards", "samples", "tokens"))]
    if rest := sources[_MOST_SOURCES:]:
        figures = (f"{sum(total[key] for total in rest):,}" for key in ("shards", "samples", "tokens"))
        yield [counted(len(rest), "other source"), *figures]


def _shards(run: RunFolder, sums: Counter[str], step: int) -> Iterator[Line]:
    """Those that retired by `step`, and then those that it ended in. How it divides among these is not recorded."""
    part = {"samples": sums["samples"], "tokens": sums["tokens"] - sums["replayed_tokens"]}
    begun = {shard["claim"]: shard["source"] for shard in partly_trained(run) if shard["first_step"] <= step}
    for line in Journal(run.ledger).forwards('"outcome": "trained"'):
        if line["last_step"] <= step:
            part = {key: left - in_steps(line, key) for key, left in part.items()}
            yield line
        elif line["first_step"] <= step:
            begun[line["claim"]] = line["source"]
    if part["samples"] > 0:
        source = " and ".join(dict.fromkeys(filter(None, begun.values()))) or None
        yield part | {"source": source}
        yield from [{"source": source, "samples": 0, "tokens": 0}] * (len(begun) - 1)


def _held_out(scores: Scores, verdict: str) -> str:
    if not (sets := {name: lines for name, lines in scores.sets.items() if name != TASK}):
        return "## Held-out loss\n\nIt was not evaluated while it trained. `mlm-pretrain eval` scores it on a text."
    rows = []
    for name, lines in sets.items():
        losses = (f"{formatting.loss(score_in(line))} at step {line['step']:,}" for line in (lines[0], lines[-1]))
        accuracy = f"{lines[-1]['accuracy']:.1%}" if "accuracy" in lines[-1] else "-"
        rows.append([name, *losses, accuracy, f"{lines[-1]['labels']:,}"])
    title = f"## Held-out {as_text(scores.metric_of(next(iter(sets))).name)}"
    table = as_table(["Set", "First", "Last", "Accuracy", "Labels"], rows)
    return "\n\n".join([title, *[verdict] * (TASK not in scores.sets), table])
