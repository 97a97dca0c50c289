"""Make records of batches, in this process or in several others."""

import functools
import gc
import multiprocessing
import os
import queue
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from mlm_pretrain.common.signals import stop_signals
from mlm_pretrain.formats.sections import Section
from producer.records.batching import Batch, Result

Work = Callable[[Sequence[Section], Sequence[int]], Result]  # from a batch's text and its seed


class Workers(NamedTuple):
    start: Callable[[Sequence[Section], Sequence[int]], Callable[[], Result]]  # Returns what waits for the result.
    prefetch: int  # How many batches must be under way to keep all the workers busy.

    def started(
        self, batches: Iterable[Batch], seed: Sequence[int], count: int, ahead: deque[Batch]
    ) -> Iterator[Batch]:
        """Start each batch before its turn, and keep it in `ahead`. Its seed is its number, counted on from `count`."""
        for batch in batches:
            if batch.sections:
                count += 1
                batch.result = self.start(batch.sections, [*seed, 1, count])
            ahead.append(batch)
            if len(ahead) == self.prefetch:
                yield ahead.popleft()
        while ahead:
            yield ahead.popleft()


@contextmanager
def working(work: Work, count: int | None, prefetch: int | None = None) -> Iterator[Workers]:
    """Enter this before taking any lock, which a forked worker would go on holding.

    The standard pools are not used because their workers outlive a parent that is killed, and their parent can hang
    when a worker is. With a pipe to each worker, either side sees the other's end.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = count or max(1, min(4, cores // 2))
    if count == 1:
        yield Workers(lambda sections, seed: functools.partial(work, sections, seed), prefetch or 1)
        return
    context = multiprocessing.get_context("fork")  # So that the tokenizer is loaded once.
    idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
    ours, processes = [], []
    for _ in range(count):
        near, far = context.Pipe()
        ours.append(near)
        idle.put(near)
        processes.append(context.Process(target=_serve, args=(work, far, ours), daemon=True))
        processes[-1].start()
        far.close()
    threads = ThreadPoolExecutor(count)
    # A worker's thread here needs the GIL for each piece of a batch in the pipe, and the worker idles meanwhile.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(interval / 20)
    try:
        yield Workers(lambda sections, seed: threads.submit(_ask, idle, sections, seed).result, prefetch or 2 * count)
    finally:
        sys.setswitchinterval(interval)
        for process in processes:
            process.kill()
            process.join()
        threads.shutdown(cancel_futures=True)


def _ask(idle: queue.SimpleQueue[Connection], sections: Sequence[Section], seed: Sequence[int]) -> Result:
    connection = idle.get()
    try:
        connection.send((seed, *zip(*sections, strict=True)))  # Columns pickle many times faster.
        return connection.recv()
    except (EOFError, OSError):
        raise RuntimeError("a worker died. If memory ran out, lower --workers. The same command resumes.") from None
    finally:
        idle.put(connection)


def _serve(work: Work, connection: Connection, inherited: list[Connection]) -> None:
    gc.freeze()  # or a collection would copy all the pages that it shares with its parent
    signal.set_wakeup_fd(-1)
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)  # The parent gets them too, and decides.
    for other in inherited:
        other.close()
    with suppress(EOFError, ConnectionError):
        while True:
            seed, *columns = connection.recv()
            connection.send(work(list(map(Section, *columns)), seed))
