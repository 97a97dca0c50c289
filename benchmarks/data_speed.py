"""What data and checkpoints cost the trainer. Run it on an idle machine; docs/performance.md has the results."""

import dataclasses
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from mlm_pretrain.spool.format import MANIFEST, PARTS, part
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.spool.writer import ShardWriter, encode, publish
from mlm_pretrain.text.records import Expected
from mlm_pretrain.text.tokenizer import Tokenizer

VOCABULARY, LENGTH = 21_128, 512


class Bench:
    """A scratch folder with a tokenizer, and ways to fill a spool and to train from it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(5, VOCABULARY))]
        (folder / "vocab.txt").write_text("\n".join(words) + "\n")
        self.fingerprint = Tokenizer.load(str(folder)).fingerprint
        self._rng = np.random.default_rng(0)
        self._records = [self._record() for _ in range(500)]

    def _record(self) -> bytes:
        ids = self._rng.integers(5, VOCABULARY, LENGTH) * (np.arange(LENGTH) < self._rng.integers(308, LENGTH + 1))
        labels = ids * (self._rng.random(LENGTH) < 0.15)
        return encode({"input_ids": ids.tolist(), "masked_lm_labels": labels.tolist()})

    def shard(self, stem: Path, records: int) -> Path:
        stem.parent.mkdir(parents=True, exist_ok=True)
        writer = ShardWriter(stem)
        for index in self._rng.integers(len(self._records), size=records):
            writer.add(self._records[index])
        writer.finish(objective="mlm", tokenizer_fingerprint=self.fingerprint)
        return stem

    def fill(self, name: str, shards: int, records: int) -> None:
        """Hard links to one shard: the trainer does all the same work on each."""
        source = self.shard(self.folder / name / "source/train", records)
        (spool := self.folder / name / "spool").mkdir(exist_ok=True)
        for number in range(shards):
            for suffix in (*PARTS, MANIFEST):
                if part(source, suffix).exists():
                    os.link(part(source, suffix), spool / f"train_{number}{suffix}")

    @contextmanager
    def trainer(self, name: str, *flags: object) -> Iterator[psutil.Popen]:
        (folder := self.folder / name).mkdir(exist_ok=True)
        words = ["train", "--spool=spool", "--out=run", "--model=tiny", "--tokenizer=..", "--precision=fp32"]
        words += ["--no-continual", "--grad-accum=16", *flags]
        command = [sys.executable, "-m", "mlm_pretrain", *map(str, words)]
        with psutil.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    process.terminate()

    def metrics(self, name: str) -> list[dict[str, Any]]:
        path = self.folder / name / "run/metrics.jsonl"
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def wait(condition: Callable[[], object], trainer: psutil.Popen, tick: float = 0.05) -> None:
    while not condition():
        if trainer.poll() is not None:
            raise SystemExit(f"the trainer exited with {trainer.returncode}")
        time.sleep(tick)


def reading(bench: Bench) -> None:
    stem = bench.shard(bench.folder / "reading/train", 10_000)
    rates = []
    for _ in range(3):
        began = time.process_time()
        shard = Shard(stem, Expected(VOCABULARY, LENGTH, 0, bench.fingerprint))
        tokens = shard.check().tokens
        checked = time.process_time()
        for index in np.random.default_rng(0).permutation(len(shard)).tolist():
            shard[index]
        rates.append([tokens / (checked - began), tokens / (time.process_time() - began)])
    checking, both = np.median(rates, axis=0) / 1e6
    print(f"Million tokens a CPU-second: {checking:.1f} to open and check a shard, {both:.1f} to also read it again")


def noticing(bench: Bench) -> None:
    spool, activity, delays = bench.folder / "idle/spool", bench.folder / "idle/run/activity.json", []
    with bench.trainer("idle", "--batch-size=1000") as trainer:
        wait(lambda: activity.exists() and "waiting" in activity.read_text(), trainer)
        idle = trainer.cpu_percent(interval=10)
        for number in range(20):
            publish(bench.shard(bench.folder / "idle/staged/train", 10), spool / f"train_{number}")
            began = time.perf_counter()
            wait(lambda: not any(spool.glob(f"*{MANIFEST}")), trainer, tick=0.001)
            delays.append(time.perf_counter() - began)
            time.sleep(0.1)
    print(f"Idle: {idle:.1f}% of a core")
    print(f"A new shard is claimed in {statistics.median(delays):.3f} s, and at most {max(delays):.3f} s")


def scaling(bench: Bench) -> None:
    """Short steps of a tiny model, so that a cost of the data has nowhere to hide."""
    print("Shards × records   tokens/s   waiting   resident MB   shard changes")
    for run, (shards, records) in enumerate([(20, 50), (200, 50), (20, 2000), (20, 20_000), (20, 50)]):
        bench.fill(name := f"scaling-{run}", shards, records)
        with bench.trainer(name, "--grad-accum=1") as trainer:
            wait(lambda: len(bench.metrics(name)) >= 60, trainer, tick=0.5)
            memory = sum(process.memory_info().rss for process in (trainer, *trainer.children())) / 1e6
        steps = bench.metrics(name)[20:60]
        seconds, tokens, waited = (sum(step[key] for step in steps) for key in ("seconds", "tokens", "wait_seconds"))
        changes = 60 * 7 // records - 20 * 7 // records
        figures = f"{tokens / seconds:>10,.0f} {waited / seconds:>9.2%} {memory:>13,.0f} {changes:>15}"
        print(f"{shards:>6} × {records:<7,} {figures}")


def resuming(bench: Bench) -> None:
    """The deep run's history is made up: training 125,000 steps would take a day."""
    bench.fill("resume", 1, 100)
    with bench.trainer("resume", "--grad-accum=1", "--max-steps=1") as trainer:
        trainer.wait()
    from mlm_pretrain.run.checkpoints import Checkpoints
    from mlm_pretrain.run.folder import RunFolder

    run, seconds = RunFolder(bench.folder / "resume/run"), {}
    for depth in (10, 20, 124_990, 125_000):
        checkpoint, line = Checkpoints(run).recover(), bench.metrics("resume")[0]
        assert checkpoint
        Checkpoints(run).add(
            dataclasses.replace(checkpoint.progress, step=depth),
            partial(
                shutil.copytree, checkpoint.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("SHA256SUMS")
            ),
        )
        run.metrics.write_text("".join(json.dumps(line | {"step": step + 1}) + "\n" for step in range(depth)))
        began = time.time()
        with bench.trainer("resume", "--grad-accum=1", f"--max-steps={depth + 1}", "--exit-when-idle=0") as trainer:
            trainer.wait()
        seconds[depth] = bench.metrics("resume")[depth]["time"] - began
    print(
        "From the command to the end of the next step: "
        + ", ".join(f"{s:.1f} s at step {d:,}" for d, s in seconds.items())
    )


def checkpointing(bench: Bench) -> None:
    """With `base`, the time in the loop's callbacks at a checkpoint, beside a bare copy into memory that is ready."""
    from bert4torch.callbacks import Callback

    from mlm_pretrain import TrainConfig, train

    class Stopwatch(Callback):
        def on_batch_end(self, global_step: int, local_step: int, logs: dict[str, Any]) -> None:
            self.ended = time.perf_counter()

        def on_epoch_end(self, global_step: int, epoch: int, logs: dict[str, Any]) -> None:
            stalled = time.perf_counter()
            while not (bench.folder / f"checkpoint/run/checkpoints/step-{logs['step']}").exists():
                time.sleep(0.01)
            written = time.perf_counter()
            time.sleep(0.5)  # until the older checkpoints are pruned
            state = [*self.model.parameters(), *(t for one in self.optimizer.state.values() for t in one.values())]
            copies = [tensor.detach().clone() for tensor in state]
            began = time.perf_counter()
            size = sum(copy.copy_(tensor.detach()).nbytes for copy, tensor in zip(copies, state, strict=True))
            print(
                f"A checkpoint of {size / 1e9:.1f} GB stalls training for {stalled - self.ended:.2f} s; "
                f"a bare copy takes {time.perf_counter() - began:.2f} s, "
                f"and writing goes on for {written - stalled:.1f} s"
            )

    bench.fill("checkpoint", 1, 100)
    paths = {"spool": bench.folder / "checkpoint/spool", "out": bench.folder / "checkpoint/run"}
    steps = {"batch_size": 1, "grad_accum": 1, "max_steps": 4, "checkpoint_every_steps": 1, "steps_per_epoch": 1}
    train(TrainConfig(model="base", tokenizer=str(bench.folder), continual=False, **paths, **steps), [Stopwatch()])


if __name__ == "__main__":
    parts = {function.__name__: function for function in (reading, noticing, scaling, resuming, checkpointing)}
    with tempfile.TemporaryDirectory() as scratch:
        shared = Bench(Path(scratch))
        for chosen in sys.argv[1:] or parts:
            parts[chosen](shared)
