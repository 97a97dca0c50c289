"""What the ranks exchange within a step: gradients, and the vectors of a loss that spans the step."""

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor


class GradientAllReduce:
    """Adds up one step's gradients, while the backward pass is still making those of the lower layers.

    Every rank sends the same pieces in the same order, however early, so the sums are always the same.
    DistributedDataParallel changes its pieces after the first step, which makes a resume on three ranks inexact.
    """

    def __init__(self, pieces: list[Tensor], group: dist.ProcessGroup) -> None:
        self._waiting, self._group = deque(pieces), group
        self._sent: list[dist.Work] = []

    def send_next(self) -> None:
        self._sent.append(dist.all_reduce(self._waiting.popleft(), group=self._group, async_op=True))

    def finish(self) -> None:
        while self._waiting:
            self.send_next()
        for work in self._sent:
            work.wait()


class AnotherRankFailed(Exception):
    """A rank ran out of memory before it had its vectors, so this attempt at the step is given up."""


class AllGather:
    """`StepPass.gather` for one attempt at a step. Every rank ends the attempt with `close`, however it went."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_closed = device, False

    def __call__(self, own: list[Tensor]) -> list[list[Tensor]]:
        by_rank = self._exchange([tensor.cpu() for tensor in own])
        if self._is_closed:
            raise AnotherRankFailed
        return [[tensor.to(self._device) for tensor in tensors] for tensors in by_rank]

    def close(self) -> None:
        """If this rank has failed, its None takes the place of the tensors that the others are waiting for."""
        if not self._is_closed:
            self._exchange(None)

    def _exchange(self, own: list[Tensor] | None) -> list[list[Tensor]]:
        by_rank: list[list[Tensor] | None] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, own)
        self._is_closed = any(tensors is None for tensors in by_rank)
        return [tensors or [] for tensors in by_rank]
