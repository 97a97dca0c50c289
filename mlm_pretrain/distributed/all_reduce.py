"""Adding up the ranks' gradients while the backward pass is still making the lower layers'."""

from collections import deque

import torch.distributed as dist
from torch import Tensor


class GradientAllReduce:
    """Of one step. Every rank sends the same pieces in the same order, however early, so the sums are always the same.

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
