"""TensorBoard events."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError, log


class TensorBoardWriter:
    def __init__(self, folder: Path, done: int) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UserError(
                "--tensorboard needs an extra. In the clone, run `.venv/bin/pip install '.[tensorboard]'`, or the same "
                "with the pip that installed mlm-pretrain."
            ) from None
        # The steps after a checkpoint happen again, and `purge_step` has TensorBoard drop their first values.
        self._writer = SummaryWriter(str(folder), purge_step=done + 1 if done else 0, flush_secs=30)
        self._broken = False

    def add(self, prefix: str, line: Mapping[str, Any]) -> None:
        """Every number in a line of metrics or of evaluations."""
        try:
            for key, value in line.items():
                is_figure = isinstance(value, int | float) and not isinstance(value, bool)
                if is_figure and key not in ("step", "time") and not self._broken:
                    self._writer.add_scalar(f"{prefix}/{key}", value, line["step"])
        except OSError as error:  # Its thread has died, of a full disk for one. That must not end the run.
            log.warning("no more TensorBoard events until the next start: %s", error)
            self._broken = True

    def close(self) -> None:
        with suppress(OSError):
            if not self._broken:
                self._writer.close()
