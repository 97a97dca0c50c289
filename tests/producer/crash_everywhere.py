"""Run the producer once for each of its durable operations, die right after that one, and run it again.

Usage: crash_everywhere.py FOLDER ARGUMENTS... Run N works in FOLDER/N, and the last is never disturbed.
With ONLY_COMMITS in the environment, it dies only before and after each change of its state. With STRIDE,
it dies at only one in so many of those places.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import producer.pipeline  # noqa: F401 - imported once, before the forks
from producer import cli
from producer.publishing import state
from producer.records import batching


def run(folder, arguments, fatal):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    count = itertools.count(1)

    def mortal(function):
        def call(*arguments):
            function(*arguments)
            if next(count) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

        return call

    batching.BATCH = 1500
    if "ONLY_COMMITS" in os.environ:
        before, after = mortal(lambda: None), mortal(state.State.commit)
        os.fsync, state.State.commit = lambda _: None, lambda self: before() or after(self)
    else:
        os.fsync, os.replace = mortal(lambda _: None), mortal(os.replace)
        state.State.commit = mortal(state.State.commit)
    os.chdir(folder)
    os._exit(cli.main(arguments))


if __name__ == "__main__":
    for number in itertools.count(1, int(os.environ.get("STRIDE", 1))):
        folder = Path(sys.argv[1], str(number))
        folder.mkdir(parents=True)
        if (status := run(folder, sys.argv[2:], number)) != -signal.SIGKILL:
            sys.exit(status)
        assert run(folder, sys.argv[2:], None) == 0
