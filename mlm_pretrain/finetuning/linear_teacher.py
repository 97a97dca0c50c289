"""An embedding model as a teacher: its vectors stay as they are, and a linear head is fitted to them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.hardware.device import PRECISIONS, choose_precision
from mlm_pretrain.models.embedder import Embedder
from mlm_pretrain.models.forward_choice import choose_scoring_forward
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.models.snapshot import model_tensors
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.scores import Answer, answer_of
from mlm_pretrain.tasks.task import Task
from mlm_pretrain.text.crops import Role

_PENALTY = 0.01  # on the squared weights, beside the summed loss


class LinearTeacher:
    """Each text's vector is computed once."""

    def __init__(self, name: str, task: Task, device: torch.device) -> None:
        self.embedder, self.task = Embedder(model := load_model(name)), task
        self.embedder.move_to(device)
        self._forward = choose_scoring_forward(model, device).in_precision(PRECISIONS[choose_precision("auto", device)])
        self.known: dict[str, Tensor] = {}

    def vectors(self, examples: Sequence[Example]) -> Tensor:
        texts = [example.texts[0] for example in examples]
        if new := [text for text in dict.fromkeys(texts) if text not in self.known]:
            self.known.update(
                zip(new, self.embedder.embed(self._forward, self.embedder.examples(new, Role.QUESTION)), strict=True)
            )
        return torch.stack([self.known[text] for text in texts])

    def fit(self, examples: Sequence[Example]) -> "LinearHead":
        vectors, names = self.vectors(examples), self.task.labels
        wanted = torch.tensor([[name in example.labels for name in names] for example in examples], dtype=torch.float32)
        # Some models' vectors are nine tenths alike, and the penalty must suit those too.
        inputs, weights, bias = (
            F.normalize(vectors - vectors.mean(0)),
            torch.zeros(len(names), vectors.shape[1]),
            torch.zeros(len(names)),
        )
        loss_of = F.binary_cross_entropy_with_logits if self.task.kind == "classes" else F.cross_entropy
        optimizer = torch.optim.LBFGS(
            [weights.requires_grad_(), bias.requires_grad_()], max_iter=200, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            total = (
                loss_of(F.linear(inputs, weights, bias), wanted, reduction="sum") + _PENALTY * weights.square().sum()
            )
            total.backward()
            return total

        optimizer.step(loss)
        return LinearHead(self, vectors.mean(0), weights.detach(), bias.detach())


class LinearHead(NamedTuple):
    teacher: LinearTeacher
    mean: Tensor
    weights: Tensor
    bias: Tensor

    def answers(self, examples: Sequence[Example], *, exact: bool = True) -> list[Answer]:
        logits = F.linear(F.normalize(self.teacher.vectors(examples) - self.mean), self.weights, self.bias)
        has_several = self.teacher.task.kind == "classes"
        chances = logits.sigmoid() if has_several else logits.softmax(1)
        return [answer_of(row, self.teacher.task.labels, has_several=has_several) for row in chances.numpy()]

    @property
    def size(self) -> int:
        return self.weights.numel() + sum(map(torch.numel, model_tensors(self.teacher.embedder.model).values()))
