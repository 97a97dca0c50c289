"""Searching a journal's text and downsampling the scores give the answers that parsing every line gives."""

import math
import random
from functools import partial
from itertools import count, islice
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlm_pretrain.reports.judging import judge
from mlm_pretrain.run import evaluations
from mlm_pretrain.run.evaluations import read_scores
from mlm_pretrain.run.folder import RunFolder, write_json
from mlm_pretrain.run.history import History
from mlm_pretrain.run.journal import Journal
from mlm_pretrain.run.ledger import Ledger
from mlm_pretrain.run.progress import Progress, ShardSlice
from mlm_pretrain.run.scores import Scores
from tests.support import read_lines

IMITATION = '", "outcome": "trained", "tokens": 5, "flagged": "x", "id": "1'
MOVES = ["step"] * 6 + ["quarantine", "acquit", "rewind", "restart"]


def assert_as_the_whole_journals(run, ledger):
    steps, shards, metrics = read_lines(run.metrics), read_lines(run.ledger), Journal(run.metrics)
    for key in ("tokens", "seconds"):
        assert metrics.total(key) == pytest.approx(sum(step[key] for step in steps))
    assert metrics.count('"skipped": [') == sum("skipped" in step for step in steps)
    for outcome in ("trained", "quarantined"):
        assert ledger.count(f'"outcome": "{outcome}"') == sum(line["outcome"] == outcome for line in shards)
    assert ledger.read('"flagged": "') == [line for line in shards if line.get("flagged")]
    for key, find in (("sha256", ledger.with_content), ("id", partial(ledger.having, "id"))):
        for value in {"absent", "content 1", *(line[key] for line in shards if key in line)}:
            assert find(value) == [line for line in shards if line.get(key) == value]


@mock.patch("os.fsync", lambda _: None)
@settings(max_examples=10)
@given(moves=st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 99)), min_size=25, max_size=40))
def test_the_answers_are_the_journals_own_whatever_happens_to_them(tmp_path_factory, moves):
    run, ids = RunFolder(tmp_path_factory.mktemp("run")), map(str, count())
    history, past = History(run), [Progress()]
    for move, choice in moves:
        now, then = past[-1], past[max(0, len(past) - 1 - choice % 4)]
        if move == "step":
            shard = ShardSlice(now.next_claim, IMITATION, None, f"content {choice % 9}", 1, choice, 900, True)
            line = {"step": now.step + 1, "tokens": choice, "seconds": choice / 10**6}
            line |= {"skipped": [IMITATION]} if choice % 7 == 0 else {}
            past.append(history.record_step(now, [shard], line, [900.0 * (9 if choice % 3 == 0 else 1)]))
        elif move == "quarantine":
            history.record_quarantined({"id": next(ids), "name": IMITATION, "claim": 0, "reason": ""})
        elif move == "acquit":
            history.record_acquitted([str(choice % 3)])
            assert all(line["outcome"] == "acquitted" for line in history.quarantines([str(choice % 3)]))
        elif move == "restart":
            history = History(run)
        else:
            history.rewind(then, range(99))
            del past[then.step + 1 :]
        assert_as_the_whole_journals(run, history.ledger)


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
def test_downsampled_scores_decide_as_the_whole_ones_do(tmp_path, kind, curve):
    run, lines = RunFolder(tmp_path), list(evaluated(curve, 9900))
    write_json(run.settings, {"eval_every_steps": 14, "patience": 200})
    (run.checkpoints / "step-8645").mkdir(parents=True)
    with mock.patch.object(evaluations, "_MOST_LINES", 200):
        history, whole, coming = History(run), Scores(lines), iter(lines)
        while some := list(islice(coming, 250)):
            history.record_evaluation(some)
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


def test_new_content_is_looked_up_without_reading_the_ledger(tmp_path):
    Journal(tmp_path / "shards.jsonl").append(*({"sha256": f"{number:064x}"} for number in range(5000)))
    ledger, before = Ledger(tmp_path / "shards.jsonl"), bytes_read()
    assert not any(ledger.with_content(f"{number:064x}") for number in range(5000, 5100))
    assert bytes_read() - before < ledger.path.stat().st_size / 10
    assert ledger.with_content(f"{7:064x}") == [{"sha256": f"{7:064x}"}]
