"""Read a task's two files, and check that they belong together."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mlm_pretrain.common import UserError, counted, log
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.finetuning.conll import is_conll, read_conll
from mlm_pretrain.finetuning.examples import Example, some
from mlm_pretrain.finetuning.jsonl import is_json, read_jsonl
from mlm_pretrain.finetuning.tables import read_table


@dataclass(frozen=True)
class Task:
    tagging: bool
    train: list[Example]
    test: list[Example]
    labels: list[str]  # of the training file alone

    def describe(self) -> str:
        example, label = ("sentence", "tag") if self.tagging else ("text", "label")
        sizes = f"{counted(len(self.train), example)} to learn from and {len(self.test):,} to score on"
        return f"{sizes}, with {counted(len(self.labels), label)}"


def read_task(settings: TaskSettings) -> Task:
    tagging, train = read_examples(settings.train, settings)
    labels = sorted({label for example in train for label in example.labels}, key=_numbers_in_order)
    if len(labels) < 2:
        raise UserError(f"{settings.train} has only the label {labels[0]!r}. Give examples of at least two.")
    test_is_tagged, test = read_examples(settings.test, settings, labels)
    if test_is_tagged != tagging:
        tagged, labelled = (settings.train, settings.test) if tagging else (settings.test, settings.train)
        raise UserError(f"{tagged} has tagged words, but {labelled} has labelled texts. Give two files of one task.")
    if tagging and all(label == "O" for example in test for label in example.labels):
        raise UserError(f"{settings.test} has no entity, so there is no F1. Give a file with tags other than O.")
    task = Task(tagging, train, test, labels)
    _check_unseen_labels(task, settings)
    return task


def read_examples(path: Path, settings: TaskSettings, known: Collection[str] = ()) -> tuple[bool, list[Example]]:
    """Whether the file has tagged sentences, and its examples."""
    text = _read_text(path)
    if tagging := not is_json(path, text) and is_conll(path, text):
        examples = read_conll(path, text, settings)
    else:
        examples = read_jsonl(path, text, settings) if is_json(path, text) else read_table(path, text, settings, known)
    if not examples:
        raise UserError(f"{path} has no examples. Check the path.")
    return tagging, examples


def _read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not UTF-8 text. Save it as that (in Excel, CSV UTF-8)."
        ) from None
    if not text.strip():
        raise UserError(f"{path} is empty. Check the path.")
    return text


def _numbers_in_order(label: str) -> tuple[int, str]:
    """So that classes numbered from 0 keep their numbers in the model."""
    return len(label) if label.isdecimal() else 0, label


def _check_unseen_labels(task: Task, settings: TaskSettings) -> None:
    """A rare class may be absent from a small training file. If most labels are, the files spell them differently."""
    known = set(task.labels)
    labels = [
        (example.line + place, label)
        for example in task.test
        for place, label in enumerate(example.labels)
        if label != "O" or not task.tagging
    ]
    if not (unseen := [(line, label) for line, label in labels if label not in known]):
        return
    names = [*dict.fromkeys(label for _, label in unseen)]
    found = f"{settings.test} has labels that {settings.train} lacks: {some(names)}, first on line {unseen[0][0]}."
    if 2 * len(unseen) > len(labels):
        raise UserError(f"{found} Spell them as the training file does, which has {some(task.labels)}.")
    log.warning(
        "%s No model can get these right (%s of %s). Correct their spelling, or add training examples of them.",
        *(found, f"{len(unseen):,}", f"{len(labels):,}"),
    )
