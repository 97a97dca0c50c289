"""A long run's summaries give the answers that its whole journals give, for a bounded amount of reading."""

import json
import math
import random
import shutil
import signal
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlm_pretrain.reports.judging import judge
from mlm_pretrain.reports.status import read_status
from mlm_pretrain.run import evaluations, indexed, summary
from mlm_pretrain.run.checkpoints import Checkpoints, read_progress
from mlm_pretrain.run.evaluations import read_scores
from mlm_pretrain.run.folder import RunFolder, write_json
from mlm_pretrain.run.history import History
from mlm_pretrain.run.indexed import Ledger, Metrics
from mlm_pretrain.run.progress import Portion, Progress
from mlm_pretrain.run.scores import Scores
from tests import faults
from tests.reports.runs import status_of
from tests.shards import fill, record, write_shard
from tests.support import read_lines

IMITATION = '", "outcome": "trained", "tokens": 5, "flagged": "x", "id": "1'
MOVES = ["step"] * 6 + ["quarantine", "acquit", "summarize", "summarize", "rewind", "cut by another", "damage"]


def assert_as_the_whole_journals(run):
    steps, shards, ledger = read_lines(run.metrics), read_lines(run.ledger), Ledger(run.ledger)
    assert Metrics(run.metrics).totals("tokens", "seconds", "skipped") == pytest.approx(
        [sum(s["tokens"] for s in steps), sum(s["seconds"] for s in steps), sum("skipped" in s for s in steps)]
    )
    outcomes = [line["outcome"] for line in shards]
    assert ledger.totals("trained", "quarantined") == [outcomes.count("trained"), outcomes.count("quarantined")]
    assert [*ledger.flagged()] == [line for line in shards if line.get("flagged")]
    for key in ("sha256", "id"):
        for value in {"absent", *(line[key] for line in shards if key in line)}:
            assert [*ledger.having(f'"{key}": "{value}"')] == [line for line in shards if line.get(key) == value]


@pytest.fixture
def _eager_and_colliding(monkeypatch):
    monkeypatch.setattr(summary, "_WORTH_IT", 1)
    monkeypatch.setattr(indexed, "_HASH_BITS", 3)
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.mark.usefixtures("_eager_and_colliding")
@settings(max_examples=25)
@given(moves=st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 99)), min_size=25, max_size=40))
def test_the_answers_are_the_journals_own_whatever_happens_to_them(tmp_path_factory, moves):
    run, ids = RunFolder(tmp_path_factory.mktemp("run")), map(str, count())
    history, past = History(run), [Progress()]
    for move, choice in moves:
        now, then = past[-1], past[max(0, len(past) - 1 - choice % 4)]
        if move == "step":
            shard = Portion(now.next_claim, IMITATION, None, f"content {choice % 9}", 1, choice, 900, True)
            line = {"step": now.step + 1, "tokens": choice, "seconds": choice / 10**6}
            line |= {"skipped": [IMITATION]} if choice % 7 == 0 else {}
            past.append(history.record_step(now, [shard], line, [900.0 * (9 if choice % 3 == 0 else 1)]))
        elif move == "quarantine":
            history.record_quarantined({"id": next(ids), "name": IMITATION, "claim": 0, "reason": ""})
        elif move == "acquit":
            history.record_acquitted([str(choice % 3)])
            assert all(line["outcome"] == "acquitted" for line in history.quarantines([str(choice % 3)]))
        elif move == "summarize":
            history.summarize(then.step)
        elif move == "damage":
            for path in run.path.glob(".summaries/*"):
                path.write_bytes(path.read_bytes()[: -choice - 1])
        else:
            with mock.patch.object(summary.Summarized, "_before_changing") if "another" in move else mock.MagicMock():
                history.rewind(then, range(99))
            del past[then.step + 1 :]
        assert_as_the_whole_journals(run)


def test_a_change_of_the_same_length_far_from_the_end_is_not_missed(tmp_path):
    ledger = Ledger(tmp_path / "shards.jsonl")
    ledger.append(*({"id": f"{number:05d}", "text": "x" * 999} for number in range(300)))
    ledger.summarize(lambda _: True)
    assert (tmp_path / ".summaries/shards").exists()
    ledger.rewind(lambda _: False, lambda line: line | {"id": "other"} if line["id"] == "00007" else line)
    assert ledger.mentions('"id": "other"') and not ledger.mentions('"id": "00007"')


def test_an_index_that_grows_in_many_rounds_finds_every_line(tmp_path):
    ledger = Ledger(tmp_path / "shards.jsonl")
    for first in range(0, 30_000, 10_000):
        ledger.append(*({"id": str(number), "outcome": "quarantined"} for number in range(first, first + 10_000)))
        ledger.summarize(lambda _: True)
    with counting_bytes() as read:
        assert all(ledger.mentions(f'"id": "{number}"') for number in range(0, 30_000, 101))
    assert ledger.totals("quarantined") == [30_000] and read() < 300 * 32_000


def evaluated(curve, steps):
    """Every 7 steps. A set comes every 2,000, and three are scored at a time."""
    rng = random.Random(0)
    for step in range(0, steps, 7):
        among = [str(number) for number in range(step // 2000 + 1)]
        for name in (among := [*among[:1], *among[1:][-2:]]):
            loss = curve(step / steps, int(name)) + rng.gauss(0, 0.002)
            line = {"step": step, "name": name, "digest": name, "loss": loss, "labels": 5000, "among": among}
            yield line | {"decides": True, "from_spool": True}


@pytest.mark.parametrize(
    ("kind", "curve"),
    [
        ("improving", lambda time, _: 5 - time),
        ("levelled-off", lambda time, _: 4 + math.exp(-30 * time)),
        ("overfitting", lambda time, number: 4 + 9 * (time - 0.85) ** 2 + math.exp(100 * (number / 4.95 - time))),
        ("forgetting", lambda time, number: 5 - time if number else 4 + 2 * (time - 0.6) ** 2),
        ("worse", lambda time, number: 5 - time if number else 4 + 2 * (time - 0.4) ** 2),
    ],
)
def test_abridged_scores_decide_as_the_whole_ones_do(tmp_path, kind, curve):
    run, lines = RunFolder(tmp_path), list(evaluated(curve, 9900))
    write_json(run.settings, {"eval_every_steps": 14, "patience": 200})
    (run.checkpoints / "step-8645").mkdir(parents=True)
    with mock.patch.object(evaluations, "_MOST_LINES", 200), mock.patch.object(summary, "_WORTH_IT", 1):
        history, whole, coming = History(run), Scores(lines), iter(lines)
        while some := list(islice(coming, 250)):
            history.record_evaluation(some)
            history.summarize(some[0]["step"])
        for scores in (history.scores, read_scores(run)):
            assert sum(map(len, scores.sets.values())) < 0.45 * sum(map(len, whole.sets.values()))
            assert judge(scores, {}) == judge(whole, {}) and judge(whole, {}).kind == kind
            assert (scores.best_step, scores.staleness(14)) == (whole.best_step, whole.staleness(14))
            assert scores.overall[8645] == whole.overall[8645]
            assert all((own[0], own[-1]) == (scores.sets[n][0], scores.sets[n][-1]) for n, own in whole.sets.items())

        history.rewind(Progress(step=3000), ())
        early = Scores([line for line in lines if line["step"] <= 3000])
        assert judge(history.scores, {}) == judge(read_scores(run), {}) == judge(early, {})


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@contextmanager
def counting_bytes():
    before = bytes_read()
    yield lambda: bytes_read() - before


def note_reading(path):
    """Write how many bytes the trainer has read, when it comes to its end."""
    from mlm_pretrain import service

    conclude, before = service._conclude, bytes_read()
    service._conclude = lambda *arguments: (path.write_text(str(bytes_read() - before)), conclude(*arguments))[1]


def age(job, steps):
    """Make up so many more steps, each with a shard, and a checkpoint of the last. Every 500th is odd."""
    run, progress = RunFolder(job.run), read_progress(job.run / "latest")
    step, shard, score = job.metrics[0], job.ledger[0], read_lines(run.evaluations)[0]
    numbers = range(progress.step + 1, progress.step + steps + 1)
    made_up = {
        run.metrics: (step | {"step": n} | ({} if n % 500 else {"skipped": ["odd"]}) for n in numbers),
        run.evaluations: (score | {"step": n} for n in numbers[::2]),
        run.ledger: (
            shard | {"claim": n, "first_step": n, "last_step": n, "sha256": f"{n:064x}", "flagged": flagged}
            for n, flagged in ((n, None if n % 500 else "odd") for n in numbers)
        ),
    }
    for path, lines in made_up.items():
        with path.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
    copy = partial(shutil.copytree, job.run / "latest", dirs_exist_ok=True, ignore=shutil.ignore_patterns("SHA256SUMS"))
    Checkpoints(run).add(replace(progress, step=numbers[-1], next_claim=numbers[-1] + 1), copy)


def lasting(status):
    return {key: value for key, value in asdict(status).items() if "age" not in key}


@pytest.mark.slow
def test_an_old_run_costs_no_more_reading_and_forgets_nothing(job, tmp_path):
    job.settings |= {"max_steps": 10**6, "max_tokens": 10**9, "eval_data": fill(tmp_path, [2], first=9000)[0]}
    run, read = RunFolder(job.run), []
    fill(job.spool, [4])
    job.train()
    for first, steps in ((100, 5000), (200, 20_000)):
        age(job, steps)
        fill(job.spool, [4] * 3, first=first + 50)
        job.train(faults.die_in_step(2), status=-signal.SIGKILL)  # It has summarized, and leaves lines to cut.
        fill(job.spool, [4] * 10, first=first)
        job.train(partial(note_reading, tmp_path / "read"))
        with counting_bytes() as by_status:
            status = read_status(run)
        read.append((int((tmp_path / "read").read_text()), by_status()))
    grown = 0.8 * sum(path.stat().st_size for path in job.run.glob("*.jsonl"))
    assert grown > 10**7 and all(after - before < grown / 20 for before, after in zip(*read, strict=True))
    assert (status.shards_trained, status.steps_skipped, len(status.flagged)) == (25_027, 50, 50)

    write_shard(job.spool / "again", [record(serial) for serial in range(4)])
    assert "same content" in job.train().log
    job.command("rewind", job.run, "--to", job.checkpoints[0]).finish()
    assert status_of(job)["shards_trained"] == len(job.ledger) < 25_027

    status, files = read_status(run), sorted(job.run.rglob("*"))
    shutil.rmtree(job.run / ".summaries")
    assert lasting(read_status(run)) == lasting(status)
    assert sorted(job.run.rglob("*")) == [path for path in files if ".summaries" not in path.parts], "it only reads"
