"""An objective that the source knows nothing of: two crops of a text must find each other among all of a step's."""

import math

import torch
import torch.nn.functional as F

from mlm_pretrain.objectives.base import Objective
from mlm_pretrain.objectives.gradient_cache import backward_with_cache
from mlm_pretrain.run.metric import DivergenceLimits, Metric
from mlm_pretrain.text.model_kinds import MLM
from tests.objectives.crops import two_crops


class Toy(Objective):
    kinds, metric, terms, spans_step = (MLM,), Metric("recall", higher_is_better=True), ("found",), True

    def __init__(self, model, settings):
        super().__init__(model, settings)
        self.extras["projection"] = torch.nn.Linear(model.architecture.hidden_size, 16)
        self.extras["scale"] = torch.nn.ParameterList([torch.tensor([8.0])])

    def example_maker(self):
        return two_crops

    def backward(self, step):
        backward_with_cache(step, lambda batch: self.embed(step.forward, batch), self.losses)

    def embed(self, forward, batch):
        layout = batch.token_layout
        states = layout.pad(forward.encode(batch.at_every_token())) * layout.real[..., None]
        return F.normalize(self.extras["projection"](states.sum(1) / layout.real.sum(1, keepdim=True)))

    def losses(self, vectors, slots=None):
        rows = torch.arange(len(vectors), device=vectors.device)
        logits = (self.extras["scale"][0] * vectors @ vectors.T).masked_fill(rows == rows[:, None], -math.inf)
        return {"loss": F.cross_entropy(logits, rows ^ 1, reduction="none"), "found": logits.argmax(1) == rows ^ 1}

    def score(self, forward, batches):
        terms = self.losses(torch.cat([self.embed(forward, batch) for batch in batches]))
        loss, recall, labels = terms["loss"].mean().item(), terms["found"].float().mean().item(), len(terms["loss"])
        return {"loss": loss, "labels": labels, "score": recall, "noise": 0.5 / math.sqrt(labels)}

    def divergence_limits(self, examples):
        return DivergenceLimits(margin=0.3, useless=0.3)


OBJECTIVE = Toy
