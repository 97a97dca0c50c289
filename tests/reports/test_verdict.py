"""What is said of held-out scores, and of several runs side by side."""

import json
import re

import pytest
from playwright.sync_api import expect

from mlm_pretrain.reports.judging import judge, remark_on_choice
from mlm_pretrain.run.scores import Scores
from tests.reports.runs import always, status_of
from tests.reports.test_report import MARKUP, drawn
from tests.shards import write_shard
from tests.support import read_lines
from tests.trainers import Job


def scores(labels=5000, last=(), **curves):
    """Each curve has a loss, or None, for steps 0, 100, 200 and so on. `general` is given, and does not decide."""
    lines = []
    for place, losses in enumerate(zip(*curves.values(), strict=True)):
        present = {name: loss for name, loss in zip(curves, losses, strict=True) if loss is not None}
        among = [name for name in present if name != "general"]
        for name, loss in present.items():
            line = {"step": 100 * place, "name": name, "digest": name, "loss": loss, "labels": labels, "among": among}
            lines.append(line | {"decides": name in among, "from_spool": name in among})
    return Scores([*lines[:-1], *(line | dict(last) for line in lines[-1:])])


@pytest.mark.parametrize(
    ("curves", "kind", "since", "words"),
    [
        ({}, "unknown", None, "nothing is held out"),
        ({"a": [5]}, "unknown", None, "No verdict yet"),
        ({"a": [5, 4.5, 4.2, 4]}, "improving", None, "from 5.000 at step 0 to 4.000 at step 300 (-20.0%)"),
        ({"a": [5, 4.2, 4.005, 4]}, "levelled-off", None, "Levelled off"),
        ({"a": [5, 4.2, 4, 4.03]}, "levelled-off", None, "Levelled off"),
        ({"a": [5, 5, 4.99, 5]}, "no-gain", None, "No clear gain"),
        ({"a": [5, 5.04, 5.04, 4.99]}, "no-gain", None, "No clear gain"),
        ({"labels": 100, "a": [5, 5.1, 5.14, 5.06]}, "no-gain", None, "(+1.2%)"),
        ({"a": [5.24, 4.9, 5.5, 6.62]}, "worse", None, "Worse than its start. Held-out loss went from 5.240"),
        ({"a": [5.24, 6.62]}, "worse", None, "Worse than its start."),
        (
            {"a": [5, 4, 4, 5.5], "b": [6, 5, 4, 3]},
            "worse",
            None,
            "Worse than its start on a. Its loss rose from 5.000",
        ),
        ({"a": [5, 4, 3, 2], "b": [None, 6, 7, 6.5]}, "worse", None, "on b. Its loss rose from 6.000 at step 100"),
        ({"a": [5, 4, 4.5, 5], "b": [6, 5, 5.2, 5.5]}, "overfitting", 100, "lowest there, 4.500"),
        (
            {"a": [5, 4, 4.2, 4.4], "b": [None, 6, 5, 4]},
            "forgetting",
            100,
            "Forgetting a. Its loss rose from 4.000",
        ),
        ({"a": [5, 4, 4.01, 4.02], "b": [None, 6, 5, 4]}, "improving", None, "Still improving"),
        ({"a": [5, 4.5, 4], "general": [3, 3.2, 3.5]}, "worse", None, "Worse than its start on general"),
        ({"a": [5, 4.5, 4], "general": [3, 3, 3]}, "improving", None, "Held-out loss on a went from 5.000"),
        ({"a": [5, 4.5, 4, 3.5], "general": [3, 3.2, 3.5, None]}, "improving", None, "Still improving"),
        ({"a": [5, 4, 9, 4.5], "b": [None, None, 6, 4]}, "improving", None, "5.500 when each set came"),
        ({"a": [5, 4.5, 4.2, 4], "b": [None, None, None, 6]}, "improving", None, "Still improving"),
        ({"a": [5, 4, 4, 4], "b": [None, None, None, 6]}, "unknown", None, "only just come"),
        ({"labels": 100, "a": [5, 4.2, 4, 4.1]}, "levelled-off", None, "Levelled off"),
    ],
)
def test_the_verdict(curves, kind, since, words):
    verdict = judge(scores(**curves), {"replay": 0.5})
    assert (verdict.kind, verdict.since_step) == (kind, since) and words in verdict.text


def test_a_set_that_came_late_is_measured_from_what_the_first_model_scores():
    late = scores(a=[5, 4, 3], b=[None, None, 6], last={"earlier": {"0": 5.5, "100": 6.2}})
    assert "Worse than its start on b. Its loss rose from 5.500 at step 0 to 6.000" in judge(late, {}).text


@pytest.mark.parametrize(
    ("curve", "other", "kind", "words"),
    [
        ([5, 4.2, 4.3, 4], 100, "better", "took 50% of these weights from step 100"),
        ([5, 5.3, 5.4, 4.8], 0, "better", "took 50% of these weights from the first model"),
        ([5, 5.3, 5.4, 4.99], 0, "no-gain", "Training did not help, and was taken back"),
    ],
)
def test_the_fall_that_a_blend_makes_is_no_trend(curve, other, kind, words):
    verdict = judge(scores(a=curve, last={"blend": 0.5, "blend_with": other}), {}, 300)
    assert verdict.kind == kind and words in verdict.text


@pytest.mark.parametrize(("last", "kind"), [(4, "better"), (4.99, "no-gain"), (5.5, "worse")])
def test_a_run_that_has_ended_its_repeats_has_no_trend(last, kind):
    assert judge(scores(a=[5, 5, last]), {"warmup_steps": 3125}, is_final=True).kind == kind


def test_nothing_has_levelled_off_in_the_warm_up():
    assert "still warming up" in judge(scores(a=[5, 5, 4.999]), {"warmup_steps": 3125}).text


def test_a_new_set_gives_patience_a_new_start():
    assert scores(a=[5, 4, 4, 4, 4]).staleness(100) == 3
    assert scores(a=[5, 4, 4, 4, 4]).staleness(200) == 2 and scores(a=[5, 4.9999, 4.9998]).staleness(100) == 0
    assert scores(a=[5, 4, 4, 4, 4], b=[None, None, None, 6, 6]).staleness(100) == 1
    assert scores(a=[5, 4, 4, 4.1, 4.2], b=[None, None, 6, 5, 4]).staleness(100) == 0


def test_only_a_checkpoint_that_is_kept_and_clearly_better_is_named():
    curve = scores(a=[5, 4, 4.02, 4.5, 5])
    named = [re.findall(r"--checkpoint (\d+)", remark_on_choice(curve, step, kept) or "") for step, kept in (
        (400, {100, 400}), (400, {300, 400}), (450, {100, 450}), (400, {400}), (200, {100, 200}), (250, {100, 250})
    )]  # fmt: skip
    assert named == [["100"], ["300"], ["100"], [], [], []]


@pytest.fixture
def two_runs(processes, tmp_path):
    held = write_shard(tmp_path / "held", [always(7)] * 20)
    jobs = [Job(processes, tmp_path / name, eval_every_steps=4) for name in ("a", MARKUP)]
    for job, word, lr, name in zip(jobs, (7, 8), (0.01, 0.02), ("news", "same"), strict=True):
        write_shard(job.spool / "train", [always(word)] * 4 * word)
        job.train(lr=lr, eval_data=f"{name}={held}")
    return jobs


def test_status_shows_runs_side_by_side(two_runs):
    good, bad = two_runs
    out = good.command("status", good.run, bad.run).finish().out
    rows = {label: cells for label, *cells in (re.split("  +", line) for line in out.splitlines())}
    assert rows[""] == [] and rows["step"] == ["7 of 1,000", "8 of 1,000"] and rows["lr"] == ["0.01", "0.02"]
    assert rows["verdict"] == ["improving", "worse than its start"] and "seed" not in rows
    assert rows["last loss"] == [f"{job.metrics[-1]['loss']:.4f} at step {len(job.metrics)}" for job in two_runs]
    assert [cell.partition(" ")[2] for cell in rows["training loss"]] == [f"at step {n}" for n in (7, 8)]
    losses = [[line["loss"] for line in read_lines(job.run / "eval.jsonl")] for job in two_runs]
    assert rows["held out: news"] == [f"{one[-1]:.4f}, from {one[0]:.4f}" for one in losses]
    listed = json.loads(good.command("status", good.run, bad.run, "--json").finish().out)
    assert [(one["run"], one["verdict"]) for one in listed] == [(str(j.run), status_of(j)["verdict"]) for j in two_runs]

    (bad.run / "activity.json").write_text('{"format_version": 1, "state": "training", "error": null}')
    good.command("status", good.run, bad.run, "--check").finish(1)
    assert "not a run folder" in good.command("status", good.run, good.spool).finish(2).log


def test_the_report_shows_runs_side_by_side(two_runs, page, tmp_path):
    good, bad = two_runs
    good.command("report", good.run, bad.run, "--to", tmp_path / "both.html").finish()
    page.goto((tmp_path / "both.html").as_uri())
    expect(page.locator("#comparison thead th")).to_have_text([str(good.run), str(bad.run)])
    expect(page.locator(".remark")).to_contain_text(["Still improving", "Worse than its start"])
    green, red = page.locator(".remark").evaluate_all("all => all.map(one => getComputedStyle(one).borderLeftColor)")
    assert (green, red) == ("rgb(13, 148, 119)", "rgb(207, 46, 60)")
    lines = read_lines(good.run / "eval.jsonl")
    for chart in ("loss", "lr", f"set-{lines[0]['digest']}"):
        expect(page.locator(f"#{chart} .line")).to_have_count(2)
        expect(page.locator(f"#{chart} .key")).to_have_text([str(good.run), str(bad.run)])
    assert drawn(page, chart, ".line")[1] == pytest.approx([line["loss"] for line in lines])
    assert page.title() == "2 runs · mlm-pretrain"

    good.command("report", bad.run).finish()
    page.goto((bad.run / "report.html").as_uri())
    expect(page.locator(".remark").first).to_have_text(status_of(bad)["verdict"]["text"])
    expect(page.locator("#verdict")).to_have_css("border-left-color", red)

    bad.command("export", bad.run, "--to", tmp_path / "model").finish()
    assert "Worse than its start" in (tmp_path / "model/README.md").read_text()
