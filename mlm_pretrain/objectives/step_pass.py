"""The forward and backward passes of one step on one rank, as an objective sees them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward

# Takes this rank's tensors, and returns every rank's, in the order of the ranks.
Gather = Callable[[list[Tensor]], list[list[Tensor]]]


class MicroBatch(NamedTuple):
    batch: Batch
    slots: Tensor  # [labels]: the place in the step of each label's example
    lengths: list[int]  # the tokens of each example
    seed: int  # for dropout


@dataclass
class StepPass:
    """Iterate over it for this rank's micro-batches, on the device. Each iteration has the same dropout."""

    forward: Forward
    batches: Sequence[MicroBatch]
    weight: float  # of each label's loss in the gradient
    losses: Tensor  # [examples of the whole step]
    terms: dict[str, Tensor]
    on_layer_done: Callable[[], None] | None = None  # for `Forward.backpropagate` of the last micro-batch
    rank: int = 0
    gather: Gather = lambda own: [own]  # All ranks must call it equally often.
    current: MicroBatch | None = None  # the one to split if memory runs out

    def __iter__(self) -> Iterator[MicroBatch]:
        device = self.losses.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        for micro in self.batches:
            self.current = micro
            generator.manual_seed(micro.seed)
            yield micro._replace(batch=micro.batch.to(device), slots=micro.slots.to(device, non_blocking=True))
            self.forward.after_backward()

    @property
    def is_last(self) -> bool:
        return self.current is self.batches[-1]

    def record(self, slots: Tensor, loss: Tensor, **terms: Tensor) -> None:
        """Note the loss of some of this rank's labels, and their values of any `Objective.terms`."""
        self.losses.index_add_(0, slots, loss.detach())
        for name, values in terms.items():
            self.terms[name] += values.detach().sum()
