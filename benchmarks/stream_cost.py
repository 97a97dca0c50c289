"""What --continual costs in time and memory. `stream.py --cost` runs it."""

import json
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from contest import print_table, run_python, spread
from data_speed import VOCABULARY, Bench

from mlm_pretrain import TrainConfig, train
from mlm_pretrain.run.checkpoints import _seal, read_progress
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.sample import Sample
from mlm_pretrain.text.records import PlainRecord

TURNS, WARM_STEPS, STEPS, SAMPLES = 3, 5, 40, (100_000, 1_000_000)


def train_until(bench, name, last_step, **settings):
    """`tiny` on 8 records a step, in a process of its own. The smaller the step, the more the average weighs."""
    places = {"spool": bench.folder / name / "spool", "out": bench.folder / name / "run", "tokenizer": bench.folder}
    shape = {"model": "tiny", "batch_size": 8, "grad_accum": 1, "device": "cpu", "precision": "fp32"}
    shape["screen"] = False  # The records are random ids.
    return run_python(__file__, json.dumps(places | shape | {"max_steps": last_step} | settings, default=str))


def speed(bench):
    rates = {False: [], True: []}
    for turn in range(TURNS):
        for continual, measured in rates.items():
            bench.fill(name := f"speed-{continual}-{turn}", 6, 1000)
            train_until(bench, name, WARM_STEPS + STEPS, continual=continual)
            steps = bench.metrics(name)[WARM_STEPS:]
            measured.append(sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps))
    ratio = statistics.median(rates[True]) / statistics.median(rates[False])
    print(f"Tokens a second: {spread(rates[True])} with --continual, {spread(rates[False])} without: {ratio:.1%}\n")
    return [f"{ratio:.1%} of the speed"] if ratio < 0.95 else []


def with_sample(bench, records):
    """A run at its first step, whose replay sample is as if it had trained that many records."""
    bench.fill(name := f"sample-{records}", 6, 1000)
    train_until(bench, name, 1, continual=True)
    run, rng = RunFolder(bench.folder / name / "run"), np.random.default_rng(0)
    progress = read_progress(run.latest)
    sample = Sample(run.replay, progress.replay)
    for _ in range(records // 1000):
        sample.offer([PlainRecord(ids, None) for ids in rng.integers(5, VOCABULARY, (1000, 128))], rng)
    sample.sync()
    (run.latest / "trainer/SHA256SUMS").unlink()
    _seal(run.latest.resolve(), replace(progress, replay=sample.extent))
    return name


def stall_and_memory(bench):
    names, stalls, peaks = [with_sample(bench, records) for records in SAMPLES], ([], []), ([], [])
    for turn in range(1, TURNS + 1):
        for name, stall, peak in zip(names, stalls, peaks, strict=True):
            done = train_until(bench, name, 25 * turn, continual=True, checkpoint_every_steps=5)
            stall.append(1000 * statistics.median(line["stall"] for line in done.steps[1:]))  # The first allocates.
            peak.append(done.peak_bytes / 1e6)
    rows = zip(SAMPLES, stalls, peaks, strict=True)
    header = ["Records in the sample", "Stall for a checkpoint, ms", "Peak memory, MB"]
    print_table(header, [[f"{records:,}", spread(stall, 1), spread(peak)] for records, stall, peak in rows])
    # Both are noisy, so more means more in every turn.
    return [f"more {what}" for what, (few, many) in (("stall", stalls), ("memory", peaks)) if min(many) > max(few)]


def measure():
    """Print the figures, and return the targets that they miss."""
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch))
        return speed(bench) + stall_and_memory(bench)


if __name__ == "__main__":
    from mlm_pretrain.training.checkpoint_writer import CheckpointWriter

    def timed_save(self, *arguments, save=CheckpointWriter.save):
        began = time.perf_counter()
        save(self, *arguments)
        print(json.dumps({"stall": time.perf_counter() - began}))

    CheckpointWriter.save = timed_save
    train(TrainConfig(**json.loads(sys.argv[1])))
