"""One step, shared among ranks: each computes a slice, all add up, and each makes the same update."""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mlm_pretrain.common import UserError, log
from mlm_pretrain.common.flat import PackedRows
from mlm_pretrain.distributed.collectives import AllGather, AnotherRankFailed, GradientAllReduce
from mlm_pretrain.distributed.control_channel import ControlChannel
from mlm_pretrain.hardware.memory import release_failed_attempt
from mlm_pretrain.models.snapshot import Snapshot
from mlm_pretrain.objectives.base import Objective, ObjectiveSettings
from mlm_pretrain.run.checkpoints import EXTRAS
from mlm_pretrain.text.records import Record, count_labels
from mlm_pretrain.training.step import Learner, LearnerSettings, PreparedStep, StepResult


class Start(NamedTuple):
    settings: LearnerSettings
    objective: ObjectiveSettings
    model: Snapshot  # So the other machines need neither a shared folder nor the model hub.


class Restore(NamedTuple):
    tensors: dict[str, Tensor]


class RankSlice(NamedTuple):
    records: Sequence[Record]
    position: int  # of the step in the stream
    first: int  # of these records in the step
    step_records: int
    step_labels: int


class TakeStep(NamedTuple):
    lr: float
    begins_shard: bool
    frozen: set[str]  # Callbacks run on rank 0 alone.


class RankGroups(NamedTuple):
    device: torch.device
    gradients: dist.ProcessGroup
    channel: ControlChannel


class SharedRefusal(UserError):
    """An error that every rank has raised."""


@contextmanager
def together() -> Iterator[None]:
    """All ranks run the block. If any must refuse, all raise its error, so that rank 0 can report it once."""
    refusal = None
    try:
        yield
    except UserError as error:
        refusal = str(error)
    refusals: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(refusals, refusal)
    for rank, refusal in enumerate(refusals):
        if refusal:
            raise SharedRefusal(f"rank {rank}: {refusal}" if rank else refusal)


class RankLearner(Learner):
    def __init__(self, objective: Objective, settings: LearnerSettings, groups: RankGroups) -> None:
        super().__init__(objective, settings, groups.device)
        self._groups = groups
        self._pieces = self.buffer.in_order_of_completion(self.model.layers if self.model.architecture.tuned else [])
        self._has_failed = False  # this rank's part of the last attempt at a step
        self._refusal: str | None = None  # The exception itself would keep the activations in memory.

    def prepare_slice(self, part: RankSlice) -> PreparedStep:
        prepared = super().prepare(part.records, part.position + part.first, part.first)
        share = part.step_records / self.optimizing.step_size_at(part.position)
        return prepared._replace(labels=part.step_labels, records=part.step_records, share=share)

    def accumulate(self, prepared: PreparedStep) -> None:
        all_reduce, gather = GradientAllReduce(self._pieces, self._groups.gradients), AllGather(self.device)
        self._has_failed = True
        try:
            with self._explaining_memory():
                among_ranks = {"on_layer_done": all_reduce.send_next, "gather": gather, "rank": dist.get_rank()}
                self._has_failed = not self._attempt(prepared, **among_ranks)
        except UserError as error:
            self._refusal = str(error)
        except AnotherRankFailed:
            self._has_failed = False
        if self.objective.spans_step:
            gather.close()
        if self._has_failed:  # The other ranks are waiting in the all-reduce, and a NaN tells them.
            release_failed_attempt()
            self.buffer.losses.fill_(torch.nan)
        all_reduce.finish()

    def step(self, prepared: PreparedStep, lr: float, begins_shard: bool = False) -> StepResult:
        while not (result := super().step(prepared, lr, begins_shard)).finite:
            with together():
                if self._refusal:
                    raise UserError(self._refusal)
            finer = [""] * dist.get_world_size()
            dist.all_gather_object(finer, str(self._plan) if self._has_failed else "")
            if not any(finer):
                break
            for rank, plan in enumerate(finer):
                if plan:
                    log.info("rank %d ran out of memory, so the step is repeated with %s at a time", rank, plan)
        return result

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        with together():
            super().load_state_tensors(tensors)


class Leader(RankLearner):
    """Rank 0's learner. To the loop it is an ordinary one, and it has the other ranks do whatever it is asked to.

    It does not wait for its messages to arrive. It holds a step's slices back until the step before has begun, so
    that a `TakeStep` is never queued behind later data.
    """

    def __init__(self, objective: Objective, settings: LearnerSettings, groups: RankGroups) -> None:
        self._ahead: deque[list[RankSlice]] = deque()  # The others' slices of steps to come. Only the first are posted.
        self._posting = threading.Lock()
        snapshot = Snapshot.of(objective.model, {EXTRAS: objective.extras.state_dict()})
        groups.channel.broadcast(Start(settings, objective.settings, snapshot))
        with together():
            super().__init__(objective, settings, groups)

    def describe(self) -> str:
        ranks, size = dist.get_world_size(), self.optimizing.step_size
        sizes = f"{size // ranks} or {size // ranks + 1}" if size % ranks else size // ranks
        step = "full step" if self.optimizing.grad_accum == "auto" else "step"
        division = f"each takes {sizes} of a {step}'s {size} records, {self._plan} at a time"
        return f"{ranks} ranks like {super().describe()}; {division}"

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        self._ahead.clear()
        self._groups.channel.broadcast(Restore(tensors))
        super().load_state_tensors(tensors)

    def prepare(self, records: Sequence[Record], position: int, first_slot: int = 0) -> PreparedStep:
        own, *others = slices(records, position, dist.get_world_size())
        with self._posting:
            if not self._ahead:
                self._groups.channel.post(others)
            self._ahead.append(others)
        return self.prepare_slice(own)

    def step(self, prepared: PreparedStep, lr: float, begins_shard: bool = False) -> StepResult:
        with self._posting:
            self._groups.channel.post_to_all(TakeStep(lr, begins_shard, self.frozen()))
            self._ahead.popleft()
            if self._ahead:
                self._groups.channel.post(self._ahead[0])
        return super().step(prepared, lr, begins_shard)


def slices(records: Sequence[Record], position: int, ranks: int) -> list[RankSlice]:
    """Consecutive slices of a step, as equal as can be. Rank 0, which has other work, gets a smaller one."""
    labels = count_labels(records)
    edges = itertools.pairwise(len(records) * rank // ranks for rank in range(ranks + 1))
    return [RankSlice(PackedRows(records[start:end]), position, start, len(records), labels) for start, end in edges]
