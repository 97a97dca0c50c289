"""Check the files and the models, and then fine-tune each model with each seed."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from mlm_pretrain.common import UserError, counted, formatting, log
from mlm_pretrain.config.finetune import Finetune, TaskSettings
from mlm_pretrain.finetuning import plan
from mlm_pretrain.finetuning.comparison import Result, compare
from mlm_pretrain.finetuning.encoding import Record, encode, pipeline_joins
from mlm_pretrain.finetuning.loop import predict, train
from mlm_pretrain.finetuning.pretrained import Pretrained, load_all
from mlm_pretrain.hardware import device as devices
from mlm_pretrain.models.export import staged
from mlm_pretrain.serving import out_of_memory
from mlm_pretrain.tasks.scores import judge
from mlm_pretrain.tasks.task import Task, read_task

_Encoded = tuple[list[list[Record]], list[list[Record]]]  # the training examples, and the test's
_JOINED = "the score is not quite the pipeline's: with this tokenizer, that joins an entity to its neighbour in %s"
_FOR_MEMORY = "Lower --batch-size, free some memory, or use a smaller model or another --device."


def finetune(settings: Finetune) -> dict[str, Any]:
    """Return the comparison, as --json prints it."""
    task, device = read_task(settings.only(TaskSettings)), devices.choose_device(settings.device)
    with staged(settings.save.resolve(), "--save") if settings.save else nullcontext() as staging:
        models = load_all(settings.models, task)
        devices.tune(device)
        log.info("%s, on %s", task.describe(), devices.describe(device))
        encoded = [_encoded(model, task) for model in models]
        sentences = task.test if settings.save and task.kind == "tags" else []
        if joined := sum(pipeline_joins(sentence, models[-1].tokenizer) for sentence in sentences):
            log.warning(_JOINED, counted(joined, "test sentence"))
        results = [
            _with_each_seed(model, records, task, settings, device, staging if model is models[-1] else None)
            for model, records in zip(models, encoded, strict=True)
        ]
    if settings.save:
        log.info("saved the first seed of %s in %s", models[-1].name, settings.save)
    return compare(task, results)


def _encoded(model: Pretrained, task: Task) -> _Encoded:
    tokenizer = model.tokenizer
    parts = encode(task.train, tokenizer), encode(task.test, tokenizer)
    frame = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    for flag, part in zip(("--train", "--test"), parts, strict=True):
        ids = [token for records in part for record in records for token in record.ids if token not in frame]
        if 2 * (unknown := ids.count(tokenizer.unk_token_id)) > len(ids):
            raise UserError(
                f"the vocabulary of {model.name} lacks most of this text: {unknown / len(ids):.0%} of the tokens of "
                f"{flag} are {tokenizer.unk_token}. Use a model of its language, or check --encoding."
            )
    if cut := sum(records[0].cut for part in parts for records in part):
        limit = tokenizer.model_max_length
        log.warning("%s reads only the first %d tokens of %s", model.name, limit, counted(cut, "longer text"))
    return parts


def _with_each_seed(
    model: Pretrained, encoded: _Encoded, task: Task, settings: Finetune, device: torch.device, save: Path | None
) -> Result:
    lr = settings.lr or plan.default_lr(model.config)
    epochs = settings.epochs or plan.default_epochs(len(task.train), settings.batch_size)
    log.info("%s: %s at a rate of %g", model.name, counted(epochs, "epoch"), lr)
    (learn_from, score_on), outcomes = encoded, []
    for seed in range(settings.seeds):
        title = f"{formatting.printable(model.name)}, seed {seed + 1} of {settings.seeds}"
        steps = plan.plan_steps(task.train, epochs, settings.batch_size, seed)
        with out_of_memory.explaining(f"fine-tuning {model.name}", _FOR_MEMORY):
            network = model.with_new_head(seed).to(device)
            _train(network, [[record for number in step for record in learn_from[number]] for step in steps], lr, title)
            answers = predict(network, score_on)
        outcomes.append(judge([one.labels for one in task.test], answers, tagging=task.kind == "tags"))
        log.info("%s: %s %.2f%%", title, task.metric.replace("_f1", " F1"), 100 * outcomes[-1].score)
        if save and seed == 0:
            _save(network, model.tokenizer, save)
    return Result(model.name, lr, epochs, outcomes)


def _train(network: Any, steps: list[list[Record]], lr: float, title: str) -> None:
    with tqdm(train(network, steps, lr), title, len(steps), leave=False, unit="step", disable=None) as bar:
        for loss in bar:
            if not math.isfinite(loss):
                raise UserError(f"{title}: the loss is no longer finite. Give --lr less than {lr:g}.")
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)


def _save(network: Any, tokenizer: Any, folder: Path) -> None:
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read.
