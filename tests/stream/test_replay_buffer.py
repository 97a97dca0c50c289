"""The sample behind replay and the anchor: uniform, bounded, never rewritten, and hurt only where it is damaged."""

import logging
import os

import numpy as np
import pytest

from mlm_pretrain.run.progress import BufferExtent
from mlm_pretrain.stream import replay_buffer as samples
from mlm_pretrain.stream.replay_buffer import ReplayBuffer, prune
from mlm_pretrain.text.records import PlainRecord


def offer(sample, serials, seed=0):
    rng = np.random.default_rng([seed, serials[0]])
    for start in range(0, len(serials), 50):
        sample.offer([PlainRecord(np.full(1 + n % 7, n), None) for n in serials[start : start + 50]], rng)
    sample.sync()


def everything(sample):
    records = sample.draw(len(sample), np.random.default_rng(0))
    assert all(ids.tolist() == [ids[0]] * (1 + ids[0] % 7) for ids, *_ in records)
    return sorted(int(ids[0]) for ids, *_ in records)


def test_it_has_every_record_until_it_is_full_and_then_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "CAPACITY", 400)
    sample = ReplayBuffer(tmp_path, BufferExtent())
    offer(sample, range(400))
    assert everything(sample) == list(range(400))
    for start in range(400, 20_000, 400):
        offer(sample, range(start, start + 400))
        prune(tmp_path, [sample.extent])
        assert 150 < len(sample) <= 400
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 400 * (16 + 4 * 7)


def test_old_and_new_records_are_drawn_equally_often(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "CAPACITY", 500)
    tenths = np.zeros(10)
    for seed in range(20):
        sample = ReplayBuffer(tmp_path / str(seed), BufferExtent())
        offer(sample, range(3000), seed)
        drawn = [ids[0] for ids, *_ in sample.draw(100, np.random.default_rng(seed))]
        assert len(set(drawn)) == 100
        tenths += np.bincount(np.array(drawn) // 300, minlength=10)
    assert ((tenths - 200) ** 2 / 200).sum() < 27.9  # χ² with 9 degrees of freedom, at p = 0.001


def test_word_starts_and_large_ids_come_back(tmp_path):
    sample, record = ReplayBuffer(tmp_path, BufferExtent()), PlainRecord(np.array([0, 250_001, 7]), np.array([1, 0, 1]))
    sample.offer([record], np.random.default_rng(0))
    unwritten = sample.draw(1, np.random.default_rng(0))
    sample.sync()
    for found in (unwritten, ReplayBuffer(tmp_path, sample.extent).draw(1, np.random.default_rng(0))):
        np.testing.assert_equal(found, [record])


def test_an_earlier_extent_gives_the_sample_as_it_was_even_after_pruning(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "CAPACITY", 100)
    sample = ReplayBuffer(tmp_path, BufferExtent())
    offer(sample, range(150))
    then, had, stored = sample.extent, everything(sample), {path: path.read_bytes() for path in tmp_path.iterdir()}
    offer(sample, range(150, 2000))
    now, has = sample.extent, everything(sample)
    assert all(path.read_bytes().startswith(data) for path, data in stored.items()), "files only grow"
    prune(tmp_path, [then, now])
    assert now.lowest > then.lowest > 0 and not (tmp_path / "level-00.tokens").exists()

    again = ReplayBuffer(tmp_path, then)
    assert everything(again) == had
    offer(again, range(150, 2000))
    assert (again.extent, everything(again)) == (now, has)


def overwrite(path, data):
    with path.open("r+b") as file:
        file.seek(160)
        file.write(data)


@pytest.mark.parametrize("suffix", ["tokens", "index"])
@pytest.mark.parametrize(
    ("harm", "most_lost"),
    [
        (lambda path: overwrite(path, b"\xff" * 16), 4),
        (lambda path: overwrite(path, bytes(16)), 4),
        (lambda path: os.truncate(path, path.stat().st_size - 21), 4),
        (os.remove, 70),
    ],
    ids=["ones", "zeros", "cut", "gone"],
)
def test_damage_costs_only_the_records_that_it_hits(tmp_path, caplog, suffix, harm, most_lost):
    sample = ReplayBuffer(tmp_path, BufferExtent())
    offer(sample, range(200))
    harm(tmp_path / f"level-01.{suffix}")

    with caplog.at_level(logging.WARNING):
        sample = ReplayBuffer(tmp_path, sample.extent)
        left = everything(sample)
    assert 0 < 200 - len(left) <= most_lost and len(set(left)) == len(left)
    assert len(caplog.messages) == 1 and "level-01" in caplog.text and "goes on without" in caplog.text
    assert len(sample.draw(20, np.random.default_rng(1))) == 20
    offer(sample, range(200, 300))
    assert everything(ReplayBuffer(tmp_path, sample.extent)) == [*left, *range(200, 300)]


def test_an_old_checkpoint_keeps_only_what_it_had(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "CAPACITY", 400)
    sample = ReplayBuffer(tmp_path, BufferExtent())
    offer(sample, range(50))
    then = sample.extent
    offer(sample, range(50, 20_000))
    prune(tmp_path, [then, sample.extent])
    assert sum(path.stat().st_size for path in tmp_path.glob("*.index")) <= 16 * (50 + len(sample))
    assert everything(ReplayBuffer(tmp_path, then)) == list(range(50))


@pytest.mark.parametrize("suffix", ["tokens", "index"])
def test_a_file_that_goes_while_the_sample_is_open_costs_no_later_record(tmp_path, suffix):
    sample = ReplayBuffer(tmp_path, BufferExtent())
    offer(sample, range(200))
    (tmp_path / f"level-00.{suffix}").unlink()
    offer(sample, range(200, 400))
    left = everything(ReplayBuffer(tmp_path, sample.extent))
    assert left[-200:] == list(range(200, 400)) and 270 < len(left) < 330
