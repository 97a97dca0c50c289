"""Real trainer processes that start in milliseconds: each is forked from a server that has already imported torch."""

import multiprocessing
import os
import sys
from pathlib import Path

from tests.shards import POSITIONS, write_model
from tests.support import Watched, read_lines

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preloaded"])


class Fork(Watched):
    """`mlm-pretrain WORDS`. Each of `before` is called in the new process first, to watch it or to set a fault."""

    def __init__(self, words, stem, before=()):
        self._out, self._log = stem.with_suffix(".out"), stem.with_suffix(".log")
        self._out.touch()
        self._log.touch()
        self._process = _FORKS.Process(target=_main, args=([str(word) for word in words], self._out, self._log, before))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.returncode

    def signal_group(self, number):
        os.kill(self.pid, number)


def _main(words, out, log, before):
    import torch

    from mlm_pretrain.cli import main

    for descriptor, path in ((1, out), (2, log)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    for prepare in before:
        prepare()
    sys.exit(main(words))


class Job:
    """A spool, a run folder and a very small model, for a run of a set length with steps of 2 × 2 records."""

    def __init__(self, processes, folder, spool=None, objective="mlm", **settings):
        self._processes, self.folder = processes, Path(folder)
        self.spool, self.run = spool or self.folder / "spool", self.folder / "run"
        self.spool.mkdir(parents=True, exist_ok=True)
        self.model = write_model(self.folder / "model", objective)
        self.settings = {"spool": self.spool, "out": self.run, "model": self.model, "max_length": POSITIONS}
        self.settings |= {"batch_size": 2, "grad_accum": 2, "max_steps": 1000, "warmup_steps": 1, "lr": 0.01}
        self.settings |= {"continual": False, "precision": "fp32", "device": "cpu"} | settings

    def flags(self, **changes):
        given = {name.replace("_", "-"): value for name, value in (self.settings | changes).items()}
        switches = [f"--{'' if v else 'no-'}{name}" for name, v in given.items() if isinstance(v, bool)]
        return switches + [f"--{name}={v}" for name, v in given.items() if not isinstance(v, bool | None)]

    def command(self, *words, before=()):
        return self._processes.start_as(Fork, words, before=before)

    def start(self, *before, **changes):
        return self.command("train", *self.flags(**changes), before=before)

    def train(self, *before, status=0, **changes):
        """Train until the data, or the schedule, runs out."""
        return self.start(*before, **{"exit_when_idle": 0} | changes).finish(status)

    @property
    def metrics(self):
        return read_lines(self.run / "metrics.jsonl")

    @property
    def ledger(self):
        return read_lines(self.run / "shards.jsonl")

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in (self.run / "checkpoints").glob("step-*"))

    @property
    def weights(self):
        return (self.run / "latest/model.safetensors").read_bytes()

    def history(self):
        """All that two runs on the same data must agree on."""
        steps = [[line[key] for key in ("step", "loss", "lr", "samples", "tokens", "labels")] for line in self.metrics]
        shards = [{key: value for key, value in line.items() if key != "id"} for line in self.ledger]
        return steps, sorted(shards, key=lambda line: line["name"]), self.weights
