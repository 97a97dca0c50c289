"""The memory of a run's first checkpoint."""

import pytest

from mlm_pretrain.models.snapshot import Snapshot
from mlm_pretrain.training.checkpoint_writer import CheckpointWriter
from tests.models.samples import make_learner, make_records, save_peer, train


@pytest.mark.parametrize("case", ["default", "fast", "average", "resumed", "saved before a step", "frozen"])
def test_the_first_checkpoint_finds_its_memory_ready_and_none_is_left_over(tmp_path, monkeypatch, case):
    reserved, written, blank = [], [], Snapshot.blank

    def noting(*arguments):
        reserved.extend((snapshot := blank(*arguments)).spare)
        return snapshot

    monkeypatch.setattr(Snapshot, "blank", noting)
    monkeypatch.setattr(CheckpointWriter, "_commit_when_there_is_room", lambda _, one, *__: written.append(one))
    save_peer(tmp_path)
    learner, records = make_learner(tmp_path, recipe="fast" if case == "fast" else "default"), make_records([30, 9])
    if case == "average":
        learner.keep_ema()
    if case == "resumed":
        train(learner, records)
    hooks = dict.fromkeys(("sync_stream", "stopping", "on_disk_full"), lambda *_: None)
    writer = CheckpointWriter(learner, None, None, None, None, **hooks)
    if case == "saved before a step":
        writer.save(None)
    if case == "frozen":
        learner.freeze({"mlmDense.weight"})
    train(learner, records)
    writer.save(None)
    writer.close()

    used, ready = ({one.data_ptr() for one in tensors if one.ndim} for tensors in (written[-1].tensors, reserved))
    assert used <= ready and len(ready - used) == 2 * (case == "frozen") and not written[-1].spare
