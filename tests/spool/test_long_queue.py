"""With many shards waiting, a claim costs no more, and is still the one that the seed chooses."""

import errno
import os
import random
from unittest import mock

import pytest

from mlm_pretrain.config.train import SpoolSettings
from mlm_pretrain.spool import format
from mlm_pretrain.spool.arrivals import Arrivals
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.supply import Supply
from mlm_pretrain.text.records import Expected
from tests.shards import POSITIONS, SUFFIXES, VOCABULARY, file, record, write_shard

NEVER, SEED = 10_000, 3


@pytest.fixture(autouse=True)
def _without_flushing():
    with mock.patch("os.fsync"):
        yield


def queue(spool, shards, prefix="train"):
    source, names = write_shard(spool.parent / prefix, [record(0)]), [f"{prefix}_{n}" for n in range(shards)]
    spool.mkdir(exist_ok=True)
    for name in names:
        for suffix in SUFFIXES:
            os.link(file(source, suffix), file(spool / name, suffix))
    return sorted(names)


def supply_of(spool, poll_seconds=NEVER):
    settings = SpoolSettings(spool=spool, poll_seconds=poll_seconds)
    return Supply(Claims(spool, "run"), Expected(VOCABULARY, POSITIONS, 0, ""), settings, 1, 1, SEED)


def take(supply):
    while not (claim := supply.take(0.1)):
        assert not supply.is_dry()
    return claim.name


def chosen(names, claims):
    return [names.pop(random.Random(f"{SEED}:{n}").randrange(len(names))) for n in range(1, claims + 1)]


def test_the_names_listed_for_a_claim_do_not_grow_with_the_queue(tmp_path):
    names, listed, file_names = queue(spool := tmp_path / "spool", 2000), [], format.file_names

    def counting(folder):
        listed.append(len(found := file_names(folder)))
        return found

    with mock.patch.object(format, "file_names", counting), (supply := supply_of(spool)).running():
        assert [take(supply) for _ in range(100)] == chosen(names, 100)
    assert sum(listed) / 100 < 1000, "of the spool's 8,000"


def test_a_claim_that_a_full_disk_held_up_is_still_the_same(tmp_path):
    names, real = queue(spool := tmp_path / "spool", 200), Claims.take
    failures = iter([False, True])

    def cramped(*arguments):
        if next(failures, False):
            raise OSError(errno.ENOSPC, "full")
        return real(*arguments)

    supply, stopped_clock = supply_of(spool, poll_seconds=0.01), mock.Mock(monotonic=lambda: 0.0)
    with (
        mock.patch.object(Claims, "take", cramped),
        mock.patch("mlm_pretrain.spool.arrivals.time", stopped_clock),
        supply.running(),
    ):
        assert [take(supply) for _ in range(4)] == chosen(names, 4)


def test_a_new_shard_is_found_at_once_when_others_have_taken_the_queue(tmp_path):
    queue(spool := tmp_path / "spool", 500)
    supply = supply_of(spool)
    supply._move()
    for path in spool.glob("train*"):
        path.unlink()
    queue(spool, 1, "late")
    take(supply)
    while supply._move() is None:
        pass
    assert take(supply) == "late_0"


def test_behind_a_long_queue_a_shard_is_seen_by_the_next_poll_and_is_not_given_up_unseen(tmp_path):
    queue(spool := tmp_path / "spool", 500)
    stem = write_shard(spool / "slow", [record(0)])
    whole = file(stem, ".dat").read_bytes()
    file(stem, ".dat").write_bytes(whole[:9])
    (arrivals := Arrivals(spool)).scan()
    file(stem, ".dat").write_bytes(whole)
    assert not arrivals.look(NEVER, NEVER) and "slow" in arrivals.incomplete()
    assert arrivals.look(NEVER, settle_seconds=0) and "slow" in arrivals.ready()
    queue(spool, 1, "late")
    assert arrivals.look(0, NEVER) and "late_0" in arrivals.ready()
