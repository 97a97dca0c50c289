"""A program for `first_model.py`: build the model that RUN began with, write it to FOLDER, and print its origin."""

import sys
from pathlib import Path

from mlm_pretrain.common.program import run_program, show
from mlm_pretrain.models.loading import start_again
from mlm_pretrain.models.snapshot import Snapshot
from mlm_pretrain.run.folder import RunFolder, read_json


def rebuild(run: Path, folder: Path) -> None:
    stored = read_json(RunFolder(run).settings) or {}
    Snapshot.of(start_again(stored)).write(folder)
    if not stored["pretrained"]:
        show("random weights")
    elif "model" in stored.get("revisions", {}) and not stored["weights"]:
        show(stored["model"])
    else:  # Files can change, and another run can train on.
        show(f"{stored['weights'] or stored['model']}, as it is now")


if __name__ == "__main__":
    sys.exit(run_program(lambda: rebuild(*map(Path, sys.argv[1:]))))
