"""Things to do inside a trainer's process before it starts. Each returns a function that can be sent there."""

import errno
import functools
import gc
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


def main_thread_operations(trace):
    """The numbers at which `die_at_operation` can kill the main thread, from the file of `trace_files`."""
    return [line["number"] for line in read_lines(trace) if line["thread"] == "MainThread"]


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
def scale_gradients(numbers, factor):
    """Make one real gradient far larger in these steps."""

    def wrapper(at, learner, take):
        weight = learner.model.network.embeddings.layerNorm.weight
        with weight.register_hook(lambda gradient: gradient * (factor if at in numbers else 1)):
            return take()

    _around_steps(wrapper)


@_later
def erode_weights(deviation):
    """Add noise after each step, as too high a rate does."""
    import torch

    def wrapper(_, learner, take):
        outcome = take()
        for parameter in learner.model.network.parameters():
            parameter.data += deviation * torch.randn_like(parameter)
        return outcome

    _around_steps(wrapper)


@_later
def ruinous_shard(name):
    """Each step with a record of that shard is taken at a thousand times the rate."""
    from mlm_pretrain.callbacks import DivergenceCheck
    from mlm_pretrain.training.schedules import Schedule

    watch, rate, names = DivergenceCheck.watch, Schedule.rate, []

    def noting(self, steps):
        for step in watch(self, steps):
            names[:] = [shard_slice.name for shard_slice in step.shard_slices]
            yield step

    DivergenceCheck.watch = noting
    Schedule.rate = lambda self, done: rate(self, done) * (1000 if name in names else 1)


@_later
def failing_reads(suffix, errors):
    """The next reads of files with that ending fail with these numbers. A 0 lets one pass."""

    def fail(path):
        if str(path).endswith(suffix) and errors and (number := errors.pop(0)):
            raise OSError(number, os.strerror(number), str(path))

    pread = os.pread
    sys.addaudithook(
        lambda event, arguments: event == "open" and not arguments[2] & os.O_ACCMODE and fail(arguments[0])
    )
    os.pread = lambda descriptor, *place: fail(os.readlink(f"/proc/self/fd/{descriptor}")) or pread(descriptor, *place)


@_later
def silly_renames(name):
    """As on NFS while someone reads each file of that name: it stays as .nfsXXXX, which cannot be removed."""
    unlink = os.unlink

    def on_nfs(path, *, dir_fd=None):
        if os.path.basename(path).startswith(".nfs"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), path)
        if os.path.basename(path).endswith(name):
            return os.rename(
                path, os.path.join(os.path.dirname(path), ".nfs0001"), src_dir_fd=dir_fd, dst_dir_fd=dir_fd
            )
        return unlink(path, dir_fd=dir_fd)

    os.unlink = on_nfs


@_later
def without_flock():
    import fcntl

    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    fcntl.flock = refuse


@_later
def impatient_heartbeat():
    from mlm_pretrain.monitoring import heartbeat

    heartbeat._BEAT_SECONDS, heartbeat._HUNG_SECONDS = 0.05, 1.0


@_later
def freeze_from_step(number, prefixes):
    """As a callback would, and so on rank 0 alone."""
    from mlm_pretrain.progress_log import Reporting

    def freeze(self, global_step, local_step, logs=None):
        for name, parameter in self.model.named_parameters():
            if global_step + 1 >= number and name.startswith(prefixes):
                parameter.requires_grad_(False)

    Reporting.on_batch_begin = freeze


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
    from mlm_pretrain.stream import replay_buffer

    replay_buffer.CAPACITY, replay_buffer._BUFFERED = capacity, 0


@_later
def worker_process_after(seconds):
    from mlm_pretrain.common import worker_process

    worker_process._WORTH_A_PROCESS = seconds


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
def room_for_tokens(most):
    """A larger micro-batch runs out of memory at the end of its backward pass."""
    import torch

    def on_embedded(module, inputs, rows):
        if rows.requires_grad and len(rows) > most:
            rows.register_hook(lambda _: torch.empty(1 << 55))

    def wrapper(_, learner, take):
        with learner.model.network.embeddings.layerNorm.register_forward_hook(on_embedded):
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
def disk_full_while(marker):
    _before_writing_checkpoints(lambda _: marker.exists() and errno.ENOSPC)


@_later
def slow_checkpoints(seconds):
    _before_writing_checkpoints(lambda _: time.sleep(seconds))


@_later
def slow_steps(seconds):
    _around_steps(lambda number, learner, take: time.sleep(seconds) or take())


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
def collect_garbage_every(steps):
    """safetensors leaves cycles at each checkpoint, and beside torch's million objects a full collection is rare."""

    def wrapper(at, _, take):
        if at % steps == 0:
            gc.collect()
        return take()

    _around_steps(wrapper)


@_later
def settle_interned_strings():
    """pathlib interns names. Python rebuilds its table of them now and then, and the first time that costs 4 MB."""
    for number in range(500_000):
        sys.intern(f"name {number}")
