"""How shards reach a running trainer, good and bad, and how trainers share a spool."""

import itertools
import json
import os
import re
import shutil
import signal
import statistics
import subprocess

import psutil
import pytest

from tests import faults
from tests.bad_shards import BAD, RECORDS
from tests.shards import POSITIONS, SUFFIXES, file, fill, record, shard_files, write_shard, write_sqlite
from tests.support import PRODUCER, wait_until
from tests.trainers import Job

NEVER = 10_000


def trained(job):
    return [line["name"] for line in job.ledger if line["outcome"] == "trained"]


def four_records(first):
    return [record(first + offset) for offset in range(4)]


@pytest.mark.parametrize("by", ["events", "polling"])
def test_files_in_any_order_with_any_names(processes, tmp_path, by):
    job = Job(processes, tmp_path / "v1.2 中文 [x]", poll_seconds=NEVER if by == "events" else 0.02)
    others = [job.spool / name for name in ("notes.md", "data.json", "data", ".train_1.dat.Xy12zQ", "old.dat")]
    for path in others:
        path.write_text("{}")
    trainer = job.start(*[faults.without_events()] * (by == "polling"), checkpoint_min_seconds=0)
    trainer.wait_for("waiting for shards")

    for number, order in enumerate(itertools.permutations(SUFFIXES)):
        stem = write_shard(tmp_path / "source" / f"语料 {number}.v2", four_records(4 * number))
        for suffix in order:
            shutil.copyfile(file(stem, suffix), job.spool / (stem.name + suffix))
            if not set(order[order.index(suffix) + 1 :]) - {".bak"}:
                trainer.wait_for(lambda: stem.name in trained(job))  # noqa: B023
    trainer.wait_for(lambda: sorted(path for path in job.spool.iterdir() if path.is_file()) == sorted(others))
    assert [line["outcome"] for line in job.ledger] == ["trained"] * 24


@pytest.mark.parametrize(
    "tool", [["cp", "-p"], ["mv"], ["rsync", "-a"], ["rsync", "--inplace"], ["ln", "-s"], ["ln", "-sr"]]
)
def test_real_tools(job, tmp_path, tool):
    if not shutil.which(tool[0]):
        pytest.skip(f"{tool[0]} is not installed")
    trainer = job.start(poll_seconds=NEVER, flush_seconds=0)
    trainer.wait_for("steps of warm-up")
    fill(tmp_path / "source", [40] * 5)
    subprocess.run([*tool, *sorted((tmp_path / "source").iterdir()), job.spool], check=True)
    trainer.wait_for(lambda: len(trained(job)) == 5)


def test_a_slow_copy_with_old_times_is_not_quarantined_while_it_grows(job, tmp_path):
    (stem,) = fill(tmp_path / "source", [60])
    trainer = job.start(settle_seconds=3, poll_seconds=0.05)
    for suffix in (".json", ".dir"):
        os.utime(shutil.copy(file(stem, suffix), job.spool), (0, 0))
    data = file(stem, ".dat").read_bytes()
    with file(job.spool / stem.name, ".dat").open("wb", buffering=0) as copy:
        for start in range(0, len(data), 1024):  # The trainer reports each size that it sees, at 5 a second at most.
            if start:
                os.utime(copy.name, (0, 0))
                trainer.wait_for(f"it has {start:,} bytes")
            copy.write(data[start : start + 1024])
    trainer.wait_for(lambda: job.ledger)
    assert trained(job) == [stem.name]


def test_a_name_used_again_is_a_new_shard_and_repeated_content_gets_a_warning(job):
    logs = []
    for first in (0, 4, 0):
        write_shard(job.spool / "train", four_records(first))
        logs.append(job.train().log)
    assert trained(job) == ["train"] * 3
    assert ["same content" in log for log in logs] == [False, False, True]


def test_a_shard_that_is_sent_again_is_trained_once(job):
    def send(*firsts, count=4):
        for first in firsts:
            write_shard(job.spool / f"train_{first}", [record(first + serial) for serial in range(count)])

    job.settings |= {"continual": True, "screen": False, "replay": 0}
    send(0)
    send(4, count=2)  # Too few for a step, so the trainer holds it.
    trainer = job.start(flush_seconds=NEVER)
    trainer.wait_for(lambda: job.metrics and not list(job.spool.glob("*.json")))
    send(4, count=2)
    trainer.wait_for("train_4 came again")
    trainer.signal_group(signal.SIGTERM)
    trainer.finish()
    job.train()
    send(0, 8)
    send(4, count=3)
    assert "train_0 came again" in job.train().log
    assert sorted(line["samples"] for line in job.ledger) == [2, 3, 4, 4] and not shard_files(job.spool)


def test_a_one_file_shelve_may_be_named_like_a_manifest(job):
    write_sqlite(job.spool / "corpus.json", RECORDS)
    job.train()
    assert trained(job) == ["corpus.json"]


def test_while_it_waits_it_says_what_for(job):
    (job.spool / "book.txt").write_text("raw text")
    (job.spool / "my_shards").mkdir()
    lonely, torn = fill(job.spool, [4, 4])
    file(lonely, ".json").unlink()
    os.truncate(file(torn, ".dat"), 9)
    before = sorted(job.spool.iterdir())
    log = job.train().log
    assert "my_shards: folders are not looked into" in log
    assert re.search(r"book.txt: raw text.*mlm-produce", log)
    assert re.search(r"train_000000.dat.*not part of a shard", log)
    assert re.search(r"train_000004 is not whole yet.*truncated", log)
    assert sorted(job.spool.glob("[!.]*")) == before


def test_bad_shards_are_set_aside_whole_with_the_verdict_that_inspect_gives(job, tmp_path):
    for name, (spoil, _) in BAD.items():
        spoil(write_shard(job.spool / name, RECORDS))
    before = {path.name: path.read_bytes() for path in job.spool.iterdir()}
    fill(job.spool, [4, 4])
    inspected = job.command("inspect", job.spool, "--model", job.model, "--max-length", POSITIONS, "--json").finish(2)
    verdicts = {shard["name"]: shard.get("reason") for shard in json.loads(inspected.out)["shards"]}
    job.train(faults.note_records(tmp_path / "seen"), settle_seconds=0)

    assert sorted(faults.noted_records(tmp_path / "seen")) == list(range(8))
    assert {line["name"]: line.get("reason") for line in job.ledger} == verdicts
    for name, (_, reason) in BAD.items():
        assert re.search(reason, (job.spool / f"quarantine/{name}.reason.txt").read_text())
    assert all((job.spool / "quarantine" / name).read_bytes() == data for name, data in before.items())
    assert not (job.spool / "it ran").exists()
    assert "vocabulary" in job.command("inspect", job.spool / "quarantine/high id.dat").finish(2).out


def test_moving_the_files_back_retries_them_and_quarantine_overwrites_nothing(job):
    trainer = job.start(settle_seconds=0.2, poll_seconds=NEVER)
    for count in (1, 2):
        stem = write_shard(job.folder / "source/train", four_records(4 * count), samples_num=9)
        subprocess.run(["mv", *stem.parent.iterdir(), job.spool], check=True)
        trainer.wait_for(lambda: len(list(job.spool.glob("quarantine/*.json"))) == count)  # noqa: B023
    for manifest in job.spool.glob("quarantine/*.json"):
        manifest.write_text('{"samples_num": 4}')
    trainer.signal_group(signal.SIGTERM)
    trainer.finish()
    subprocess.run(["mv", *(job.spool / "quarantine").iterdir(), job.spool], check=True)
    assert "same content" not in job.train().log
    assert len(trained(job)) == 2 and not [path for path in job.spool.rglob("*") if path.is_file()]


def test_inspect_takes_a_stem_any_file_or_a_spool(job):
    (stem,) = fill(job.spool, [3])
    tokens = sum(value != 0 for serial in range(3) for value in record(serial)["input_ids"])
    for path in (stem, job.spool, *(file(stem, suffix) for suffix in SUFFIXES)):
        report = json.loads(job.command("inspect", path, "--json").finish().out)
        assert (report["ok"], report["records"], report["tokens"]) == (True, 3, tokens)
    assert "is not there" in job.command("inspect", job.spool / "nothing").finish(2).log


def test_release_gives_an_abandoned_runs_shards_to_another(processes, job, tmp_path):
    fill(job.spool, [6] * 4)
    job.train(faults.die_in_step(3), checkpoint_every_steps=1, status=-signal.SIGKILL)
    saved = 4 * job.checkpoints[-1]
    other = Job(processes, tmp_path / "other", spool=job.spool)
    spy = faults.note_records(tmp_path / "seen")
    assert f"mlm-pretrain release {job.run}" in other.train(spy).log

    assert f"{saved % 6} records will repeat" in job.command("release", job.run).finish().out
    other.train(spy)
    seen = faults.noted_records(tmp_path / "seen")
    assert len(set(seen)) == len(seen) == 24 - saved + saved % 6
    assert sorted(trained(job) + trained(other)) == [f"train_{first:06d}" for first in range(0, 24, 6)]

    fill(job.spool, [4], first=24)  # The released run can go on as well, from the start of a new shard.
    assert "cannot be replayed" not in job.train().log
    assert job.ledger[-1]["samples"] == job.metrics[-1]["samples"] == 4


def test_release_works_without_the_run_folder(processes, job, tmp_path):
    fill(job.spool, [6])
    job.train(faults.die_in_step(1), status=-signal.SIGKILL)
    shutil.rmtree(job.run)
    log = Job(processes, tmp_path / "other", spool=job.spool).train().log
    job.command("release", re.search(r"release (\S+)`", log)[1]).finish()
    assert len(list(job.spool.glob("train*"))) == 4


@pytest.mark.slow
def test_three_trainers_and_two_producers_share_a_spool(processes, tmp_path):
    spool = tmp_path / "spool"
    jobs = [Job(processes, tmp_path / name, spool=spool, flush_seconds=0.5, max_steps=9999) for name in "abc"]
    trainers = [job.start(faults.note_records(job.folder / "seen")) for job in jobs]
    for trainer in trainers:
        trainer.wait_for("steps of warm-up")
    producers = []
    for half in (0, 1):  # Each document fills a record.
        documents = (record(serial, False)["input_ids"][1:4] + [9] * 19 for serial in range(half, 600, 2))
        (text := tmp_path / f"{half}.txt").write_text("\n\n".join(" ".join(f"w{n}" for n in ids) for ids in documents))
        flags = ["--spool", spool, "--tokenizer", jobs[0].model.parent, "--max-length", POSITIONS]
        flags += ["--no-clean", "--held-out", 0]
        producers.append(processes.start(*PRODUCER, text, *flags, "--shard-records", 7, "--max-ready", 4))
    for producer in producers:
        producer.finish()
    wait_until(
        lambda: (
            sum(line["samples"] for job in jobs for line in job.ledger) >= 600 and not shard_files(spool / ".claimed")
        )
    )

    assert all(len(job.ledger) > 3 for job in jobs)
    names = [line["name"] for job in jobs for line in job.ledger]
    assert len(names) == len(set(names)) == 2 * 43
    seen = [serial for job in jobs for serial in faults.noted_records(job.folder / "seen")]
    assert sorted(seen) == list(range(600))


def usage_after_each(job, deliveries, shards):
    """The trainer's memory, open files and threads after each delivery of so many shards."""
    before = faults.settle_interned_strings(), faults.collect_garbage_every(shards)
    trainer = job.start(*before, checkpoint_min_seconds=0.2, max_steps=9999)
    process, samples = psutil.Process(trainer.pid), []
    for done in range(0, deliveries * shards, shards):
        fill(job.spool, [4] * shards, labelled=False, first=4 * done)
        trainer.wait_for(f"checkpoint of step {done + shards} written")
        samples.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
    assert len(job.ledger) == deliveries * shards
    assert samples[-1][1] <= samples[0][1] + 2 and samples[-1][2] == samples[0][2]
    return samples


@pytest.mark.slow
def test_open_files_and_threads_stay_flat(job):
    usage_after_each(job, 2, 100)


@pytest.mark.soak
def test_memory_and_open_files_stay_flat_over_1000_shards(job):
    """Caches fill during the first thousand."""
    samples = usage_after_each(job, 20, 100)
    growth = [after[0] - before[0] for before, after in itertools.pairwise(samples[-11:])]
    assert statistics.median(growth) < 100 << 10, "a kilobyte a shard"
    assert sum(growth) < 4 << 20


@pytest.mark.slow
def test_an_idle_trainer_uses_under_one_percent_of_a_core(job):
    (job.spool / "stranger.txt").touch()
    trainer = job.start()
    trainer.wait_for("waiting for shards")
    assert psutil.Process(trainer.pid).cpu_percent(interval=10) < 1
