"""One job at a time on the model's thread, behind a bounded queue."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from mlm_pretrain.config.serving import MAX_WAITING

Result = TypeVar("Result")
Cancelled = Callable[[], bool]


class Unavailable(Exception):
    """The request is fine, but cannot be served now."""


def on_temporary_thread(work: Callable[[], Result]) -> Result:
    """For all of a server's use of torch that is not a job.

    A thread that has computed keeps a team of OpenMP threads until it ends. With two teams there are more threads than
    cores, so libgomp has them sleep between operations, which slows a small model's generation by as much as a third.
    """
    with ThreadPoolExecutor(1, thread_name_prefix="load") as thread:
        return thread.submit(work).result()


class Worker:
    """For use from one event loop. `stop` ends the running job and refuses the others."""

    def __init__(self, stop: threading.Event) -> None:
        self.requests = 0  # running or waiting
        self._stop = stop
        self._turn = asyncio.Lock()  # A lock is fair, and unlike the executor's queue it forgets clients that leave.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")

    def check_room(self) -> None:
        if self.requests > MAX_WAITING:
            raise Unavailable(f"The queue is full: {MAX_WAITING} requests are waiting. Try again later.")

    async def run(self, job: Callable[[Cancelled], Result]) -> Result:
        """Run `job` in its turn. Its argument tells it when this call has been cancelled."""
        self.check_room()
        abandoned = threading.Event()
        self.requests += 1
        try:
            async with self._turn:
                self._check_running()
                result = await asyncio.wrap_future(
                    self._thread.submit(job, lambda: abandoned.is_set() or self._stop.is_set())
                )
                self._check_running()  # An answer that was cut short must not pass for a whole one.
                return result
        finally:
            abandoned.set()
            self.requests -= 1

    def close(self) -> None:
        self._thread.shutdown()

    def _check_running(self) -> None:
        if self._stop.is_set():
            raise Unavailable("The server is stopping.")
