"""Where a run's spool is now. The path in its settings is wrong once the two have been moved."""

import os
from pathlib import Path
from typing import Any

from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.spool import format
from mlm_pretrain.spool.claims import Claims


def find_spool(run: RunFolder, settings: dict[str, Any], given: Path | None = None) -> Path:
    """The one that is given, or at its old place as seen from the run, or at its old path.

    Whichever has the run's shards comes first, since --config may name the spool of another run.
    """
    stored, run_id = Path(settings["spool"]), settings["run_id"]
    beside = Path(os.path.normpath(run.path.resolve() / os.path.relpath(stored, settings["out"])))

    def evidence(spool: Path) -> tuple[bool, bool, bool]:
        if not os.access(spool, os.R_OK | os.X_OK) or not spool.is_dir():
            return False, False, False
        return bool(Claims(spool, run_id).numbers()), (spool / format.ARCHIVE / run_id).is_dir(), True

    places = [given.resolve()] if given else []
    places += [beside, stored] if beside.is_relative_to(run.path.resolve()) else [stored, beside]
    return max(places, key=evidence)
