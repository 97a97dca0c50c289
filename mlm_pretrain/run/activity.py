"""What the trainer last said that it was doing. If it is not running and said no last word, it crashed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from mlm_pretrain.common import UserError, files
from mlm_pretrain.run.folder import RunFolder, write_json

State = Literal["training", "waiting", "stopped", "finished"]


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
            self.note("stopped", str(error))
            raise

    def note(self, state: State, error: str | None = None) -> None:
        if state != self._state:
            try:
                write_json(self._run.activity, {"state": state, "since": round(time.time(), 3), "error": error})
                self._state = state
            except OSError as failure:
                if not files.is_disk_full(failure):
                    raise
