"""Masked language modelling, while each text's vector also learns a teacher's vector for that text."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.common import UserError
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward, Term
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.teacher import WIDTH, Teacher
from mlm_pretrain.objectives.base import ObjectiveSettings
from mlm_pretrain.objectives.mlm import MaskedLanguageModelling
from mlm_pretrain.objectives.step_pass import MicroBatch, StepPass
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.metric import Metric
from mlm_pretrain.stream.replay_buffer import ReplayBuffer
from mlm_pretrain.text import sentence_modules
from mlm_pretrain.text.records import Record, StoredRecord

_WEIGHT = 100.0  # of a cosine distance, beside a token's cross-entropy. At 20, tasks gained two points less.
_MOST_SCORED = 2000  # texts, of which every pair is compared


class Distillation(MaskedLanguageModelling):
    """Classifiers read the first token's vector and embedding models the mean, so both are taught."""

    metric, terms = Metric("agreement with the teacher", higher_is_better=True), ("teacher_loss",)
    guarded_by_loss = True  # A few records have too few texts to compare.

    def __init__(self, model: Model, settings: ObjectiveSettings) -> None:
        if not settings.teacher:
            raise UserError("--objective distillation needs a --teacher.")
        super().__init__(model, settings)
        self._teacher: Teacher | None = None
        self._must_check_language = False
        self.extras["projection"] = torch.nn.Linear(width := model.architecture.hidden_size, WIDTH)
        model.kept_files.clear()  # Any pooling that the model came with would not fit what it learns here.
        model.kept_files.update(sentence_modules.mean_pooling(width, model.max_length))

    def open(self, run: RunFolder, *, is_new: bool) -> None:
        assert self.settings.teacher
        self._teacher, self._must_check_language = Teacher(self.settings.teacher, run.teacher_cache), is_new

    def begin(self, sample: ReplayBuffer | None, dtype: torch.dtype) -> None:
        assert self._teacher
        self._teacher.dtype = dtype

    def move_to(self, device: torch.device) -> None:
        super().move_to(device)
        if self._teacher:
            self._teacher.move_to(device)

    def with_targets(self, examples: list[Record]) -> list[Record]:
        if self._teacher and self._must_check_language:  # Later text in another language only goes without targets.
            self._teacher.require_language([text for example in examples for text in self._texts_of(example)])
            self._must_check_language = False
        return [*map(self._with_vectors, examples)]

    def held_out_examples(self, stored: Sequence[StoredRecord], *, enlarge: bool) -> list[Record]:
        """They are never enlarged, since a text that is masked twice would be compared with itself."""
        return [*map(self._with_vectors, super().held_out_examples(stored, enlarge=False))]

    def _term(self, step: StepPass, micro: MicroBatch) -> Term:
        return partial(self._teacher_term, step, micro)

    def _teacher_term(self, step: StepPass, micro: MicroBatch, states: Tensor) -> Tensor:
        batch = micro.batch
        pooled = torch.stack([states[batch.token_layout.bounds[:-1]], batch.token_layout.mean(states)])
        cosines = F.cosine_similarity(self.extras["projection"](pooled), batch.targets.float(), dim=-1)
        # A text counts once for each of its labels, so that the term is a mean over the same labels as the loss.
        distances = ((1 - cosines.mean(0)) * batch.targets.any(1))[batch.label_layout.owners]
        step.terms["teacher_loss"] += distances.detach().sum()
        return _WEIGHT * distances.sum()

    def score(self, forward: Forward, batches: Iterable[Batch]) -> dict[str, Any]:
        """The correlation between how alike the model finds two texts, and how alike the teacher finds them."""
        line, own, taught = super().score(forward, batches := list(batches)), [], []
        if not batches[0].targets.numel():  # the divergence monitor's
            return line
        for batch in batches:
            own.append(batch.token_layout.mean(forward.encode(batch.unmasked().at_every_token())))
            taught.append(batch.targets.float())
        readable = torch.cat(taught).any(1).nonzero().flatten()[:_MOST_SCORED]
        pairs = torch.triu_indices(len(readable), len(readable), 1, device=readable.device)
        units = (F.normalize(torch.cat(vectors)[readable]) for vectors in (own, taught))
        likenesses = torch.stack([(unit @ unit.T)[pairs[0], pairs[1]] for unit in units])
        agreement = likenesses.corrcoef()[0, 1].item() if len(readable) > 2 else 0.0
        return line | {"score": agreement, "noise": 0.5 * (1.05 - agreement**2) / math.sqrt(max(1, len(readable)))}

    def _with_vectors(self, example: Record) -> Record:
        """The teacher takes one record's texts at a time, so that no vector's last bits depend on the step."""
        assert self._teacher
        return example._replace(targets=self._teacher.vectors(self._texts_of(example)).ravel().astype(np.int64))

    def _texts_of(self, example: Record) -> list[str]:
        sequences = (np.where(one.labels, one.labels, one.ids) for one in example.sequences())
        return [*map(self.model.tokenizer.decode, sequences)]


OBJECTIVE = Distillation
