"""Which checkpoints that wait in memory a later best may replace."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from mlm_pretrain.config.train import CheckpointSettings
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.progress import Progress
from mlm_pretrain.training.checkpoint_writer import CheckpointWriter
from tests.models.samples import make_learner, save_peer


@pytest.mark.parametrize(("healthy_step", "written"), [(2, ["step-2"]), (1, ["step-1", "step-2"])])
def test_one_that_the_guard_would_go_back_to_is_written(tmp_path, healthy_step, written):
    save_peer(tmp_path / "model")
    (run := RunFolder(tmp_path / "run")).checkpoints.mkdir(parents=True)
    others = dict.fromkeys(("sync_stream", "tidy", "stopping", "on_disk_full"), lambda *_: False)
    writer = CheckpointWriter(make_learner(tmp_path / "model"), run, Mock(), Mock(), CheckpointSettings(), **others)
    for step in (1, 2):
        probe = {"healthy_step": min(step, healthy_step), "records": [[[5], [6]]]}
        writer.take(replace(Progress(), step=step), probe, outdoes_held=True)
    writer.close()
    assert sorted(folder.name for folder in run.checkpoints.iterdir()) == written
