"""A program for `first_model.py`: build the model that RUN began with, write it to FOLDER, and print its origin."""

import sys
from pathlib import Path
from typing import Any

from mlm_pretrain.common import hub
from mlm_pretrain.common.program import run_program
from mlm_pretrain.config.fields import fields_of
from mlm_pretrain.config.train import ModelSettings
from mlm_pretrain.models.loading import start_model
from mlm_pretrain.models.snapshot import Snapshot
from mlm_pretrain.run.folder import RunFolder, read_json


def rebuild(run: Path, folder: Path) -> None:
    stored = read_json(RunFolder(run).settings) or {}
    pinned = {name: f"{hub.split(stored[name])[0]}@{commit}" for name, commit in stored.get("revisions", {}).items()}
    values: dict[str, Any] = stored | pinned
    settings = ModelSettings(**{name: values[name] for name in fields_of(ModelSettings) if name in values})
    Snapshot.of(start_model(settings, seed=stored["seed"])).write(folder)
    if not stored["pretrained"]:
        print("random weights")
    elif "model" in pinned and not stored["weights"]:
        print(stored["model"])
    else:  # Files can change, and another run can train on.
        print(f"{stored['weights'] or stored['model']}, as it is now")


if __name__ == "__main__":
    sys.exit(run_program(lambda: rebuild(*map(Path, sys.argv[1:]))))
