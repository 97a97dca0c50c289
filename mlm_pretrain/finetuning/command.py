"""Check the files and the models, fine-tune each model with each seed, and then learn from any unlabelled text."""

import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import Any

from mlm_pretrain.common import UserError, counted, files, formatting, log
from mlm_pretrain.common.program import show
from mlm_pretrain.config.finetune import Finetune, TaskSettings, TeachingSettings, TuningSettings
from mlm_pretrain.finetuning.comparison import Result, compare
from mlm_pretrain.finetuning.encoding import pipeline_joins
from mlm_pretrain.finetuning.fitting import Answerer, Fitted, Tuner
from mlm_pretrain.finetuning.mistakes import Mistakes
from mlm_pretrain.finetuning.pretrained import load_all
from mlm_pretrain.finetuning.saved import save
from mlm_pretrain.finetuning.teaching import ALONE, GUESSES, Fit, Teaching
from mlm_pretrain.finetuning.unlabelled import read_unlabelled
from mlm_pretrain.hardware import device as devices
from mlm_pretrain.models.export import staged
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.scores import Answer, outcome_of
from mlm_pretrain.tasks.splitting import splits_of
from mlm_pretrain.tasks.task import Task, read_task

_JOINED = "the score is not quite the pipeline's: with this tokenizer, that joins an entity to its neighbour in %s"
_FOLDS, _ENOUGH_TO_SPLIT = 5, 1000  # examples
_TIMED = 30  # texts


class _Test:
    """What the models are scored on: the test file, or else parts of the training file."""

    def __init__(self, task: Task, *, may_cross_validate: bool) -> None:
        self._task, self.splits, self.method = task, [(task.train, task.test)], "the test file"
        if not task.test:
            self.splits, self.method = splits_of(task.train, _FOLDS), f"{_FOLDS}-fold cross-validation"
            if len(self.splits) < _FOLDS:
                raise UserError(f"--train has too few different texts to score on. Give at least {_FOLDS}, or --test.")
            if len(task.train) >= _ENOUGH_TO_SPLIT or not may_cross_validate:
                self.splits, self.method = self.splits[:1], "a fifth of each class of the training file"
            log.info("there is no --test, so the score is from %s, with copies of a text on one side", self.method)
        self.examples = [example for _, score_on in self.splits for example in score_on]

    def run(self, name: str, fit: Fit, seeds: int, facts: dict[str, Any]) -> tuple[Result, Fitted, list[Answer]]:
        """Also the first seed's model, of the last split, and its answers."""
        outcomes, kept = [], []
        for seed in range(seeds):
            answers = []
            for learn_from, score_on in self.splits:
                answers += (fitted := fit(learn_from, seed)).answers(score_on)
            kept += [(fitted, answers)] * (not seed)
            outcomes.append(outcome_of(self.examples, answers))
            metric = self._task.metric.replace("_f1", " F1")
            log.info("%s, seed %d of %d: %s %.2f%%", name, seed + 1, seeds, metric, 100 * outcomes[-1].score)
        return Result(name, facts, outcomes), *kept[0]


def finetune(settings: Finetune) -> dict[str, Any]:
    """Return the comparison, as --json prints it."""
    task, device = read_task(settings.only(TaskSettings)), devices.choose_device(settings.device)
    test = _Test(task, may_cross_validate=not settings.unlabelled)
    with staged(settings.save.resolve(), "--save") if settings.save else nullcontext() as staging:
        tuners = [Tuner(model, settings.only(TuningSettings), device) for model in load_all(settings.models, task)]
        devices.tune(device)
        log.info("%s, on %s", task.describe(), devices.describe(device))
        _check(tuners, task, is_saved=bool(staging))
        teaching = _teaching(tuners[-1], task, settings)
        results = []
        fit: Fit = tuners[-1].fit
        for tuner in tuners:
            facts: dict[str, Any] = {"lr": tuner.lr, "epochs": tuner.epochs(len(test.splits[0][0]))}
            log.info(
                "%s: %s at a rate of %g",
                tuner.model.name,
                counted(tuner.epochs(len(test.splits[0][0])), "epoch"),
                tuner.lr,
            )
            result, fitted, answers = test.run(tuner.model.name, tuner.fit, settings.seeds, facts)
            results.append(_with_cost(result, "alone", fitted, test.examples) if teaching else result)
        if teaching:
            way, fit = teaching.choose(learn_from := test.splits[0][0])
            teacher, guesses = teaching.lesson(learn_from) if settings.teacher or GUESSES in way else (None, [])
            if teacher and settings.teacher:
                outcomes = [outcome_of(test.examples, teacher.answers(test.examples))]
                results.append(_with_cost(Result(settings.teacher, {}, outcomes), "teacher", teacher, test.examples))
            if way != ALONE:
                result, fitted, answers = test.run(result.model, fit, settings.seeds, {})
            facts = result.facts | {"trained_with": way, "model_labelled": len(guesses) * (GUESSES in way)}
            results.append(_with_cost(result._replace(facts=facts), "result", fitted, test.examples))
        comparison = compare(task, results, test.method, len(test.examples))
        if staging:
            save(fitted if task.test else fit(task.train, 0), task, comparison, settings, staging)
    if settings.save:
        what = "the first seed" if task.test else "a model that has learned from all the labels,"
        log.info("saved %s of %s in %s", what, tuners[-1].model.name, settings.save)
    _tell(Mistakes(test.examples, answers, task.labels), settings.mistakes_file)
    return comparison


def _check(tuners: Sequence[Tuner], task: Task, *, is_saved: bool) -> None:
    for tuner in tuners:
        tuner.check(task.train, "--train")
        tuner.check(task.test, "--test")
    sentences = task.test if is_saved and task.kind == "tags" else []
    if joined := sum(pipeline_joins(sentence, tuners[-1].model.tokenizer) for sentence in sentences):
        log.warning(_JOINED, counted(joined, "test sentence"))


def _teaching(student: Tuner, task: Task, settings: Finetune) -> Teaching | None:
    if not settings.unlabelled:
        return None
    texts, fits = (
        read_unlabelled(settings.unlabelled, task, settings.encoding),
        settings.seeds + bool(settings.save and not task.test),
    )
    return Teaching(student, task, texts, settings.only(TeachingSettings), fits)


def _with_cost(result: Result, role: str, model: Answerer, examples: Sequence[Example]) -> Result:
    """Its size, and the time that one text takes by itself. A further space keeps a text from being known already."""
    seconds = []
    for one in examples[:: -(-len(examples) // _TIMED)]:
        began = time.perf_counter()
        model.answers([one._replace(texts=tuple(f"{text} " for text in one.texts))])
        seconds.append(time.perf_counter() - began)
    return result._replace(
        facts=result.facts | {"role": role, "parameters": model.size, "milliseconds": 1000 * median(seconds)}
    )


def _tell(mistakes: Mistakes, path: Path) -> None:
    try:
        files.replace(path, "\n".join(mistakes.in_full()).encode())
        where = f"All of this is in {path}."
    except OSError as error:
        where = f"The rest cannot be written to {path} ({error.strerror}). Give --mistakes another file."
    show(formatting.lines([*mistakes.in_brief(), where, ""]), sys.stderr)
