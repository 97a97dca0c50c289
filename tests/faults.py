"""Things to do inside a trainer's process before it starts. Each returns a function that can be sent there."""

import errno
import functools
import itertools
import json
import os
import signal
import sys
import threading
import time
from collections import Counter

import numpy as np

from mlm_pretrain.text.records import Record
from tests.shards import serial_of
from tests.support import read_lines

_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.truncate", "os.chmod"}


def _later(function):
    """Makes `function(*arguments)` return a picklable call of it."""
    globals()[f"_{function.__name__}"] = function
    function.__qualname__ = f"_{function.__name__}"
    return lambda *arguments: functools.partial(function, *arguments)


def _on_file_operations(folder, react):
    """Call `react(thread, number, operation, paths)` before each change that Python makes below `folder`."""
    counts = Counter()

    def hook(event, arguments):
        if event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            paths = [str(path) for path in arguments[: 1 + (event in ("os.rename", "os.symlink"))]]
            if paths[-1].startswith(str(folder)) or not os.path.isabs(paths[-1]):  # rmtree's paths are relative.
                thread = threading.current_thread().name
                counts[thread] += 1
                react(thread, counts[thread], event, paths)

    sys.addaudithook(hook)


@_later
def trace_files(folder, trace):
    """Write each file operation, and each fsync, to `trace`."""
    descriptor, fsync = os.open(trace, os.O_WRONLY | os.O_CREAT | os.O_APPEND), os.fsync

    def note(thread, number, operation, paths):
        line = {"thread": thread, "number": number, "operation": operation, "paths": paths}
        os.write(descriptor, json.dumps(line).encode() + b"\n")

    def traced_fsync(synced):
        fsync(synced)
        note(None, None, "fsync", [os.readlink(f"/proc/self/fd/{synced}")])

    _on_file_operations(folder, note)
    os.fsync = traced_fsync


@_later
def die_at_operation(folder, thread, number):
    _on_file_operations(folder, lambda *at: at[:2] == (thread, number) and os.kill(os.getpid(), signal.SIGKILL))


def _around_steps(wrapper):
    """Replace each step by `wrapper(number, learner, take_step)`, where the first of this process is number 1."""
    from mlm_pretrain.training.step import Learner

    step, numbers = Learner.step, itertools.count(1)
    Learner.step = lambda self, *arguments: wrapper(next(numbers), self, lambda: step(self, *arguments))


@_later
def die_in_step(number):
    _around_steps(lambda at, _, take: os.kill(os.getpid(), signal.SIGKILL) if at == number else take())


@_later
def hold_step(number, gate):
    """Say "held", and stay inside that step until the file `gate` exists."""

    def wrapper(at, _, take):
        if at == number:
            print("held", file=sys.stderr, flush=True)
            while not gate.exists():
                time.sleep(0.01)
        return take()

    _around_steps(wrapper)


@_later
def poison_steps(numbers):
    """Make one real gradient infinite in these steps."""

    def wrapper(at, learner, take):
        weight = learner.model.network.embeddings.layerNorm.weight
        with weight.register_hook(lambda gradient: gradient / 0 if at in numbers else gradient):
            return take()

    _around_steps(wrapper)


@_later
def note_records(path):
    """Write which records each step is given."""
    from mlm_pretrain.training.step import Learner

    prepare = Learner.prepare

    def unmasked(record):
        return np.where(record.labels, record.labels, record.ids) if type(record) is Record else record.ids

    def noting(self, records, position):
        with path.open("a") as file:
            print(json.dumps([position, [serial_of(unmasked(record)) for record in records]]), file=file)
        return prepare(self, records, position)

    Learner.prepare = noting


def noted_records(path, steps=None):
    """The serial numbers in the run's final history: a place in the stream that was replayed counts once."""
    places = {place: serial for start, serials in read_lines(path) for place, serial in enumerate(serials, start)}
    return [places[place] for place in range(len(places) if steps is None else sum(s["samples"] for s in steps))]


@_later
def small_samples(capacity):
    """So that a few steps reach the files, fill a sample and make it give up levels."""
    from mlm_pretrain.run import sample

    sample.CAPACITY, sample._BUFFERED = capacity, 0


@_later
def without_events():
    """As on a network file system."""
    from watchdog.events import FileSystemEventHandler

    FileSystemEventHandler.dispatch = lambda *_: None


@_later
def without_package(name):
    sys.modules[name] = None


@_later
def not_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@_later
def with_environment(values):
    os.environ.update({name: str(value) for name, value in values.items()})


@_later
def out_of_memory():
    """Ask for more than any machine has, in the middle of the backward pass."""
    import torch

    def wrapper(_, learner, take):
        learner.model.network.embeddings.layerNorm.weight.register_hook(lambda _: torch.empty(1 << 55))
        return take()

    _around_steps(wrapper)


@_later
def out_of_memory_in_the_update():
    import torch

    from mlm_pretrain.training.step import Learner

    Learner.update = lambda *_: torch.empty(1 << 55)


def _before_writing_checkpoints(check):
    from mlm_pretrain.models.snapshot import Snapshot

    write = Snapshot.write

    def checked(self, folder):
        if number := check(folder):
            raise OSError(number, os.strerror(number))
        write(self, folder)

    Snapshot.write = checked


@_later
def room_for_checkpoints(count):
    _before_writing_checkpoints(lambda folder: len(list(folder.parent.glob("step-*"))) >= count and errno.ENOSPC)


@_later
def room_for_claims(count):
    from mlm_pretrain.spool.claims import Claims

    take = Claims.take

    def cramped(self, name, number):
        if len(self.numbers()) >= count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return take(self, name, number)

    Claims.take = cramped


@_later
def failing_checkpoints(numbers):
    _before_writing_checkpoints(lambda _: numbers and numbers.pop(0))


@_later
def note_reductions(path):
    """Write the size of each all_reduce."""
    import torch.distributed as dist

    all_reduce = dist.all_reduce

    def noting(tensor, **options):
        with path.open("a") as file:
            print(tensor.numel(), file=file)
        return all_reduce(tensor, **options)

    dist.all_reduce = noting


@_later
def settle_interned_strings():
    """pathlib interns names. Python rebuilds its table of them now and then, and the first time that costs 4 MB."""
    for number in range(500_000):
        sys.intern(f"name {number}")
