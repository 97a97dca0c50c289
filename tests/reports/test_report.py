"""`report`, in a real browser. The `page` fixture fails a test whose page throws or asks for anything outside."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests import faults
from tests.reports.runs import lengthen, train_with_an_odd_shard
from tests.shards import fill, write_shard
from tests.support import read_lines

MARKUP = "<img src=x onerror=\"document.title='ran'\"> {{7*7}} &amp; 你好"
CLOSING = f"</script><script>document.title='ran'</script><!--{MARKUP}"


def show(job, page):
    job.command("report", job.run).finish()
    page.goto((job.run / "report.html").as_uri())


def drawn(page, chart, kind):
    """The corners of a chart's first path of that kind as (steps, values), read off the chart's own axes."""
    axes = "labels => labels.map(label => [label.textContent, label.getAttribute('x'), label.getAttribute('y')])"
    across, up = (page.locator(f"#{chart} text{which}").evaluate_all(axes) for which in (".step", ":not(.step)"))
    corners = re.findall(r"[ML]([-\d.e]+),([-\d.e]+)", page.locator(f"#{chart} {kind}").first.get_attribute("d"))

    def read(labels, column, pixel):
        (first, start), (last, end) = (
            (float(label[0].replace(",", "").replace("K", "e3")), float(label[column]))
            for label in (labels[0], labels[-1])
        )
        return first + (pixel - start) / (end - start) * (last - first)

    return [read(across, 1, float(x)) for x, _ in corners], [read(up, 2, float(y) + 4) for _, y in corners]


def test_the_charts_show_the_run_and_names_stay_text(job, page, tmp_path):
    (held,) = fill(tmp_path, [5])
    write_shard(job.spool / f"bad {MARKUP}", [{"input_ids": [2, 9]}], format_version="<b>2</b>")
    train_with_an_odd_shard(job, MARKUP, CLOSING, eval_data=f"<i>news={held}", eval_every_steps=20, settle_seconds=0)
    job.run = shutil.move(job.run, job.folder / "<u>run")
    show(job, page)

    steps = job.metrics
    curves = {chart: [step[key] for step in steps] for chart, key in (("loss",) * 2, ("lr",) * 2)}
    curves["gradNorm"] = [step["grad_norm"] for step in steps]
    curves["speed"] = [step["tokens"] / step["seconds"] for step in steps]
    curves["waiting"] = [100 * step["wait_seconds"] / step["seconds"] for step in steps]
    for chart, values in curves.items():
        assert drawn(page, chart, ".line") == (pytest.approx(range(1, 85)), pytest.approx(values, rel=1e-3, abs=1e-6))
    scores = read_lines(job.run / "eval.jsonl")
    at, losses = drawn(page, "loss", ".held-out")
    assert at == pytest.approx([0, 20, 40, 60, 80, 84], abs=1e-6)
    assert losses == pytest.approx([line["loss"] for line in scores])
    assert drawn(page, "loss", ".boundaries")[0] == pytest.approx(range(4, 85, 4), abs=0.1)
    assert drawn(page, "loss", ".flags")[0] == pytest.approx([80], abs=0.1)
    books = [shard["loss"] for shard in job.ledger if shard.get("source") == "books"]
    assert drawn(page, "shards", ".bars")[1] == pytest.approx(books, abs=0.1)

    expect(page.locator("#flagged td")).to_contain_text([MARKUP, CLOSING, "81–84", "far above"])
    expect(page.locator("#quarantined td")).to_contain_text([f"bad {MARKUP}", "<b>2</b>"])
    expect(page.locator("#sources td")).to_contain_text(["books", "20", "320", "7,040", CLOSING])
    expect(page.locator("#loss .legend")).to_contain_text("<i>news")
    chart = page.locator("#shards svg")
    chart.hover(position={"x": chart.bounding_box()["width"] - 30, "y": 50})
    expect(page.locator("#readout div")).to_contain_text([MARKUP, "steps 81–84", CLOSING])
    assert page.locator("img, i, u, td b").count() == 0 and page.title() == "<u>run · mlm-pretrain"

    page.get_by_role("button", name="81–84").click()
    assert min(drawn(page, "lr", ".line")[0]) == pytest.approx(61)
    page.get_by_role("button", name="Show all steps").click()
    assert len(drawn(page, "lr", ".line")[0]) == 84


def test_a_run_of_125_000_steps_stays_small_and_keeps_a_spike_of_one(job, page):
    lengthen(job, 125_000, 100, spike_at=77_777)
    show(job, page)
    assert (job.run / "report.html").stat().st_size < 1_500_000 and page.locator("*").count() < 1000
    step, loss = max(zip(*drawn(page, "loss", ".band"), strict=True), key=lambda corner: corner[1])
    assert (step, loss) == (pytest.approx(77_777, abs=300), pytest.approx(19))
    assert drawn(page, "waiting", ".line")[1] == pytest.approx([25] * len(drawn(page, "waiting", ".line")[1]))

    box = page.locator("#loss svg").bounding_box()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.66 * box["width"], box["y"] + 50)
    page.mouse.up()
    boundaries = drawn(page, "loss", ".boundaries")[0]
    assert 70_000 < boundaries[0] < 77_777 < boundaries[-1] < 85_000
    assert boundaries == pytest.approx([round(boundaries[0], -2) + 100 * n for n in range(len(boundaries))], abs=10)


def test_a_run_with_no_step_one_with_skipped_steps_and_a_window_with_no_room(job, page):
    job.train()
    show(job, page)
    expect(page.locator("#summary b").first).to_have_text("0")
    assert "NaN" not in page.locator("main").inner_html()

    fill(job.spool, [12])
    job.train(faults.poison_steps({2}))
    show(job, page)
    assert drawn(page, "loss", ".line")[0] == pytest.approx([1, 3])
    expect(page.locator("#skipped td")).to_have_text(["2", "train_000000"])

    page.set_viewport_size({"width": 1, "height": 1})
    page.reload()
    assert page.locator("#loss .line").get_attribute("d").count("L") == 1


def test_where_it_is_written(job, tmp_path):
    assert "is not a run folder" in job.command("report", job.spool).finish(2).log
    job.train()
    job.command("report", job.run, "--to", tmp_path / "new/folder/r.html").finish()
    assert (tmp_path / "new/folder/r.html").read_text().lstrip().startswith("<!doctype html>")
    assert "Is a directory" in job.command("report", job.run, "--to", tmp_path).finish(2).log
    assert not (job.run / "report.html").exists()
