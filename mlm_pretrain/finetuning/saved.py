"""A fine-tuned model's folder: writing it with its card, and scoring it again."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from mlm_pretrain.common import counted, formatting, hub
from mlm_pretrain.common.formatting import short_paths
from mlm_pretrain.config.commands import Eval
from mlm_pretrain.config.finetune import Finetune, TaskSettings
from mlm_pretrain.config.serving import Loading
from mlm_pretrain.finetuning.comparison import legend, rows_of
from mlm_pretrain.finetuning.fitting import Fitted
from mlm_pretrain.reports.markdown import as_table, as_text
from mlm_pretrain.serving.classifier import COLUMNS, Classifier
from mlm_pretrain.serving.source import Source
from mlm_pretrain.tasks.choosing import Choice
from mlm_pretrain.tasks.examples import Example, Labelled
from mlm_pretrain.tasks.scores import outcome_of
from mlm_pretrain.tasks.task import Task, read_test_file

_USE = """\
```python
from transformers import pipeline

pipeline({task}, {name}{options})({example})
```"""


def save(fitted: Fitted, task: Task, comparison: dict[str, Any], settings: Finetune, folder: Path) -> None:
    given = {name: getattr(settings, name) or "" for name in ("text_field", "label_field")}
    numbered = {name: fields for name, fields in given.items() if fields[:1].isdecimal()}
    setattr(
        fitted.network.config,
        COLUMNS,
        task.columns._asdict() | {"separator": settings.label_separator, "numbered": numbered},
    )
    fitted.network.save_pretrained(folder)
    fitted.tokenizer.save_pretrained(folder)
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read.
    (folder / "README.md").write_bytes(_card(task, comparison, settings).encode())


def _card(task: Task, comparison: dict[str, Any], settings: Finetune) -> str:
    """It has the labels' names, but none of the user's texts or folders."""
    assert settings.save
    name, base, result = settings.save.resolve().name, settings.models[-1], comparison["models"][-1]
    kind = "token-classification" if task.kind == "tags" else "text-classification"
    header = ["library_name: transformers", f"pipeline_tag: {kind}"]
    header += [] if os.path.exists(os.path.expanduser(base)) else [f"base_model: {json.dumps(hub.split(base)[0])}"]
    story = f"{short_paths(base)}, fine-tuned with mlm-pretrain on {counted(len(task.train), 'labelled example')}."
    if guessed := result.get("model_labelled"):
        teacher = short_paths(settings.teacher or "itself")
        story += f" It also learned from {counted(guessed, 'model-labelled text')}, whose labels are by {teacher}."
    if not settings.test:
        story += " The scores are of models that learned from a part of these examples."
    options = {"tags": ', aggregation_strategy="first"', "classes": ", top_k=None"}.get(task.kind, "")
    example = '{"text": "A text.", "text_pair": "Another."}' if len(task.columns.texts) > 1 else '"A text."'
    titles, *rows = rows_of(
        comparison | {"models": [one | {"model": short_paths(one["model"])} for one in comparison["models"]]}
    )
    sections = [
        "\n".join(["---", *header, "tags:", "- mlm-pretrain", "---"]),
        *(f"# {as_text(name)}", as_text(story), "## Scores", as_table(titles, rows), legend(comparison)),
        *("## Labels", as_text(", ".join(task.labels)), "## Use"),
        _USE.format(
            task=json.dumps(kind),
            name=json.dumps(formatting.printable(name), ensure_ascii=False),
            options=options,
            example=example,
        ),
    ]
    return "\n\n".join(sections) + "\n"


def evaluate_classifier(arguments: Eval, device: torch.device) -> tuple[dict[str, Any], str]:
    """The figures, and the same in words."""
    model = Source(arguments.model, Loading(device="cpu")).current.model  # A GPU would round its weights.
    assert isinstance(model, Classifier)
    config, given = (
        model.network.config,
        {name: getattr(arguments, name) for name in ("text_field", "label_field", "encoding")},
    )
    columns = dict(getattr(config, COLUMNS, {"texts": [], "labels": [], "unused": [], "separator": None}))
    given |= {name: given[name] or fields for name, fields in columns.pop("numbered", {}).items()}
    settings = TaskSettings(
        train=Path(arguments.model), test=arguments.data, label_separator=columns.pop("separator"), **given
    )
    known = [Example(0, (), (label,)) for label in config.id2label.values()]
    task = read_test_file(settings, Labelled(model.task, Choice(**columns), known))
    outcome = outcome_of(task.test, Fitted(model.network.to(device), model.tokenizer).answers(task.test))
    scores = {"metric": task.metric, "score": outcome.score, "macro_f1": outcome.macro_f1, "examples": len(task.test)}
    macro = "" if outcome.macro_f1 is None else f", macro F1 {100 * outcome.macro_f1:.2f}"
    return (
        scores,
        f"{task.metric.replace('_f1', ' F1')} {100 * outcome.score:.2f}{macro} on {counted(len(task.test), 'example')}",
    )
