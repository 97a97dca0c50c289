"""The releases and today's code, each used as a user would use it."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from tests.support import Watched, wait_until

RELEASES = {"first": "2488498c2af414b94cde47f3237fe3193d79f203", "second": "e217e67e1082bed990ae1c8905d0a89692735346"}
HERE = Path(__file__).parent


def only(name):
    """Marks a test that is for one release."""
    return pytest.mark.parametrize("release", [name], indirect=True)


def flags(**settings):
    words = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            words += [f"--{name}={item}" for item in (value if isinstance(value, list) else [value])]
    return words


def toml(**settings):
    return "".join(f"{name} = {json.dumps(value, default=str)}\n" for name, value in settings.items())


class Fork(Watched):
    """`python WORDS` in the current directory, with the project's packages taken from `code`."""

    def __init__(self, words, stem, server, code, cwd=None, env=None, stdin=os.devnull):
        self._server, self._out, self._log = server, stem.with_suffix(".out"), stem.with_suffix(".log")
        self._out.touch()
        self._log.touch()
        request = {"words": list(map(str, words)), "code": code, "cwd": cwd or Path.cwd(), "env": env or {}}
        self.pid, self.returncode = self._ask(request | {"stdin": stdin, "out": self._out, "log": self._log}), None

    def _ask(self, request):
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        answer = self._server.stdout.readline()
        assert answer, self._server.log
        return json.loads(answer)

    def poll(self):
        if self.returncode is None:
            self.returncode = self._ask(self.pid)
        return self.returncode

    def wait(self, timeout=300):
        wait_until(lambda: self.poll() is not None, "the process to end", timeout)
        return self.returncode

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)

    @property
    def json(self):
        return json.loads(self.out)


class Version:
    def __init__(self, name, code, processes, server):
        self.name, self.code, self._processes, self._server = name, code, processes, server

    def _fork(self, *words, **options):
        return self._processes.start_as(Fork, words, server=self._server, code=self.code, **options)

    def start(self, command, *words, **options):
        """A command of mlm-pretrain, or `produce` for mlm-produce."""
        program = ["producer"] if command == "produce" else ["mlm_pretrain", command]
        return self._fork("-m", *program, *words, **options)

    def run(self, *words, status=0, **options):
        return self.start(*words, **options).finish(status)

    def arguments(self):
        """Of each command: the flags and positionals that --help lists, with their choices."""
        found = {}
        for command, text in self.ask("helps").items():
            found[command] = {}
            for names in re.findall(r"^  ((?:-|[A-Z]{2})\S*(?: \S+)*)", text, re.MULTILINE):
                choices = {word for word in re.split("[ |]", names) if "|" in names and word[0].islower()}
                found[command] |= {name.split()[0].rstrip("."): choices for name in names.split(", ")}
        return found

    def start_script(self, function, **arguments):
        """A function of `scripts.py`."""
        return self._fork(HERE / "scripts.py", function, json.dumps(arguments, default=str))

    def ask(self, function, **arguments):
        return self.start_script(function, **arguments).finish().json

    def train_until(self, step, *words, ending=signal.SIGTERM, checkpoint=0):
        """The trainer gets the signal after that step, once it has a checkpoint from `checkpoint` or later."""
        trainer = self.start_script("train_until", words=words, step=step, ending=ending, checkpoint=checkpoint)
        return trainer.finish(-ending if ending == signal.SIGKILL else 0)

    def produce_until(self, shards, *words, ending=signal.SIGTERM):
        producer = self.start("produce", *words, f"--max-ready={shards}")
        producer.wait_for("paused: the spool is full")
        producer.signal_group(ending)
        return producer.finish(-ending if ending == signal.SIGKILL else 0)
