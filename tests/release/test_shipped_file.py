"""A run and a producer that began under the release's pretrain.toml go on under today's."""

import itertools
from collections import Counter
from pathlib import Path

import pytest

from tests.producer.shards import original, read_records, read_shard
from tests.release import texts
from tests.release.versions import flags
from tests.shards import SEP, fill
from tests.support import read_lines

pytestmark = pytest.mark.slow


def test_the_run_keeps_its_step_and_its_rate_does_not_jump(released, today, models):
    words = flags(spool="spool", out="run", model=models / "bert", device="cpu", exit_when_idle=0)
    fill(Path("spool"), [336])
    released.run("train", "--config", released.code / "pretrain.toml", *words)
    fill(Path("spool"), [280], first=336)
    log = today.run("train", "--config", today.code / "pretrain.toml", *words, "--no-screen").log

    steps = read_lines(Path("run/metrics.jsonl"))
    assert [line["samples"] + line.get("replayed", 0) for line in steps] == [112] * 7
    assert sum(line["samples"] for line in steps) == 616
    assert all(0 < after["lr"] - before["lr"] <= 1e-4 / 20 for before, after in itertools.pairwise(steps))
    for said in ("keeps its step of 7 × 16", "--continual from false to true", "--max-steps from 125000 to (not set)"):
        assert said in log


def documents_in(records):
    spans = (itertools.groupby(original(record)[1:], lambda token: token in (0, SEP)) for record in records)
    return Counter(tuple(span) for groups in spans for is_gap, span in groups if not is_gap)


@pytest.mark.parametrize("shards", [1, 5, 30])  # in its first pass, in its second, and beyond its fourth
def test_the_producer_keeps_its_place_and_holds_out_only_new_text(released, today, models, shards):
    lines = list(dict.fromkeys("\n".join(texts.documents(90_000)).splitlines()))
    old, new = lines[:400], lines[400:700]
    texts.write(Path("texts/old.txt"), texts.plain(old))
    words = ["produce", "texts", *flags(spool="spool", tokenizer=models / "bert", shard_records=4, json=True)]
    producer = released.start(*words, "--config", released.code / "pretrain.toml", f"--max-ready={shards}")
    producer.wait_for("paused")
    producer.terminate()
    producer.finish()
    before = documents_in(read_records(Path("spool")))

    texts.write(Path("texts/new.txt"), texts.plain(new))
    log = today.run(*words, "--config", today.code / "pretrain.toml", "--max-ready=1000").log
    assert "5% of new text is held out" in log and "going on from the last run" in log
    assert len(list(Path("spool/.producers").iterdir())) == 1
    aside = documents_in(r for path in Path("spool/.held-out").glob("*.json") for r in read_shard(path.with_suffix("")))
    trained = documents_in(read_records(Path("spool")))
    assert 5 < len(aside) < 30 and aside.keys().isdisjoint(trained) and len(aside + trained) == len(old + new)
    assert {count for one, count in trained.items() if one not in before} == {4}
    assert {max(4, before[one]) <= trained[one] <= max(4, before[one] + 1) for one in before} == {True}
