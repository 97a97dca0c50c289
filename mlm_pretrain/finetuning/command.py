"""Check the files and the models, fine-tune each model with each seed, and then learn from any unlabelled text."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mlm_pretrain.common import counted, files, formatting, log
from mlm_pretrain.common.program import show
from mlm_pretrain.config.finetune import Finetune, TaskSettings, TeachingSettings, TuningSettings
from mlm_pretrain.finetuning.comparison import compare
from mlm_pretrain.finetuning.contest import Contest
from mlm_pretrain.finetuning.encoding import pipeline_joins
from mlm_pretrain.finetuning.fitting import Tuner
from mlm_pretrain.finetuning.mistakes import Mistakes
from mlm_pretrain.finetuning.pretrained import load_all
from mlm_pretrain.finetuning.saved import save
from mlm_pretrain.finetuning.teaching import Teaching
from mlm_pretrain.finetuning.unlabelled import read_unlabelled
from mlm_pretrain.hardware import device as devices
from mlm_pretrain.models.export import staged
from mlm_pretrain.tasks.task import Task, read_task

_JOINED = "the score is not quite the pipeline's: with this tokenizer, that joins an entity to its neighbour in %s"


def finetune(settings: Finetune) -> dict[str, Any]:
    """Return the comparison, as --json prints it."""
    task, device = read_task(settings.only(TaskSettings)), devices.choose_device(settings.device)
    contest = Contest(task, settings.seeds, has_unlabelled=bool(settings.unlabelled))
    with staged(settings.save.resolve(), "--save") if settings.save else nullcontext() as staging:
        tuners = [Tuner(model, settings.only(TuningSettings), device) for model in load_all(settings.models, task)]
        devices.tune(device)
        log.info("%s, on %s", task.describe(), devices.describe(device))
        _check(tuners, task, is_saved=bool(staging))
        teaching = _teaching(tuners[-1], task, settings) if settings.unlabelled else None
        for tuner in tuners:
            last = contest.on_the_labels(tuner)
        if teaching:
            last = contest.with_unlabelled(teaching, last)
        comparison = compare(task, contest.results, contest.method, len(contest.examples))
        if staging:
            save(last.fitted if task.test else last.fit(task.train, 0), task, comparison, settings, staging)
    if settings.save:
        what = "the first seed" if task.test else "a model that has learned from all the labels,"
        log.info("saved %s of %s in %s", what, last.result.model, settings.save)
    _tell(Mistakes(contest.examples, last.answers, task.labels), settings.mistakes_file)
    return comparison


def _check(tuners: Sequence[Tuner], task: Task, *, is_saved: bool) -> None:
    for tuner in tuners:
        tuner.check(task.train, "--train")
        tuner.check(task.test, "--test")
    sentences = task.test if is_saved and task.kind == "tags" else []
    if joined := sum(pipeline_joins(sentence, tuners[-1].model.tokenizer) for sentence in sentences):
        log.warning(_JOINED, counted(joined, "test sentence"))


def _teaching(student: Tuner, task: Task, settings: Finetune) -> Teaching:
    texts = read_unlabelled(settings.unlabelled, task, settings.encoding)
    fits = settings.seeds + bool(settings.save and not task.test)
    return Teaching(student, task, texts, settings.only(TeachingSettings), fits)


def _tell(mistakes: Mistakes, path: Path) -> None:
    try:
        files.replace(path, "\n".join(mistakes.in_full()).encode())
        where = f"All of this is in {path}."
    except OSError as error:
        where = f"The rest cannot be written to {path} ({error.strerror}). Give --mistakes another file."
    show(formatting.lines([*mistakes.in_brief(), where, ""]), sys.stderr)
