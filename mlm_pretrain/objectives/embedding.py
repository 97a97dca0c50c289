"""Train the vectors that an embedding model is used for.

A crop of plain text learns a vector between its first one and those of its nearest passages (see neighbours.py).
Each text of a pair learns to find the other among all the step's.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.common import UserError
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.embedder import Embedder
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.forward_choice import choose_scoring_forward
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.reranker import Reranker
from mlm_pretrain.models.vector_cache import VectorCache
from mlm_pretrain.objectives.base import Objective, ObjectiveSettings, Tether
from mlm_pretrain.objectives.gradient_cache import backward_with_cache
from mlm_pretrain.objectives.neighbours import Neighbourhood, key_of, pairs_in, partners_in
from mlm_pretrain.objectives.retrieval_score import SCALE, retrieval_score
from mlm_pretrain.objectives.step_pass import StepPass
from mlm_pretrain.run.checkpoints import Checkpoints
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.metric import DivergenceLimits, Metric
from mlm_pretrain.stream.replay_buffer import ReplayBuffer
from mlm_pretrain.text import sentence_modules
from mlm_pretrain.text.crops import Role, Text, as_questions
from mlm_pretrain.text.model_kinds import MLM
from mlm_pretrain.text.records import Ids, MakeExample, Record, StoredRecord

_SHARE_OF_FIRST = 0.4  # of the weights. Without it, a model that was nearly perfect lost a point.
_ONE = 2**20  # in `targets`, which are whole numbers
_UNLIKE_TEXTS = 96, 12  # and the tokens of each


class Embedding(Objective):
    """A sequence's `targets` are a vector, and in a step with pairs also the columns that `_relations` gives."""

    kinds, metric = (MLM,), Metric("retrieval score", higher_is_better=True)
    spans_step = needs_sample = must_beat_first = True
    word_rate = 20.0

    def __init__(self, model: Model, settings: ObjectiveSettings) -> None:
        super().__init__(model, settings)
        if sentence_modules.MODULES not in model.kept_files:
            model.kept_files.update(sentence_modules.mean_pooling(model.architecture.hidden_size, model.max_length))
        self._embedder = Embedder(model)
        self._cropper = self._embedder.cropper
        # Words at random are unlike any corpus, in any language.
        words = np.random.default_rng(0).integers(model.tokenizer.vocab_size, size=_UNLIKE_TEXTS)
        self._unlike = self._cropper.record([(Role.UNLIKE, row) for row in words])
        self._first: tuple[Embedder, Forward] | None = None

    def open(self, run: RunFolder, *, is_new: bool) -> None:
        if is_new and not self.model.pretrained:
            raise UserError("--objective embedding improves a model's vectors. Give --model one that has weights.")
        self._run, teacher = run, self.settings.teacher
        self._teacher = Reranker(teacher, run.teacher_cache) if teacher else None

    def begin(self, sample: ReplayBuffer | None, dtype: torch.dtype) -> None:
        assert sample is not None
        if not Checkpoints(self._run).has_first():
            raise UserError(f"{self._run.first} is gone, and so is its source. Restore either, or start a new run.")
        first, device = Embedder(load_model(self._run.first)), self.model.device
        first.model.network.requires_grad_(False)
        first.move_to(device)
        if self._teacher:
            self._teacher.move_to(device)
        self.tether = Tether(dict(first.model.network.named_parameters()), _SHARE_OF_FIRST)
        self._first = first, (exact := choose_scoring_forward(first.model, device))
        common, cache = first.embed(exact, [self._unlike]).mean(0), VectorCache(self._run.passage_cache)
        self._near = Neighbourhood(first, exact.in_precision(dtype), common, sample, cache, self._teacher)

    def move_to(self, device: torch.device) -> None:
        super().move_to(device)
        self._embedder.move_to(device)

    def example_maker(self) -> MakeExample:
        return self._cropper.example

    def with_targets(self, examples: list[Record]) -> list[Record]:
        self._near.update()
        texts = [text for example in examples for text in self._cropper.texts(example)]
        vectors = torch.zeros(len(texts), self._embedder.width)
        if crops := [number for number, (role, _) in enumerate(texts) if role > Role.NEGATIVE]:
            vectors[crops] = self._near.targets([texts[number] for number in crops])
        relations = [self._relations(texts)] if len(crops) < len(texts) else []
        return _with_rows(examples, np.hstack([_as_whole_numbers(vectors), *relations]))

    def _relations(self, texts: Sequence[Text]) -> Ids:
        """For each text: its partner's place, its number, which copies share, and those of all that it belongs with."""
        keys, in_step = [key_of(ids) for _, ids in texts], partners_in([*pairs_in(texts)])
        numbers, rows = {key: number for number, key in enumerate(keys)}, []
        for place, (key, (role, _)) in enumerate(zip(keys, texts, strict=True)):
            known = in_step.get(key, set()) | self._near.partners.get(key, set())
            partner = place + {Role.QUESTION: 1, Role.ANSWER: -1}.get(role, 0)
            rows.append([partner, numbers[key], *sorted(numbers[other] for other in known & numbers.keys())])
        width = max(map(len, rows))
        return np.array([row + row[1:2] * (width - len(row)) for row in rows], np.int64)

    def backward(self, step: StepPass) -> None:
        has_pairs = any(micro.batch.targets.shape[1] > self._embedder.width for micro in step.batches)
        if any(step.gather([torch.empty(0)] * has_pairs)):
            backward_with_cache(step, partial(self._rows, step.forward), self._losses)
            return
        for micro in step:
            vectors = self._embedder.vectors(step.forward, micro.batch)
            losses = _distances(vectors, micro.batch.targets[:, : vectors.shape[1]])
            if losses.requires_grad:  # All may be frozen.
                (step.weight * losses.sum()).backward()
            step.record(micro.slots, losses)

    def _rows(self, forward: Forward, batch: Batch) -> Tensor:
        """All that the loss needs of each sequence, in one tensor for the ranks to gather."""
        return torch.cat([self._embedder.vectors(forward, batch), batch.targets, batch.labels[:, None]], dim=1)

    def _losses(self, rows: Tensor, slots: Tensor) -> dict[str, Tensor]:
        width = self._embedder.width
        vectors, facts = rows[:, :width], rows[:, width:].detach().long()
        wanted, partners, related, roles = facts[:, :width], facts[:, width], facts[:, width + 1 : -1], facts[:, -1]
        asks, answers = roles == Role.QUESTION, roles == Role.ANSWER
        is_related = asks.new_zeros(len(rows), len(rows)).scatter_(1, related, True)[:, related[:, 0]]
        is_rival = torch.where(asks[:, None], answers | (roles == Role.NEGATIVE), asks) & ~is_related
        logits = (SCALE * vectors @ vectors.T).where(is_rival.scatter(1, partners[:, None], True), -torch.inf)
        of_pairs = F.cross_entropy(logits, partners, reduction="none") * (asks | answers)
        return {"loss": of_pairs + _distances(vectors, wanted) * (roles > Role.NEGATIVE)}

    def held_out_examples(self, stored: Sequence[StoredRecord], *, enlarge: bool) -> list[Record]:
        examples = [one for one in map(self._cropper.scored, stored) if len(one.labelled)]
        if not (self._first and examples):
            return examples
        (first, forward), examples = self._first, [*examples, self._unlike]
        return _with_rows(examples, _as_whole_numbers(first.embed(forward, examples)))

    def watched_examples(self, examples: Sequence[Record]) -> Sequence[Record]:
        texts = [ids for example in examples for _, ids in self._cropper.texts(example)]
        return [self._cropper.record(as_questions(np.tile(ids, 1 + (len(ids) < 2)) for ids in texts))]

    def score(self, forward: Forward, batches: Iterable[Batch]) -> dict[str, Any]:
        parts, keys = [], list[bytes]()
        for batch in batches:
            parts.append((self._embedder.vectors(forward, batch), batch.labels, batch.targets / _ONE))
            keys += map(key_of, np.split(batch.ids.cpu().numpy(), np.cumsum(batch.token_layout.lengths)[:-1]))
        vectors, roles, first = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
        texts = torch.from_numpy(np.unique(keys, return_inverse=True)[1])
        return retrieval_score(vectors, roles, texts, first if first.numel() else None)

    def divergence_limits(self, examples: Sequence[Record]) -> DivergenceLimits:
        """By chance, a model scores about 1 / log(texts)."""
        texts = max(2, sum(len(example.labelled) for example in examples))
        return DivergenceLimits(margin=max(0.08, texts**-0.5), useless=1.3 / math.log(texts))


def _distances(vectors: Tensor, wanted: Tensor) -> Tensor:
    return SCALE * (1 - (vectors * wanted).sum(1) / _ONE)


def _as_whole_numbers(vectors: Tensor) -> Ids:
    return (vectors.nan_to_num() * _ONE).round().long().numpy()


def _with_rows(examples: Sequence[Record], rows: Ids) -> list[Record]:
    parts = np.split(rows, [*accumulate(len(example.labelled) for example in examples)][:-1])
    return [example._replace(targets=part.ravel()) for example, part in zip(examples, parts, strict=True)]


OBJECTIVE = Embedding
