"""What a run folder says of partly trained shards, of going back, and of where a shard's text came from."""

import json
import shutil
import signal

from mlm_pretrain.reports.totals import by_source
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.partly_trained import partly_trained
from tests import faults
from tests.reports.runs import status_of, words_of
from tests.shards import record, write_shard
from tests.stream.runs import continual
from tests.support import read_lines


def write(job, name, first, count, **manifest):
    write_shard(job.spool / name, [record(first + offset, False) for offset in range(count)], **manifest)


def sources(job):
    """Each one's records, after checking that all add up to the steps."""
    totals = by_source([*job.ledger, *partly_trained(RunFolder(job.run))])
    assert sum(one["samples"] for one in totals) == sum(step["samples"] for step in job.metrics)
    assert sum(one["tokens"] for one in totals) == sum(s["tokens"] - s.get("replayed_tokens", 0) for s in job.metrics)
    return {one["source"]: one["samples"] for one in totals}


def test_a_run_that_ends_in_its_only_shard_shows_it_wherever_the_spool_is(job):
    write(job, "only", 0, 40, source="books")
    job.train(max_steps=3)
    assert sources(job) == {"books": 12} and "1 partly trained, 0 trained" in words_of(job)
    (shard,), note = partly_trained(RunFolder(job.run)), job.run / ".underway"
    assert (shard["name"], shard["first_step"], shard["last_step"]) == ("only", 1, 3)
    assert abs(shard["loss"] - status_of(job)["mean_loss"]) < 1e-4

    kept = note.read_bytes()
    note.write_text('{"step": 1, "shards": []}\n')
    assert partly_trained(RunFolder(job.run)) == [shard]
    note.unlink()  # As the release leaves it.
    assert partly_trained(RunFolder(job.run)) == [shard]
    shutil.rmtree(job.spool)
    assert sources(job) == {None: 12}
    note.write_bytes(kept)
    assert sources(job) == {"books": 12}


def test_mixed_shards_add_up_after_a_kill_a_rewind_and_a_damaged_checkpoint_and_each_is_on_record(processes, tmp_path):
    job = continual(processes, tmp_path, checkpoint_every_steps=5, checkpoint_min_seconds=3600, keep_checkpoints=9)
    for number in range(6):
        write(job, f"shard {number}", 20 * number, 20, source=f"source {number}")
    job.train(faults.die_in_step(4), status=-signal.SIGKILL)
    assert len(sources(job)) == status_of(job)["shards_partly_trained"] == 4
    job.train(max_steps=22)
    assert sources(job) and status_of(job)["rewinds"] == 0

    job.command("rewind", job.run, "--to", 15).finish()
    assert sum(sources(job).values()) == 8 + 14 * 4 and any(line.get("undone_tokens") for line in job.ledger)
    (job.run / "checkpoints/step-15/model.safetensors").write_bytes(b"")
    with (job.run / "rewinds.jsonl").open("a") as torn:
        torn.write('{"time": 17')
    job.train()
    assert sources(job) and not partly_trained(RunFolder(job.run))
    lines = read_lines(job.run / "rewinds.jsonl")
    assert [(one["cause"], one["from_step"], one["to_step"]) for one in lines] == [
        ("rewind", 22, 15),
        ("damage", 15, 10),
    ]
    assert "model.safetensors has changed" in lines[1]["reason"] and "2 times" in words_of(job)


def test_the_files_that_a_shard_came_from_go_into_the_ledger_and_the_reason_as_text(job):
    odd = ["a\nb\x1b[2J", "\udcff", '", "outcome": "quarantined']
    manifests = {
        "plain": {},
        "few": {"files": ["/texts/北京.txt", *odd]},
        "many": {"files": [str(number) for number in range(23)], "more_files": 5},
        "long": {"files": ["x" * 99_999], "more_files": True},
        "foreign": {"files": {"train": 3}, "more_files": 2},
        "mixed": {"files": [None, "a", [1]], "more_files": "some"},
    }
    for number, (name, manifest) in enumerate(manifests.items()):
        write(job, name, 4 * number, 4, **manifest)
    write_shard(job.spool / "bad", [{"input_ids": [2, 9999, 3]}], files=odd, more_files=1)
    job.train()
    assert {line["name"]: {key: line[key] for key in line if key.endswith("files")} for line in job.ledger} == {
        "plain": {},
        "few": manifests["few"],
        "many": {"files": [str(number) for number in range(20)], "more_files": 8},
        "long": {"files": ["x" * 1000]},
        "foreign": {},
        "mixed": {"files": ["a"]},
        "bad": {"files": odd, "more_files": 1},
    }
    assert (job.spool / "quarantine/bad.reason.txt").read_text().splitlines()[2:] == [
        "Its text came from:",
        r"  a\nb\x1b[2J",
        r"  \udcff",
        f"  {odd[2]}",
        "  and 1 more file",
    ]
    assert json.loads(words_of(job, "--json"))["shards_quarantined"] == 1
