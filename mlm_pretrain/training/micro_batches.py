"""How a step is split into micro-batches, which changes memory and speed, but not what the gradient is of."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mlm_pretrain.config.train import OptimizingSettings
from mlm_pretrain.models.model import Model
from mlm_pretrain.objectives.step_pass import MicroBatch
from mlm_pretrain.text.records import Record

# Tokens × width × layers, whose activations take about 100 MB. Below that, much of a CPU's time for a micro-batch
# does not depend on its size.
_WORTH_A_PASS = 1_150_000


class MicroBatchPlan(NamedTuple):
    """The most records and tokens that a micro-batch has. A record with more tokens than that goes alone."""

    records: float = math.inf
    tokens: float = math.inf
    adapts: bool = False  # to a lack of memory
    few_tokens: int = 0  # that it may have in any number of records

    @classmethod
    def first(
        cls, step: OptimizingSettings, tokens: int | Literal["auto"] | None, device: torch.device, model_size: int
    ) -> Self:
        """The plan to begin with. `model_size` is width × layers.

        On a CPU, more records at once are seldom faster, and too many get the process killed.
        """
        if tokens != "auto":
            return cls(tokens=tokens) if tokens else cls(step.batch_size)
        if device.type != "cpu":
            return cls(adapts=True)
        is_users_cut = step.grad_accum != "auto" or step.batch_size != OptimizingSettings.batch_size
        return cls(step.batch_size, adapts=True, few_tokens=0 if is_users_cut else _WORTH_A_PASS // model_size)

    def split(self, records: Sequence[Record]) -> list[list[int]]:
        """The records of each micro-batch. A record without labels adds nothing to the loss, and is in none."""
        parts: list[list[int]] = []
        tokens = 0
        for index, record in enumerate(records):
            if len(record.labelled):
                tokens += len(record.ids)
                if not parts or (len(parts[-1]) >= self.records and tokens > self.few_tokens) or tokens > self.tokens:
                    parts.append([])
                    tokens = len(record.ids)
                parts[-1].append(index)
        return parts

    def halved(self, lengths: list[int]) -> Self | None:
        """A plan that makes two of the micro-batch whose records have these lengths, if there may be one."""
        if not self.adapts or len(lengths) < 2:
            return None
        *firsts, total = itertools.accumulate(lengths)
        return self._replace(tokens=min(max(first, total - first) for first in firsts))

    def __str__(self) -> str:
        if self.tokens < math.inf:
            return f"up to {self.tokens:,} tokens"
        if self.few_tokens:
            return f"up to {self.records} (or {self.few_tokens:,} tokens)"
        return f"up to {self.records}" if self.records < math.inf else "as many as fit"


def micro_batches(
    model: Model, records: Sequence[Record], seed: int, position: int, first_slot: int, plan: MicroBatchPlan
) -> list[MicroBatch]:
    """Pack a step's records on the host. Dropout follows from the seed and the place in the whole stream."""
    batches, pin = [], partial(_pin, model.device)
    for chosen in plan.split(records):
        own = [records[index] for index in chosen]
        slots = torch.from_numpy(np.repeat(chosen, [len(record.labelled) for record in own]) + first_slot)
        entropy = np.random.SeedSequence(seed, spawn_key=[position + chosen[0]]).generate_state(1, np.uint64)
        lengths = [len(record.ids) for record in own]
        batches.append(MicroBatch(model.batch(own).map(pin), pin(slots), lengths, int(entropy[0])))
    return batches


def _pin(device: torch.device, tensor: Tensor) -> Tensor:
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):  # A new thread would otherwise start a context on GPU 0.
        return tensor.pin_memory()
