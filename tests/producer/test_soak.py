"""Both programs beside a log that is rotated, through kills, stops and a full disk: each line is trained once."""

import itertools
import json
import os
import random
import resource
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

import pytest

from tests import faults
from tests.producer.shards import append, jsonl, read_shard, write
from tests.producer.test_housekeeping import compress, copytruncate, rename
from tests.shards import serial_of

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")

LINES = 60  # at a time


class Log:
    """Each line spells its number and fills a record. It is too short for cleaning to drop, should it come twice."""

    def __init__(self, path):
        self.path, self.count, self.rotations = write(path, ""), 0, itertools.count(1)
        self.ends = {}  # the lines up to the end of each rotated file

    def grow(self):
        numbers = range(self.count, self.count + LINES)
        append(self.path, jsonl(" ".join(f"w{5 + n // 100**place % 100}" for place in range(4)) for n in numbers))
        self.count += LINES

    def rotate(self, rng):
        old = rng.choice([rename, copytruncate])(self.path, f"{self.path.name}.{next(self.rotations)}")
        if rng.random() < 0.5:
            compress(old)
            old = old.with_name(f"{old.name}.gz")
        self.ends[old] = self.count

    def delete(self, taken):
        """The rotated files whose lines have all been seen."""
        for path in [path for path, end in self.ends.items() if all(number in taken for number in range(end))]:
            path.unlink()
            del self.ends[path]


class Witness:
    """Hears through a pipe, which a full disk does not stop, which records each step is given."""

    def __init__(self, path, spool):
        os.mkfifo(path)
        self.path, self._spool, self._pipe = path, spool, os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._heard, self._places, self.sets = b"", {}, {}

    def lines(self):
        """Trained or held out. A step that is made again after a kill takes the place of the one that was lost."""
        with suppress(BlockingIOError):
            self._heard += os.read(self._pipe, 1 << 20)
        *steps, self._heard = self._heard.split(b"\n")
        for start, serials in map(json.loads, steps):
            self._places.update(enumerate(serials, start))
        for path in self._spool.glob(".held-out/*.json"):
            if path not in self.sets:
                self.sets[path] = [serial_of(record["input_ids"]) for record in read_shard(path.with_suffix(""))]
        return Counter(itertools.chain(self._places.values(), *self.sets.values()))


def limit_files(process, size):
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize(
    "rounds", [pytest.param(1, marks=pytest.mark.slow), pytest.param(9, marks=pytest.mark.soak)], ids=["short", "long"]
)
def test_each_line_is_trained_once_or_held_out(tmp_path, processes, job, rounds):
    rng = random.Random()
    log, witness = Log(tmp_path / "logs/chat.jsonl"), Witness(tmp_path / "steps", job.spool)
    job.settings |= {"batch_size": 32, "grad_accum": 1, "max_steps": 10**6, "lr": 1e-4, "flush_seconds": 0.2}
    job.settings |= {"checkpoint_every_steps": 5, "checkpoint_min_seconds": 0, "poll_seconds": 0.2}
    words = [
        rng.choice([log.path, log.path.parent]),
        "--spool",
        job.spool,
        "--model",
        job.model.parent,
        "--max-length",
        7,
    ]
    words += ["--watch", "--quiet-seconds", 0.3, "--shard-records", 50, "--max-ready", 6, "--workers", 1]

    def start(name):
        if name == "trainer":
            process = job.start(faults.note_records(witness.path))
            process.wait_for("steps of warm-up")
        else:
            process = processes.start(sys.executable, "-m", "tests.producer.hasty", *words)
            process.wait_for("watching")
        return process

    def work():
        for _ in range(rng.randint(2, 6)):
            log.grow()
            time.sleep(rng.uniform(0, 0.15))  # It only varies the moment of the next fault.
            if rng.random() < 0.3:
                log.rotate(rng)
            log.delete(witness.lines())

    running = {name: start(name) for name in ("trainer", "producer")}
    mishaps = [*itertools.product(running, [signal.SIGKILL, signal.SIGTERM]), ("producer", signal.SIGKILL), None]
    for mishap in (mishap for _ in range(rounds) for mishap in rng.sample(mishaps, len(mishaps))):
        work()
        if mishap:
            name, number = mishap
            running[name].signal_group(number)
            running[name].finish(-number if number == signal.SIGKILL else 0)
            work()
            running[name] = start(name)
        else:
            said = len((producer := running["producer"]).log)
            limit_files(producer, 20_000)
            work()
            producer.wait_for(lambda: "the disk is full" in producer.log[said:])  # noqa: B023
            limit_files(running["trainer"], 20_000)
            work()
            for process in running.values():
                limit_files(process, resource.RLIM_INFINITY)

    running["producer"].wait_for(lambda: len(witness.lines()) >= log.count, "every line")
    for name in ("producer", "trainer"):
        running[name].signal_group(signal.SIGTERM)
        running[name].finish()
    job.train(faults.note_records(witness.path))
    assert witness.lines() == Counter(range(log.count)) and witness.sets
    held_out = sum(map(len, witness.sets.values()))
    assert sum(step["samples"] for step in job.metrics) == log.count - held_out
