"""What the trainer last said that it was doing. If it is not running and said no last word, it crashed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from mlm_pretrain.common import UserError, files
from mlm_pretrain.run.folder import RunFolder, write_json

State = Literal["training", "waiting", "stopped", "finished"]


class Diverged(UserError):
    """The model went bad, and no shard is to blame."""


class Activity:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._state: State | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        self.note("training")
        try:
            yield
        except UserError as error:
            self.note("stopped", str(error), diverged=isinstance(error, Diverged))
            raise

    def note(self, state: State, error: str | None = None, *, diverged: bool = False) -> None:
        if state != self._state:
            try:
                values = {"state": state, "since": round(time.time(), 3), "error": error, "diverged": diverged}
                write_json(self._run.activity, values)
                self._state = state
            except OSError as failure:
                if not files.is_disk_full(failure):
                    raise
