"""--task: the user's labelled file, which a linear probe scores from the model's frozen vectors."""

import random
import re
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mlm_pretrain.common import UserError, counted, log
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.config.train import SteeringSettings
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.model import Model
from mlm_pretrain.objectives.base import Objective
from mlm_pretrain.objectives.scoring import in_batches, scoring
from mlm_pretrain.run.journal import Line
from mlm_pretrain.run.metric import TASK, TASK_METRICS
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.linear_probe import Matrix, probe
from mlm_pretrain.tasks.retrieval import Retrieval, read_retrieval
from mlm_pretrain.tasks.task import Task
from mlm_pretrain.tasks.task import read_task as read_labelled
from mlm_pretrain.text.model_kinds import MLM
from mlm_pretrain.text.records import Record

_MOST_TOKENS, _LONGEST_TEXT = 30_000, 128  # in tokens
_LEAST_EXAMPLES = 10
_TRAINED_PER_SCORED = 12  # tokens, at which the probe takes under a tenth of the time
_MOST_TO_RETRIEVE = 2000, 5000  # queries and documents
_AT_A_TIME = 64  # texts


class _Encoded(NamedTuple):
    example: Example  # without the words that were cut off
    texts: list[Record]  # with a label at each token
    words: list[int]  # the first token of each

    @property
    def tokens(self) -> int:
        return sum(len(text.ids) for text in self.texts)


def read_task(settings: SteeringSettings, encoding: str | None, inputs: Sequence[Path] = ()) -> Task | Retrieval | None:
    if not (path := settings.task):
        return None
    if not path.exists():
        raise UserError(f"--task {path}: no such file. Check the path, or go on without a task with --task none.")
    text_field, test = settings.task_text_field, None
    if not settings.label_field:
        with _in_terms_of_train():
            test = read_retrieval(path, text_field, encoding, may_be_labelled=True)
    if test:
        if path.is_file() and any(path.resolve().is_relative_to(one.resolve()) for one in inputs):
            raise UserError(f"--task {path} is also an INPUT, so its queries would be trained. Keep the two apart.")
        return test.sample(*_MOST_TO_RETRIEVE)
    columns = {"label_field": settings.label_field, "label_separator": settings.label_separator}
    with _in_terms_of_train():
        task = read_labelled(TaskSettings(train=path, test=None, text_field=text_field, encoding=encoding, **columns))
    if len(task.train) < _LEAST_EXAMPLES:
        raise UserError(f"--task {path} has {counted(len(task.train), 'example')}. Give at least {_LEAST_EXAMPLES}.")
    return task


@contextmanager
def _in_terms_of_train() -> Iterator[None]:
    """There, --text-field is the corpus's."""
    try:
        yield
    except UserError as error:
        raise UserError("--task: " + re.sub(r"--text-field\b", "--task-text-field", str(error))) from None


def steps_apart(scored: int, in_a_step: int) -> int:
    """How many steps it takes to pay for one score of so many tokens."""
    return -(-_TRAINED_PER_SCORED * scored // in_a_step)


class TaskProbe:
    """It takes the place of a held-out set. Of a large file it keeps a sample, which is the same in every run."""

    name, from_spool = TASK, False

    def __init__(self, task: Task, model: Model) -> None:
        self._kind, self._metric = task.kind, TASK_METRICS[task.kind]
        self._encoded, self._tokens = [], 0
        for example in random.Random(0).sample(task.train, len(task.train)):
            if self._tokens < _MOST_TOKENS:
                self._encoded.append(encoded := _encode(example, model))
                self._tokens += encoded.tokens
        self._encoded.sort(key=lambda one: one.tokens)
        ids = np.concatenate([text.ids[1:-1] for one in self._encoded for text in one.texts])
        if (unknown := np.count_nonzero(ids == model.tokenizer.unk_id) / max(1, len(ids))) > 0.5:
            raise UserError(
                f"the vocabulary lacks {unknown:.0%} of --task's tokens. Use a model of its language, or --task none."
            )
        self.digest = f"{zlib.crc32(ascii([one.example[1:] for one in self._encoded]).encode()):08x}"
        log.info("a linear probe scores %s on %s", TASK, counted(len(self._encoded), "example"))

    def steps_apart(self, tokens_in_a_step: int) -> int:
        return steps_apart(self._tokens, tokens_in_a_step)

    def score(self, objective: Objective, forward: Forward, stopping: Callable[[], bool]) -> Line:
        """A line of eval.jsonl, in percent. Its noise is two standard errors over the examples."""
        examples, texts = [one.example for one in self._encoded], [text for one in self._encoded for text in one.texts]
        with scoring(objective, max(len(text.ids) for text in texts)):
            batches = in_batches(objective.model, texts, _AT_A_TIME, stopping)
            states = (forward.encode(batch).cpu().split(batch.token_layout.lengths) for batch in batches)
            vectors = self._vectors(chain.from_iterable(states))
        line: Line = {"loss": None, "labels": len(examples), "score": None, **self._metric.to_json()}
        if np.isfinite(vectors).all():
            outcome = probe(self._kind, examples, vectors)
            line |= {"score": 100 * outcome.score, "noise": 200 * outcome.standard_error}
        return line

    def _vectors(self, states: Iterator[torch.Tensor]) -> Matrix:
        rows: list[torch.Tensor] = []
        for one in self._encoded:
            own = [next(states) for _ in one.texts]
            rows.append(own[0][one.words] if self._kind == "tags" else _pooled(own)[None])
        return torch.cat(rows).double().numpy()


def _pooled(texts: Sequence[torch.Tensor]) -> torch.Tensor:
    first, *second = (states.mean(0) for states in texts)
    return torch.cat([first, *second, *((first - other).abs() for other in second)])


def _encode(example: Example, model: Model) -> _Encoded:
    tokenizer, room = model.tokenizer, min(_LONGEST_TEXT, model.max_length) - 2
    start, end = (tokenizer.cls_id, tokenizer.sep_id) if model.kind == MLM else (tokenizer.eos_id, tokenizer.eos_id)
    encodings = [tokenizer.plain.encode(text) for text in example.texts]
    sequences = [np.array([start, *encoding.ids[:room], end]) for encoding in encodings]
    ends = [*accumulate((stop for _, stop in encodings[0].offsets[:room]), max)]
    words = [1 + token for first, _ in example.words if (token := bisect_right(ends, first)) < len(ends)]
    kept = example._replace(labels=example.labels[: len(words)]) if example.words else example
    return _Encoded(kept, [Record(ids, np.ones_like(ids)) for ids in sequences], words)
