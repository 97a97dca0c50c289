"""Work that would take the GIL from the training thread, done in a process that imports no torch.

On a GPU that thread gives up the GIL at each of a step's hundreds of launches, so whatever Python another thread runs
meanwhile is added to the step.
"""

import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

State = TypeVar("State")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_WORTH_A_PROCESS = 0.3  # seconds of work, which is about what starting one costs

# Not multiprocessing, which would import the user's script again, or fork a process that has threads and a GPU.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(int(sys.argv[1]))"


class Cancelled(Exception):
    """Work was given up on request."""


class WorkerProcess(Generic[State]):
    """Calls functions on `state` for one thread: on that thread at first, and then in a process that takes it over."""

    _connection: Connection

    def __init__(self, state: State) -> None:
        self._state: State | None = state
        self._spent, self._closed = 0.0, False
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def call(
        self,
        function: Callable[Concatenate[State, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        if self._state is not None and self._spent < _WORTH_A_PROCESS:
            began = time.thread_time()
            try:
                return function(self._state, *args, **kwargs)
            finally:
                self._spent += time.thread_time() - began
        try:
            if self._state is not None:
                self._connection = self._start()
                self._connection.send(self._state)
                self._state = None
            self._connection.send((function, args, kwargs))
            answer: tuple[Result, Exception | None] = self._connection.recv()
        except (EOFError, OSError) as cause:
            if self._closed:
                raise Cancelled from None
            raise RuntimeError("a process that prepares the data is gone. The same command resumes.") from cause
        result, error = answer
        if error:
            raise error
        return result

    def close(self) -> None:
        """From any thread. A call that is waiting for the process raises Cancelled."""
        with self._lock:
            self._closed = True
            if self._process:
                self._process.kill()
                self._process.wait()

    def _start(self) -> Connection:
        near, far = Pipe()
        command = [sys.executable, "-c", _PROGRAM, str(far.fileno()), *map(str, sys.path)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        # It inherits the mask, so from its first instant a signal to the whole group is for the trainer alone to heed.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
        try:
            with far, self._lock:
                if self._closed:
                    raise Cancelled
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[far.fileno()], env=environment
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return near


def _serve(descriptor: int) -> None:
    """This thread only listens, so that the process ends with its parent even in the middle of a call."""
    connection, worker = Connection(descriptor), ThreadPoolExecutor(1)
    try:
        state = connection.recv()
        while True:
            worker.submit(_answer, connection, state, *connection.recv())
    except (EOFError, OSError):
        os._exit(0)


def _answer(connection: Connection, state: object, function: Callable[..., object], args: Any, kwargs: Any) -> None:
    try:
        try:
            connection.send((function(state, *args, **kwargs), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            connection.send((None, error))
    except BaseException:  # Such as a panic in a library. Without an answer, the parent would wait for ever.
        os._exit(1)
