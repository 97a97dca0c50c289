"""Replay and the anchor: what a step has besides its new records."""

import shutil
from collections import Counter

import numpy as np
import pytest

from mlm_pretrain.run.progress import BufferExtent
from mlm_pretrain.stream.decoding import Decoder
from mlm_pretrain.stream.replay import ReplayMixer
from mlm_pretrain.stream.replay_buffer import ReplayBuffer
from mlm_pretrain.text.masking import Masker
from mlm_pretrain.text.records import StoredRecord
from mlm_pretrain.text.tokenizer import Tokenizer
from tests import faults
from tests.shards import MASK, fill, record, shard_files, write_shard
from tests.stream.runs import continual, steps_of


def test_each_record_is_new_once_and_only_trained_ones_are_replayed(processes, tmp_path, noted, objective):
    job = continual(processes, tmp_path / "job", objective=objective)
    for first in (0, 100):
        fill(job.spool, [37, 63], labelled=objective == "mlm", first=first)
        job.train(faults.note_records(noted))

    trained = []
    for new, old in steps_of(job, noted):
        assert set(old) <= set(trained) and len(set(old)) == len(old)
        trained += new
    assert sorted(trained) == list(range(200))
    assert [(line["samples"], line["replayed"]) for line in job.metrics] == [(8, 0)] + [(4, 4)] * 48
    assert sorted(line["samples"] for line in job.ledger) == [37, 37, 63, 63] and shard_files(job.spool) == []
    assert sum(line["tokens"] for line in job.ledger) == sum(s["tokens"] - s["replayed_tokens"] for s in job.metrics)
    late = Counter(serial // 100 for _, old in steps_of(job, noted)[-12:] for serial in old)
    assert late[0] > 12 and late[1] > 12, "both arrivals are replayed, though the first one's shards are gone"


def test_replay_works_alone_and_a_short_step_keeps_its_share(job):
    fill(job.spool, [8 + 6 + 3])
    job.train(continual=False, replay=0.25, max_steps=10)
    assert [(line["samples"], line["replayed"]) for line in job.metrics] == [(8, 0), (6, 2), (3, 1)]
    assert not (job.run / "latest/trainer/live.safetensors").exists()


def test_old_text_never_makes_a_step_by_itself(job, tmp_path):
    fill(job.spool, [10])
    trainer = job.start(flush_seconds=0, anchor=fill(tmp_path, [50], first=1000)[0])
    trainer.wait_for("waiting for shards")
    assert [line["samples"] for line in job.metrics] == [7, 3]
    fill(job.spool, [3], first=10)
    trainer.wait_for(lambda: len(job.ledger) == 2)
    assert [line["samples"] for line in job.metrics] == [7, 3, 3]


def test_a_shards_loss_is_over_its_own_records(job):
    fill(job.spool, [8])
    job.train()
    write_shard(job.spool / "easy", [record(9) | {"masked_lm_labels": [0] * 24}] * 4)
    job.train()
    assert job.metrics[-1]["labels"] > 0 and (job.ledger[-1]["labels"], job.ledger[-1]["loss"]) == (0, None)


def test_a_masked_record_is_replayed_unmasked_and_with_fresh_masks(job, tmp_path):
    original = np.array([2, *range(10, 30), 3])
    ids, labels = original.copy(), np.zeros_like(original)
    ids[[3, 4]], labels[[3, 4]] = [MASK, 99], original[[3, 4]]
    label = Decoder(Masker(Tokenizer.load(str(job.model.parent))).example, 0, keep_plain=True).examples
    mixer = ReplayMixer(ReplayBuffer(tmp_path / "sample", BufferExtent()), None, 0.5, lambda _: 2, seed=0)
    new = [StoredRecord(ids, labels, None).plain()]
    replayed = [old for step in range(30) for old in mixer.old_examples(new, 2 * step, label)]
    assert all((np.where(old.labels, old.labels, old.ids) == original).all() for old in replayed)
    assert len({tuple(old.labelled) for old in replayed}) > 25


@pytest.mark.parametrize("harm", ["overwritten", "removed"])
def test_a_run_goes_on_with_what_is_left_of_its_replay_sample(job, noted, harm):
    fill(job.spool, [40])
    job.train(faults.note_records(noted))
    if harm == "removed":
        shutil.rmtree(job.run / "replay")
    else:
        (path := job.run / "replay/level-00.tokens").write_bytes(bytes(path.stat().st_size))
    fill(job.spool, [80], first=40)
    assert "goes on without" in job.train(faults.note_records(noted)).log

    steps = steps_of(job, noted)
    assert sorted(serial for new, _ in steps for serial in new) == list(range(120))
    assert all(len(old) == 4 for _, old in steps[10:])
    assert any(serial < 40 for _, old in steps[9:] for serial in old) == (harm != "removed")


def test_the_anchor_is_in_every_step_and_is_never_consumed(processes, tmp_path, noted, objective):
    job = continual(processes, tmp_path / "job", objective=objective, anchor=tmp_path / "anchor")
    fill(tmp_path / "anchor", [5, 5], labelled=objective == "mlm", first=1000)
    before = shard_files(tmp_path / "anchor")
    fill(job.spool, [97], labelled=False)
    job.train(faults.note_records(noted))

    anchored = [[serial for serial in old if serial >= 1000] for _, old in steps_of(job, noted)]
    assert [len(serials) for serials in anchored] == [1] * 31
    assert {serial < 1005 for (serial,) in anchored} == {True, False}
    assert shard_files(tmp_path / "anchor") == before and [line["samples"] for line in job.ledger] == [97]


def test_an_anchor_of_text_is_read_again_only_when_it_changes_and_may_go(job, tmp_path, noted):
    text, arrivals = tmp_path / "general.txt", iter(range(0, 1000, 7))
    job.settings |= {"anchor": text, "replay": 0}

    def train():
        fill(job.spool, [7], first=next(arrivals))
        log = job.train(faults.note_records(noted)).log
        return "reading the anchor" in log, steps_of(job, noted)[-1][1], "is gone" in log

    text.write_text("w6 w6 w6 w9 w9")
    assert train() == (True, [10101], False)
    assert train() == (False, [10101], False)
    text.write_text("w7 w7 w7 w9 w9 w9")
    assert train() == (True, [20202], False)
    (job.run / "anchor/source.json").write_text("{")
    assert train() == (True, [20202], False)
    text.unlink()
    assert train() == (False, [20202], True)


def test_an_anchor_in_the_spool_or_for_another_model_is_refused(job, tmp_path):
    assert "would be trained and deleted" in job.train(anchor=fill(job.spool, [8])[0], status=2).log
    foreign = write_shard(tmp_path / "foreign", [{"input_ids": [2, 9999, 3]}])
    assert "another tokenizer" in job.train(anchor=foreign, status=2).log
    assert job.metrics == []


def test_the_users_files_in_the_anchors_folder_are_never_deleted(job, tmp_path):
    (job.run / "anchor").mkdir(parents=True)
    (text := job.run / "anchor/general.txt").write_text("w6 w7 w8")
    assert "Move it elsewhere" in job.train(anchor=text, status=2).log
    job.train(anchor=fill(tmp_path, [5])[0])
    assert text.read_text() == "w6 w7 w8"
