"""TensorBoard events."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlm_pretrain.errors import UserError


class Events:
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

    def add(self, prefix: str, line: Mapping[str, Any]) -> None:
        """Every number in a line of metrics or of evaluations."""
        for key, value in line.items():
            if key not in ("step", "time") and isinstance(value, int | float):
                self._writer.add_scalar(f"{prefix}/{key}", value, line["step"])

    def close(self) -> None:
        self._writer.close()
