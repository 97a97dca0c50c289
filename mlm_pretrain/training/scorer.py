"""How well a model predicts labels. It needs neither gradients nor an optimizer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from mlm_pretrain.hardware.device import without_tf32
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.model import Model
from mlm_pretrain.text.records import Record


class Score(NamedTuple):
    loss_sum: float
    labels: int
    correct: int


class Scorer(NamedTuple):
    model: Model
    forward: Forward  # in fp32
    device: torch.device

    @torch.no_grad()
    def score(self, records: Sequence[Record]) -> Score:
        """As one batch, without dropout."""
        if not (useful := [record for record in records if len(record.labelled)]):
            return Score(0.0, 0, 0)
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        with self.model.in_mode(training=False), without_tf32(self.device):
            batch = self.model.batch(useful).to(self.device)
            for logits, labels in self.forward.predict(batch):
                totals[0] += F.cross_entropy(logits, labels, reduction="sum")
                totals[1] += (logits.argmax(-1) == labels).sum()
        loss_sum, correct = totals.tolist()
        return Score(loss_sum, len(batch.labels), int(correct))
