"""Score ways to fine-tune: on the test file, or else on parts of the training file."""

import time
from statistics import median
from typing import Any, NamedTuple

from mlm_pretrain.common import UserError, counted, log
from mlm_pretrain.finetuning.comparison import Result
from mlm_pretrain.finetuning.fitting import Answerer, Fitted, Tuner
from mlm_pretrain.finetuning.teaching import ALONE, GUESSES, Fit, Teaching
from mlm_pretrain.tasks.scores import Answer, outcome_of
from mlm_pretrain.tasks.splitting import splits_of
from mlm_pretrain.tasks.task import Task

_FOLDS, _ENOUGH_TO_SPLIT = 5, 1000  # examples
_TIMED = 30  # texts


class Entry(NamedTuple):
    result: Result
    fit: Fit
    fitted: Fitted  # with the first seed
    answers: list[Answer]  # the same, for the contest's `examples`


class Contest:
    """`results` has a row for each that has entered. With unlabelled text, they also have their sizes and speeds."""

    def __init__(self, task: Task, seeds: int, *, has_unlabelled: bool) -> None:
        self._task, self._seeds, self._shows_costs = task, seeds, has_unlabelled
        self._splits, self.method = [(task.train, task.test)], "the test file"
        if not task.test:
            self._splits, self.method = splits_of(task.train, _FOLDS), f"{_FOLDS}-fold cross-validation"
            if len(self._splits) < _FOLDS:
                raise UserError(f"--train has too few different texts to score on. Give at least {_FOLDS}, or --test.")
            if len(task.train) >= _ENOUGH_TO_SPLIT or has_unlabelled:
                self._splits, self.method = self._splits[:1], "a fifth of each class of the training file"
            log.info("there is no --test, so the score is from %s, with copies of a text on one side", self.method)
        self.examples = [example for _, score_on in self._splits for example in score_on]
        self.results: list[Result] = []

    def on_the_labels(self, tuner: Tuner) -> Entry:
        name, epochs = tuner.model.name, tuner.epochs(len(self._splits[0][0]))
        log.info("%s: %s at a rate of %g", name, counted(epochs, "epoch"), tuner.lr)
        entry = self._with_each_seed(name, tuner.fit, {"lr": tuner.lr, "epochs": epochs})
        self._add(entry.result, "alone", entry.fitted)
        return entry

    def with_unlabelled(self, teaching: Teaching, alone: Entry) -> Entry:
        """Adds any teacher, and then the result. That is the entry on the labels `alone`, if nothing beats it."""
        way, fit = teaching.choose(learn_from := self._splits[0][0])
        if teaching.teacher_name:
            teacher, _ = teaching.lesson(learn_from)
            outcome = outcome_of(self.examples, teacher.answers(self.examples))
            self._add(Result(teaching.teacher_name, {}, [outcome]), "teacher", teacher)
        entry = alone if way == ALONE else self._with_each_seed(alone.result.model, fit, {})
        guessed = len(teaching.lesson(learn_from)[1]) if GUESSES in way else 0
        self._add(entry.result, "result", entry.fitted, trained_with=way, model_labelled=guessed)
        return entry

    def _with_each_seed(self, name: str, fit: Fit, facts: dict[str, Any]) -> Entry:
        result, first = Result(name, facts, []), None
        for seed in range(self._seeds):
            answers = []
            for learn_from, score_on in self._splits:
                answers += (fitted := fit(learn_from, seed)).answers(score_on)
            first = first or Entry(result, fit, fitted, answers)
            result.outcomes.append(outcome := outcome_of(self.examples, answers))
            metric = self._task.metric.replace("_f1", " F1")
            log.info("%s, seed %d of %d: %s %.2f%%", name, seed + 1, self._seeds, metric, 100 * outcome.score)
        assert first
        return first

    def _add(self, result: Result, role: str, model: Answerer, **more: object) -> None:
        if self._shows_costs:
            costs = {"role": role, "parameters": model.size, "milliseconds": 1000 * self._seconds_a_text(model)}
            result = result._replace(facts=result.facts | more | costs)
        self.results.append(result)

    def _seconds_a_text(self, model: Answerer) -> float:
        """One at a time. A further space keeps a teacher from knowing the text already."""
        seconds = []
        for one in self.examples[:: -(-len(self.examples) // _TIMED)]:
            began = time.perf_counter()
            model.answers([one._replace(texts=tuple(f"{text} " for text in one.texts))])
            seconds.append(time.perf_counter() - began)
        return median(seconds)
