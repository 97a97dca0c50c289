"""What tests of every part share: real processes, and waiting on a condition."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the extra test data is not beside this clone")

TRAINER = [sys.executable, "-m", "mlm_pretrain"]
PRODUCER = [sys.executable, "-m", "producer"]


def soak(*values):
    """A case for `parametrize` that only `./run.sh test --soak` runs."""
    return pytest.param(*values, marks=pytest.mark.soak)


def combinations(usual, **axes):
    """Parametrize by every combination of these values. All but the `usual` ones are left to the soak."""
    cases = list(itertools.product(*axes.values()))
    assert set(usual) <= set(cases)
    return pytest.mark.parametrize(list(axes), [case if case in usual else soak(*case) for case in cases])


def wait_until(condition, what="a condition", timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return result


def read_lines(path):
    """The whole lines of a JSONL file, which may be missing or being written."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def producers_of(trainer):
    return [child for child in psutil.Process(trainer.pid).children() if "producer" in " ".join(child.cmdline())]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Watched:
    """A process whose output goes to the files `_out` and `_log`."""

    @property
    def out(self):
        return self._out.read_text(errors="replace")

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, condition, what="a condition"):
        """Wait for `condition`, or for that text in the log. Fails at once if the program ends first."""
        holds = (lambda: condition in self.log) if isinstance(condition, str) else condition
        try:
            wait_until(lambda: self.poll() is not None or holds(), what)
        except AssertionError as error:
            raise AssertionError(f"{error}: {condition}\n{self.log}") from None
        assert holds(), f"it exited with {self.returncode} before {condition}:\n{self.log}"

    def finish(self, status=0, timeout=300):
        assert self.wait(timeout) == status, f"exit status {self.returncode}:\n{self.log}"
        assert status not in (0, 2) or "Traceback" not in self.log, self.log
        return self

    def signal_group(self, number):
        os.killpg(self.pid, number)


class Process(Watched, subprocess.Popen):
    """A program in its own process group. What it has printed so far is in `out` and `log`."""

    def __init__(self, command, stem, env=None, **options):
        self._out, self._log = stem.with_suffix(".out"), stem.with_suffix(".log")
        with self._out.open("wb") as out, self._log.open("wb") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": log, "start_new_session": True} | options
            environment = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
            super().__init__([str(word) for word in command], env=environment, **options)


class Processes:
    def __init__(self, folder):
        self._folder, self._started = folder, []

    def start(self, *command, **options):
        return self.start_as(Process, command, **options)

    def start_as(self, kind, command, **options):
        self._started.append(kind(command, self._folder / str(len(self._started)), **options))
        return self._started[-1]

    def run(self, *command, status=0, **options):
        return self.start(*command, **options).finish(status)

    def end_all(self):
        for process in self._started:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError, psutil.Error):
                    descendants = psutil.Process(process.pid).children(recursive=True)  # Some have their own group.
                    process.signal_group(signal.SIGKILL)
                    for descendant in descendants:
                        with contextlib.suppress(psutil.Error):
                            descendant.kill()
                process.wait()
