"""Read a task's two files, and check that they belong together."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mlm_pretrain.common import UserError, counted, log
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.formats.loading import some
from mlm_pretrain.formats.tags import continued, entities
from mlm_pretrain.tasks import labels as spelling
from mlm_pretrain.tasks.choosing import Choice
from mlm_pretrain.tasks.examples import Example, Kind, Labelled, read_examples

_LONG_SENTENCE = 1000  # words
_HOLDS = {"class": "a label for each text", "classes": "several labels for a text", "tags": "tagged words"}


@dataclass(frozen=True)
class Task:
    kind: Kind
    train: list[Example]
    test: list[Example]
    labels: list[str]  # of the training file alone
    columns: Choice = Choice([], [], [])  # the same

    @property
    def metric(self) -> str:
        return {"class": "accuracy", "classes": "micro_f1", "tags": "entity_f1"}[self.kind]

    def describe(self) -> str:
        example, label = ("sentence", "tag") if self.kind == "tags" else ("text", "label")
        tested = f" and {len(self.test):,} to score on" if self.test else ""
        return f"{counted(len(self.train), example)} to learn from{tested}, with {counted(len(self.labels), label)}"


def read_task(settings: TaskSettings) -> Task:
    _say_what_was_taken(settings.train, train := read_examples(settings.train, settings))
    return read_test_file(settings, train) if settings.test else _task(settings.train, train, [])


def read_test_file(settings: TaskSettings, train: Labelled) -> Task:
    """For a saved model, `train` has an example without a text for each label."""
    assert settings.test
    _say_what_was_taken(settings.test, test := read_examples(settings.test, settings, train))
    if train.kind != test.kind or len(train.columns.texts) not in (0, len(test.columns.texts)):
        first, second = ("pairs with " * (len(one.columns.texts) > 1) + _HOLDS[one.kind] for one in (train, test))
        raise UserError(f"{settings.train} has {first}, but {settings.test} has {second}. Give two files of one task.")
    _check_test(settings, task := _task(settings.train, train, test.examples))
    return task


def _task(path: Path, train: Labelled, test: list[Example]) -> Task:
    learn_from, score_on = _spelled_alike(train.examples, test)
    labels = set(_labels(learn_from))
    if train.kind == "tags":
        labels |= {"O", *map(continued, labels)}
    task = Task(train.kind, learn_from, score_on, sorted(labels, key=_numbers_in_order), train.columns)
    if learn_from[0].texts:
        _check_training(path, task)
    return task


def _labels(examples: Iterable[Example]) -> list[str]:
    return [label for example in examples for label in example.labels]


def _say_what_was_taken(path: Path, file: Labelled) -> None:
    example = next((one for one in file.examples if set(one.labels) - {"O"}), file.examples[0])
    answers, (text, *_), words = [*example.labels], example.texts, example.words
    if file.kind == "tags":
        in_order = sorted(entities(answers), key=lambda entity: entity[1])
        answers = [f"{text[words[first][0] : words[last][1]]}: {kind}" for kind, first, last in in_order]
    shown = map(some, (file.columns.texts, file.columns.labels, example.texts, answers))
    log.info("%s: text from column %s and labels from %s, such as %s with %s", path, *shown)


def _spelled_alike(train: list[Example], test: list[Example]) -> list[list[Example]]:
    """A class has the spelling that is commonest in the training file."""
    usual = spelling.usual_spellings(_labels(test)) | spelling.usual_spellings(_labels(train))
    names = {label: usual[spelling.key(label)] for label in dict.fromkeys(_labels(train + test))}
    if changed := [f"{label} is {name}" for label, name in names.items() if label != name]:
        log.warning("labels that differ only in case, spacing or a .0 are one class: %s", some(changed))

    def respelled(example: Example) -> Example:
        labels = [names[label] for label in example.labels]
        return example._replace(labels=tuple(labels if example.words else dict.fromkeys(labels)))

    return [[*map(respelled, examples)] for examples in (train, test)]


def _numbers_in_order(label: str) -> tuple[int, str]:
    """So that classes numbered from 0 keep their numbers in the model."""
    return len(label) if label.isdecimal() else 0, label


def _check_training(path: Path, task: Task) -> None:
    """For files that can be read, but hardly mean what they say."""
    if len(task.labels) < 2:
        raise UserError(f"{path} has only the label {some(task.labels)}. Give examples of at least two.")
    if task.kind != "tags" and "O" in task.labels and any(label.startswith(("B-", "B_")) for label in task.labels):
        raise UserError(
            f"{path} has tags, but no sentences. Put a word and its tag on each line, and then a blank one."
        )
    if sum(len(example.words) for example in task.train) > _LONG_SENTENCE * len(task.train):
        log.warning("%s has few and very long sentences, so few steps. Put an empty line after each one.", path)
    if task.kind == "class" and 2 * len(task.labels) > len(task.train):
        log.warning("%s has fewer than two texts a label (%s). Is --label-field needed?", path, some(task.labels))


def _check_test(settings: TaskSettings, task: Task) -> None:
    """A rare class may be absent from a small training file. If most labels are, the files name them differently."""
    labels = [(one.line, label) for one in task.test for label in one.labels if label != "O" or task.kind != "tags"]
    if not labels:
        raise UserError(f"{settings.test} has no entity, so there is no F1. Give a file with tags other than O.")
    if task.kind == "class" and len(labels) >= 20 and len({label for _, label in labels}) == 1:
        raise UserError(f"{settings.test} has no labels but {labels[0][1]!r}, a placeholder. Give a file that has.")
    known = set(task.labels)
    if not (unseen := [(line, label) for line, label in labels if label not in known]):
        return
    names = [*dict.fromkeys(label for _, label in unseen)]
    found = f"{settings.test} has labels that {settings.train} lacks: {some(names)}, first on line {unseen[0][0]}."
    if 2 * len(unseen) > len(labels):
        raise UserError(f"{found} Spell them as the training file does, which has {some(task.labels)}.")
    share = f"{len(unseen):,} of {len(labels):,}"
    log.warning("%s No model can get these right (%s). Correct them, or add training examples.", found, share)
