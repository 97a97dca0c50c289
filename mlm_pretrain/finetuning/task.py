"""Read a task's two files, and check that they belong together."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mlm_pretrain.common import UserError, counted, log
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.finetuning.conll import is_conll, read_conll
from mlm_pretrain.finetuning.entities import TAG
from mlm_pretrain.finetuning.examples import Example, some
from mlm_pretrain.finetuning.jsonl import is_json, read_jsonl
from mlm_pretrain.finetuning.tables import read_table

_LONG_SENTENCE = 1000  # words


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
    _check_training(settings.train, train, labels, tagging=tagging)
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
    if is_json(path, text):
        tagging, examples = False, read_jsonl(path, text, settings)
    elif is_conll(path, text):
        tagging, examples = True, read_conll(path, text, settings)
    else:
        tagging, examples = False, read_table(path, text, settings, known)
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


def _check_training(path: Path, examples: list[Example], labels: list[str], *, tagging: bool) -> None:
    """For files that can be read, but hardly mean what they say."""
    if len(labels) < 2:
        raise UserError(f"{path} has only the label {labels[0]!r}. Give examples of at least two.")
    if tagging:
        if sum(len(example.texts) for example in examples) > _LONG_SENTENCE * len(examples):
            log.warning("%s has few and very long sentences, so few steps. Put an empty line after each one.", path)
    elif all(TAG.fullmatch(tag) for label in labels for tag in label.split()) and any("-" in one for one in labels):
        raise UserError(
            f"{path} has tags such as {some(labels)}, but not in CoNLL columns. Put a word and its tag on each line, "
            "with a tab or a space between them, and an empty line after each sentence."
        )
    elif 2 * len(labels) > len(examples):
        log.warning("%s has fewer than two texts a label (%s). Is --label-field needed?", path, some(labels))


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
    share = f"{len(unseen):,} of {len(labels):,}"
    log.warning("%s No model can get these right (%s). Correct them, or add training examples.", found, share)
