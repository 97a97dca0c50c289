"""Several ready shards are trained together, and shared with other trainers."""

import pytest

from tests import faults
from tests.shards import fill, shard_files
from tests.stream.runs import continual, state_json, steps_of


def claimed(job):
    return list(job.spool.glob(".claimed/*/0*"))


def test_a_step_draws_on_a_few_shards_and_few_are_held(job, noted):
    fill(job.spool, [40] * 12)
    job.train(faults.note_records(noted), replay=0, max_steps=40)
    mixed = [len({serial // 40 for serial in new}) for new, _ in steps_of(job, noted)]
    assert sum(mixed) / len(mixed) > 3 and max(mixed) <= 6
    assert len(claimed(job)) == len(state_json(job)["open"]) == 4


def test_one_shard_is_trained_without_waiting_for_company(job):
    fill(job.spool, [16])
    job.start().wait_for(lambda: job.ledger)
    assert len(job.metrics) == 3


def test_release_gives_every_open_shard_back(job):
    fill(job.spool, [40] * 6)
    job.train(max_steps=5)
    assert len(claimed(job)) == 4
    assert "Gave 4 shards back" in (out := job.command("release", job.run).finish().out)
    assert "24 records will repeat" in out and len(list(job.spool.glob("train*.json"))) == 6
    job.train()
    assert [line["samples"] for line in job.ledger] == [40] * 6 and shard_files(job.spool) == []


@pytest.mark.parametrize(("ready", "most_held"), [(4, 2), (20, 5)])
def test_a_trainer_takes_extra_shards_only_if_the_others_have_enough(processes, job, tmp_path, ready, most_held):
    other = continual(processes, tmp_path / "other", spool=job.spool)
    fill(job.spool, [400, 400], first=100_000)
    busy = other.start(faults.hold_step(1, tmp_path / "never"))
    busy.wait_for("held")

    fill(job.spool, [400] * ready)
    job.train(max_steps=5)
    assert len(state_json(job)["open"]) == most_held - 1
    assert len(list(job.spool.glob("train*.json"))) >= ready - most_held


def test_with_no_room_for_another_claim_it_trains_those_that_it_has(job):
    fill(job.spool, [16] * 6)
    job.train(faults.room_for_claims(2), poll_seconds=0.05, checkpoint_min_seconds=0)
    assert [line["samples"] for line in job.ledger] == [16] * 6
