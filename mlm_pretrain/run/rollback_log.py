"""The times that a run was rolled back to an earlier checkpoint. Its other journals forget what was undone."""

import time
from typing import Literal

from mlm_pretrain.common import files
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.journal import Journal, Line


def entry(cause: Literal["rewind", "ruin", "damage"], from_step: int, to_step: int, reason: str) -> Line:
    return {"time": round(time.time(), 3), "cause": cause, "from_step": from_step, "to_step": to_step, "reason": reason}


def record(run: RunFolder, line: Line) -> None:
    """Append a line once, though a crash may repeat the call. A full disk costs the line, and holds nothing up."""
    journal = Journal(run.rollback_log)
    try:
        journal.rewind(lambda _: True, lambda _: None)  # A crash may have torn the last line.
        if next(journal.backwards(), None) != line:
            journal.append(line)
        journal.sync()
        files.sync(run.path)
    except OSError as error:
        if not files.is_disk_full(error):
            raise
