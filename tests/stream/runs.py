"""Runs under --continual, and what their steps were made of."""

import json

from mlm_pretrain.config.train import ModelSettings
from mlm_pretrain.models.loading import start_model
from mlm_pretrain.models.snapshot import Snapshot
from tests.support import read_lines
from tests.trainers import Job


def continual(processes, folder, **settings):
    """With steps of 2 × 4 records, which are random ids that the screen would stop."""
    usual = {"continual": True, "max_steps": "none", "grad_accum": 4, "screen": False}
    return Job(processes, folder, **usual | settings)


def pretrain(job):
    """Give the job's model weights, so that it is continued."""
    model = start_model(ModelSettings(model=str(job.model)), seed=7)
    (folder := job.folder / "pretrained").mkdir()
    Snapshot.of(model).write(folder)
    job.settings["model"] = folder
    return job


def steps_of(job, noted):
    """The serial numbers of each step's new records and of its others, from the file of `faults.note_records`."""
    by_position, position, steps = dict(read_lines(noted)), 0, []
    for line in job.metrics:
        serials = by_position[position]
        assert len(serials) == line["samples"] + line.get("replayed", 0)
        steps.append((serials[: line["samples"]], serials[line["samples"] :]))
        position += len(serials)
    return steps


def whole_state(job):
    """The history and the average, and also the live weights, the optimizer and the extent of the replay sample."""
    trainer = {path.name: path.read_bytes() for path in (job.run / "latest/trainer").iterdir()}
    return job.history(), [line["replayed"] for line in job.metrics], trainer


def state_json(job):
    return json.loads((job.run / "latest/trainer/state.json").read_text())
