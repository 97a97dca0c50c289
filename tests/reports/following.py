"""A user who does what a message says, word for word."""

import re
import shlex
import signal
from pathlib import Path

from tests.guards.texts import LENGTH, reader
from tests.reports.runs import status_of
from tests.stream.runs import pretrain
from tests.support import PRODUCER, read_lines


def obey(job, sentence):
    """Run the command line that a sentence quotes. Return the last process."""
    words = shlex.split(re.search("`(.*?)`", sentence)[1])
    while words:
        end = [*words, "&&"].index("&&")
        (program, *arguments), words = words[:end], words[end + 1 :]
        if program == "rm":
            Path(*arguments).unlink()
        else:
            assert program == "mlm-pretrain"
            done = to_rest(job, *arguments)
    return done


def to_rest(job, *arguments, before=(), status=0):
    """A trainer on a shared spool stays, so it gets Ctrl-C once it has nothing to do."""
    process = job.command(*arguments, before=before)
    process.wait_for(lambda: process.poll() is not None or "at rest at step" in process.log)
    if process.poll() is None:
        process.signal_group(signal.SIGTERM)
    return process.finish(status)


def sentence(text, start):
    assert start in text, text
    return text[text.index(start) :].splitlines()[0]


class User:
    """With a folder of text, for a run with its `own` input or for mlm-produce. The paths need quoting."""

    def __init__(self, processes, folder, way, **settings):
        usual = {"continual": True, "max_steps": None, "checkpoint_min_seconds": None, "lr": 0.003}
        usual["flush_seconds"] = 0
        self.job = pretrain(reader(processes, folder / "Ann's work", **usual | settings))
        self.texts, self._processes, self._is_own = self.job.folder / "texts", processes, way == "own"
        self.texts.mkdir()
        self.job.settings["config"] = self.config = self.job.folder / "settings.toml"
        self.config.write_text("[produce]\nheld_out = 0.1\nworkers = 1\n")  # A set large enough to show a change.
        if self._is_own:
            self.job.spool, self.job.settings["spool"] = self.job.run / "spool", None

    def write(self, name, text):
        words = text.split()
        paragraphs = (" ".join(words[place : place + 40]) for place in range(0, len(words), 40))
        (self.texts / name).write_text("\n\n".join(paragraphs))

    def produce(self, *flags):
        options = "--spool", self.job.spool, "--tokenizer", self.job.model.parent, "--max-length", LENGTH
        self._processes.run(*PRODUCER, self.texts, *options, "--config", self.config, *flags)

    def train(self, *before, status=0, **changes):
        if not self._is_own:
            self.produce()
        self._command = ["train", *[self.texts] * self._is_own, *self.job.flags(**changes)]
        return to_rest(self.job, *self._command, before=before, status=status)

    def follow(self, text, start):
        advice = sentence(text, start)
        if (by_producer := "run your mlm-produce command with `--again`") in advice:
            self.produce("--again")
            advice = advice.partition(by_producer)[2]
        if found := re.search("run your first train command with `(.*?)`", advice):
            flags = shlex.split(found[1])
            self.job.run = Path(flags[flags.index("--out") + 1])
            return to_rest(self.job, *self._command, *flags)
        return obey(self.job, advice)

    @property
    def verdict(self):
        return status_of(self.job)["verdict"]

    @property
    def records(self):
        """The new ones, in the run's history."""
        return sum(line["samples"] for line in self.job.metrics)

    @property
    def losses(self):
        """The last of each set."""
        return {line["name"]: line["loss"] for line in read_lines(self.job.run / "eval.jsonl")}
