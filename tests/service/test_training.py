"""The main job: shards in, a checkpoint out."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import faults
from tests.shards import POSITIONS, fill, record, shard_files, write_shard
from tests.support import SHARED, needs_shared
from tests.trainers import Job


def test_every_record_is_trained_once_across_shard_boundaries(job, tmp_path):
    fill(job.spool, [5, 1, 9, 3])
    job.train(faults.note_records(tmp_path / "seen"))

    seen = faults.noted_records(tmp_path / "seen")
    assert sorted(seen) == list(range(18))
    assert [serial for serial in seen if 6 <= serial < 15] != list(range(6, 15)), "a shard's records are shuffled"
    assert [(line["step"], line["samples"]) for line in job.metrics] == [(1, 4), (2, 4), (3, 4), (4, 4), (5, 2)]
    for key, column in (("tokens", "input_ids"), ("labels", "masked_lm_labels")):
        assert sum(line[key] for line in job.metrics) == sum(v != 0 for n in range(18) for v in record(n)[column])
    assert [(line["claim"], line["outcome"]) for line in job.ledger] == [(n, "trained") for n in (1, 2, 3, 4)]
    assert sorted(line["samples"] for line in job.ledger) == [1, 3, 5, 9]
    assert shard_files(job.spool) == []
    assert (job.run / "latest").resolve().name == "step-5"


def test_a_run_equals_a_plain_transformers_loop(job, tmp_path):
    """Accumulation, decay groups, clipping, warm-up and the schedule, all at once."""
    job.train()
    start = shutil.copytree(job.run / "latest", tmp_path / "start")
    shutil.rmtree(job.run)
    fill(job.spool, [13, 11])
    options = {"max_steps": 6, "warmup_steps": 2, "weight_decay": 0.5, "dropout": 0}
    job.train(faults.note_records(tmp_path / "seen"), model=start, **options)

    peer = transformers.AutoModelForMaskedLM.from_pretrained(start).eval()
    groups = [
        {"params": [p for p in peer.parameters() if (p.ndim > 1) == bool(d)], "weight_decay": d} for d in (0.5, 0)
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.98), eps=1e-6)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 6)
    seen = faults.noted_records(tmp_path / "seen")
    assert len(job.metrics) == 6
    for number, line in enumerate(job.metrics):
        records = [record(serial) for serial in seen[4 * number : 4 * number + 4]]
        ids, labels = (torch.tensor([one[key] for one in records]) for key in ("input_ids", "masked_lm_labels"))
        loss = peer(input_ids=ids, attention_mask=ids != 0, labels=labels.masked_fill(labels == 0, -100)).loss
        assert (line["loss"], line["lr"]) == pytest.approx((loss.item(), schedule.get_last_lr()[0]), abs=1e-5)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    ours = load_file(job.run / "latest/model.safetensors")
    for name, parameter in peer.named_parameters():
        torch.testing.assert_close(ours[name], parameter.detach(), atol=1e-4, rtol=0)


def test_the_seed_decides_the_run(processes, tmp_path):
    jobs = [Job(processes, tmp_path / str(number), seed=seed) for number, seed in enumerate([1, 1, 2])]
    for job in jobs:
        fill(job.spool, [3] * 6, labelled=False)
        job.train()
    assert jobs[0].history() == jobs[1].history()
    assert [line["name"] for line in jobs[0].ledger] != [line["name"] for line in jobs[2].ledger]


def test_it_waits_then_trains_what_arrives_and_flushes_the_leftovers(job):
    trainer = job.start(flush_seconds=0.3)
    trainer.wait_for("waiting for shards")
    fill(job.spool, [6])
    trainer.wait_for(lambda: job.checkpoints == [2] and not shard_files(job.spool))
    assert [line["samples"] for line in job.metrics] == [4, 2]
    assert job.metrics[0]["wait_seconds"] >= 1


def test_leftovers_wait_for_the_next_shard_and_going_idle_takes_a_checkpoint(job):
    fill(job.spool, [6])
    trainer = job.start()
    trainer.wait_for("2 records at hand")
    trainer.wait_for(lambda: job.checkpoints == [1])
    assert "train_000000.dat" in shard_files(job.spool / ".claimed"), "it is only partly trained"
    fill(job.spool, [2], first=6)
    trainer.wait_for(lambda: job.checkpoints == [1, 2] and not shard_files(job.spool))
    assert [line["samples"] for line in job.metrics] == [4, 4]


def test_a_retired_shard_stays_until_a_checkpoint_covers_it(job, tmp_path):
    fill(job.spool, [4] * 5)
    trainer = job.start(faults.hold_step(4, tmp_path / "gate"), exit_when_idle=0)
    trainer.wait_for("held")
    trainer.wait_for("checkpoint of step 1 written")
    retired = [f"{line['name']}.dat" for line in job.ledger]
    assert [name in shard_files(job.spool) for name in retired] == [False, True, True]
    (tmp_path / "gate").touch()
    trainer.finish()
    assert job.checkpoints == [1, 5], "retirements close together share a checkpoint"


def test_old_checkpoints_are_pruned_but_milestones_keep_their_weights(job):
    fill(job.spool, [50])
    job.train(max_steps=12, checkpoint_every_steps=2, keep_checkpoints=2, milestone_steps=3)
    assert job.checkpoints == [10, 12]
    assert sorted(path.name for path in (job.run / "milestones").iterdir()) == ["step-3", "step-6", "step-9"]
    assert not (job.run / "milestones/step-6/trainer").exists()
    assert "%" in job.command("fill-mask", job.run / "milestones/step-6", "w7 [MASK]").finish().out


def test_keep_shards_archives_them(job):
    fill(job.spool, [4, 4])
    names = shard_files(job.spool)
    job.train(keep_shards=True)
    assert shard_files(job.spool) == shard_files(job.spool / ".archive") == names


def test_a_finished_run_returns_untouched_claims_and_can_be_extended(job, tmp_path):
    fill(job.spool, [6] * 4)
    spy = faults.note_records(tmp_path / "seen")
    assert "finished at step 2" in job.train(spy, max_steps=2, warmup_steps=None).log
    assert len(list(job.spool.glob("*.json"))) == 2
    assert len(shard_files(job.spool / ".claimed")) == 4
    before = job.history()
    assert "raise --max-steps" in job.train(max_steps=2, warmup_steps=None).log
    assert job.history() == before

    job.train(spy, max_steps=4000, warmup_steps=None)
    assert sorted(faults.noted_records(tmp_path / "seen")) == list(range(24))
    assert json.loads((job.run / "settings.json").read_text())["warmup_steps"] == 0, "fixed at the first start"


def test_finish_ends_a_constant_rate_with_a_short_decay_that_survives_a_crash(job, tmp_path):
    fill(job.spool, [100])
    trainer = job.start(faults.hold_step(5, tmp_path / "gate"), faults.die_in_step(8), schedule="constant")
    trainer.wait_for("held")
    job.command("finish", job.run, "--steps", 4).finish()
    (tmp_path / "gate").touch()
    trainer.finish(-9)
    assert "finished at step 9" in job.train(schedule="constant").log
    assert [line["lr"] for line in job.metrics] == pytest.approx([0, *[0.01] * 5, 0.0075, 0.005, 0.0025])


def test_records_without_labels_are_masked_by_words_if_they_say_where_words_start(job):
    ids = [2, *range(10, 30), 3]
    write_shard(job.spool / "a", [{"input_ids": ids, "word_starts": [1, *[1, 0, 0, 0] * 5, 1]}] * 20)
    job.train(batch_size=1, grad_accum=1, mask_rate=0.3)
    counts = [line["labels"] for line in job.metrics]
    assert all(count % 4 == 0 for count in counts) and 4 <= sum(counts) / 20 <= 8


def test_a_mask_rate_without_effect_gets_one_warning(job):
    fill(job.spool, [4, 4])
    assert job.train(mask_rate=0.3).log.count("has no effect") == 1
    fill(job.spool, [4], first=8)
    assert "has no effect" not in job.train(mask_rate=0.15).log


def test_a_step_without_labels_is_harmless(job):
    job.train()
    before = job.weights
    write_shard(job.spool / "a", [{"input_ids": [2, 9, 3], "masked_lm_labels": [0, -100, 0]}] * 8)
    job.train()
    assert [(line["loss"], line["labels"]) for line in job.metrics] == [(None, 0)] * 2
    assert job.weights == before
    assert shard_files(job.spool) == []


@needs_shared
@pytest.mark.parametrize(
    "kind", ["stock", "python38", "windows", "numpy1", "numpy2", "unpadded", "rewritten", "sqlite", "gdbm", "ndbm"]
)
def test_shards_saved_in_every_way(job, kind):
    for path in (SHARED / "shards" / kind).iterdir():
        shutil.copyfile(path, job.spool / path.name)
    config = json.loads(job.model.read_text()) | {"vocab_size": 21128}
    job.model.write_text(json.dumps(config))
    job.train(max_length=64, settle_seconds=0)

    (line,) = job.ledger
    if kind in ("gdbm", "ndbm"):
        assert line["outcome"] == "quarantined" and kind in line["reason"] and "dbm.dumb" in line["reason"]
        return
    expected = json.loads((SHARED / "shards/expected.json").read_text())
    totals = [sum(step[key] for step in job.metrics) for key in ("samples", "tokens", "labels")]
    assert totals == [expected["records"], expected["tokens"], expected["labels"]]
    assert not [path for path in job.spool.rglob("*") if path.is_file()]


def test_padding_beyond_the_models_positions_is_no_fault(job):
    write_shard(job.spool / "a", [{key: value + [0] * POSITIONS for key, value in record(1).items()}])
    job.train()
    assert job.ledger[0]["outcome"] == "trained"
