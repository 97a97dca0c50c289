"""Rank 0's messages to the other ranks, and the heartbeat that lets them wait for as long as it does."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from mlm_pretrain.common import CRASHED, cause_of, log

_BEAT_SECONDS = 0.5
_BROADCAST = "a broadcast follows"


class ControlChannel:
    """Has a gloo group of its own, so it works beside an all-reduce. Each exchange also spreads any rank's `stop`."""

    def __init__(self, timeout: timedelta, stop: threading.Event, orphaned: Callable[[], bool]) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._stop, self._orphaned = stop, orphaned
        self._beat_seconds = min(_BEAT_SECONDS, timeout.total_seconds() / 4)
        self._outbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # A daemon: if a rank dies in the middle of an exchange, gloo may notice only at the timeout.
        threading.Thread(target=_empty, args=(self._outbox,), name="outbox", daemon=True).start()

    def post(self, messages: Sequence[object]) -> threading.Event:
        """On rank 0: queue one message for each of the other ranks. The event is set when they have arrived."""
        return self._in_turn(lambda: self._exchange([None, *messages]))

    def post_to_all(self, message: object) -> threading.Event:
        return self.post([message] * (dist.get_world_size() - 1))

    def send_to_all(self, message: object) -> None:
        """Send a message to the other ranks, and wait until it has arrived."""
        self.post_to_all(message).wait()

    def broadcast(self, message: object) -> None:
        """As `send_to_all`, for a message so large that there must not be a copy of it for each rank."""

        def send() -> None:
            self._exchange([_BROADCAST] * dist.get_world_size())
            with _or_exit():
                dist.broadcast_object_list([message], src=0, group=self._group)

        self._in_turn(send).wait()

    def receive(self) -> Any:
        """On the other ranks: block until there is a message."""
        received: list[Any] = [None]
        while received[0] is None:
            received[0] = self._exchange(None)
        if received[0] == _BROADCAST:
            with _or_exit():
                dist.broadcast_object_list(received, src=0, group=self._group)
        return received[0]

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """On rank 0: keep the others from timing out, whatever it is waiting for."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(self._beat_seconds):
                self.send_to_all(None)

        thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
        thread.join()

    def _in_turn(self, send: Callable[[], None]) -> threading.Event:
        arrived = threading.Event()

        def deliver() -> None:
            send()
            arrived.set()

        self._outbox.put(deliver)
        return arrived

    def _exchange(self, messages: list[object] | None) -> Any:
        if self._orphaned():
            _give_up("its launcher is gone")
        received: list[Any] = [None]
        stopping = torch.tensor([self._stop.is_set()], dtype=torch.int32)
        with _or_exit():
            dist.scatter_object_list(received, messages, src=0, group=self._group)
            dist.all_reduce(stopping, group=self._group)
        if stopping.item():
            self._stop.set()
        return received[0]


def _empty(outbox: queue.SimpleQueue[Callable[[], None]]) -> None:
    try:
        while True:
            outbox.get()()
    except Exception as error:
        _give_up(f"it cannot send to the others ({cause_of(error)})")


@contextmanager
def _or_exit() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        _give_up(f"it has lost another rank ({str(error).partition('. ')[0]})")


def _give_up(reason: str) -> NoReturn:
    """Exit from whichever thread this is: the main one may be in a reduction that will never end."""
    log.error("rank %d exits, since %s", dist.get_rank(), reason)
    os._exit(CRASHED)
