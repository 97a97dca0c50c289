"""Learn from unlabelled text, by way of a teacher's guesses or the model's own, if that beats the labels alone."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from tqdm import tqdm

from mlm_pretrain.common import counted, log
from mlm_pretrain.config.finetune import TeachingSettings, TuningSettings
from mlm_pretrain.finetuning import plan
from mlm_pretrain.finetuning.fitting import Answerer, Fitted, Guess, Tuner
from mlm_pretrain.finetuning.linear_teacher import LinearTeacher
from mlm_pretrain.finetuning.pretrained import load
from mlm_pretrain.finetuning.unlabelled import pretrained_on
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.scores import Answer, Outcome, outcome_of
from mlm_pretrain.tasks.splitting import splits_of
from mlm_pretrain.tasks.task import Task
from mlm_pretrain.text.sentence_modules import is_embedding_model

Fit = Callable[[Sequence[Example], int], Fitted]  # on examples, with a seed

ALONE, GUESSES = "the labels alone", "model-labelled text"
_TRIAL_FOLDS = 4
# In standard errors. A slight gain is as likely a loss, unless the teacher is clearly better than the student.
_LEAST_GAIN, _CLEAR_LEAD = 0.5, 2.0
_TEACHERS_STEPS = 250  # at least. A larger model needs fewer than a small one.
_AT_A_TIME = 256  # texts to label


class Teaching:
    """`fits` is how often the chosen way will be fitted. They share what is left of the time."""

    def __init__(self, student: Tuner, task: Task, texts: list[Example], settings: TeachingSettings, fits: int) -> None:
        self._student, self._task, self._texts, self.teacher_name = student, task, texts, settings.teacher
        self._seconds, self._fits = 60 * settings.max_minutes, fits + 1
        self._teacher = _teacher_named(settings.teacher, student, task) if settings.teacher else None
        self._start = student
        self._lessons: dict[tuple[Example, ...], tuple[Answerer, list[Guess]]] = {}

    def choose(self, examples: Sequence[Example]) -> tuple[str, Fit]:
        """The way that does best on a part of the examples, when it learns from the others, with its name."""
        ways: dict[str, Fit] = {ALONE: self._student.fit}
        if not self._teacher:
            with self._share(1 / 2) as deadline:
                student, seconds = self._student, max(1.0, deadline - time.monotonic())
                model = pretrained_on(self._texts, student.model, self._task, seconds, str(student.device))
            if model:
                self._start = Tuner(model, student.settings, student.device)
                ways["pretraining"] = self._start.fit
        ways["pretraining and " * ("pretraining" in ways) + GUESSES] = self._with_guesses
        if not (splits := splits_of(examples, _TRIAL_FOLDS)):
            return ALONE, ways[ALONE]
        (learn_from, score_on), outcomes = splits[0], dict[str, Outcome]()
        for name, fit in ways.items():
            outcomes[name] = outcome_of(score_on, fit(learn_from, 0).answers(score_on))
            unseen = counted(len(score_on), "training example")
            log.info("on %s that it has not seen, with %s: %.1f%%", unseen, name, 100 * outcomes[name].score)
        best = max(outcomes, key=lambda name: outcomes[name].score)
        taught = self._teacher and outcome_of(score_on, self.lesson(learn_from)[0].answers(score_on))
        least = 0 if taught and taught.lead_over(outcomes[ALONE]) > _CLEAR_LEAD else _LEAST_GAIN
        best = best if outcomes[best].lead_over(outcomes[ALONE]) > least else ALONE
        log.info("so the result is trained with %s", best)
        return best, ways[best]

    def lesson(self, examples: Sequence[Example]) -> tuple[Answerer, list[Guess]]:
        """The teacher as it is fitted to these, and its guesses. A named one that is fine-tuned is so only once."""
        if isinstance(self._teacher, Tuner) and self._lessons:
            return next(iter(self._lessons.values()))
        if (key := tuple(examples)) not in self._lessons:
            teacher = self._teacher or self._start
            with self._share(1 / 4) as deadline:
                fitted = (
                    teacher.fit(examples, 0, deadline=deadline) if isinstance(teacher, Tuner) else teacher.fit(examples)
                )
            self._lessons[key] = fitted, self._guesses(fitted)
        return self._lessons[key]

    def _with_guesses(self, examples: Sequence[Example], seed: int) -> Fitted:
        _, guesses = self.lesson(examples)
        with self._share(1 / max(1, self._fits)) as deadline:
            self._fits -= 1
            return self._start.fit(examples, seed, guesses, deadline)

    def _guesses(self, teacher: Answerer) -> list[Guess]:
        answers: list[Answer] = []
        with (
            self._share(1 / 3) as deadline,
            tqdm(total=len(self._texts), desc="labelling", leave=False, unit="text", disable=None) as bar,
        ):
            while len(answers) < len(self._texts) and (not answers or time.monotonic() < deadline):
                answers += teacher.answers(self._texts[len(answers) : len(answers) + _AT_A_TIME], exact=False)
                bar.update(len(answers) - bar.n)
        if len(answers) < len(self._texts):
            log.warning("--max-minutes leaves time to label only %d of %d texts", len(answers), len(self._texts))
            del self._texts[len(answers) :]
        labelled = [
            (text._replace(labels=tuple(its.labels)), its) for text, its in zip(self._texts, answers, strict=True)
        ]
        if not self._teacher:
            labelled = _surer_half(labelled)
        if self._task.kind == "tags":
            labelled = _with_few_empty(labelled)
        log.info("model-labelled by %s: %s", self.teacher_name or "the model itself", counted(len(labelled), "text"))
        return [(text, its.chances if self._teacher and not text.words else None) for text, its in labelled]

    @contextmanager
    def _share(self, share: float) -> Iterator[float]:
        """The deadline for work that may take this share of the time that is left."""
        began = time.monotonic()
        yield began + share * max(0.0, self._seconds)
        self._seconds -= time.monotonic() - began


def _teacher_named(name: str, student: Tuner, task: Task) -> Tuner | LinearTeacher:
    """The student's settings would not suit a larger model."""
    if task.kind != "tags" and len(task.train[0].texts) == 1 and is_embedding_model(name):
        return LinearTeacher(name, task, student.device)
    epochs = plan.default_epochs(len(task.train), TuningSettings.batch_size, _TEACHERS_STEPS)
    teacher = Tuner(load(name, task), TuningSettings(epochs=epochs), student.device)
    teacher.check(task.train, "--train")
    return teacher


def _surer_half(labelled: Sequence[tuple[Example, Answer]]) -> list[tuple[Example, Answer]]:
    """Of each answer, or the classes that are easy would crowd out the others."""
    groups = defaultdict(list)
    for one in labelled:
        groups[frozenset(one[1].labels)].append(one)
    ordered = (sorted(group, key=lambda one: np.min(one[1].sureness), reverse=True) for group in groups.values())
    return [one for group in ordered for one in group[: -(-len(group) // 2)]]


def _with_few_empty(labelled: Sequence[tuple[Example, Answer]]) -> list[tuple[Example, Answer]]:
    """Most sentences of a corpus may have no entity, and would teach the student to find none."""
    empty, others = ([one for one in labelled if (set(one[1].labels) == {"O"}) == wanted] for wanted in (True, False))
    return others + empty[: len(others)]
