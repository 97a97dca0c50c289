"""`report`, in a real browser. The `page` fixture fails a test whose page throws or asks for anything outside."""

import json
import os
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect

from mlm_pretrain.config.features import MIXED_SHARDS
from tests import faults
from tests.guards.texts import feed, junk, reader
from tests.reports.runs import always, lengthen, status_of, train_with_an_odd_shard
from tests.shards import fill, write_shard
from tests.support import read_lines

MARKUP = "<img src=x onerror=\"document.title='ran'\"> {{7*7}} &amp; 你好"
CLOSING = f"</script><script>document.title='ran'</script><!--{MARKUP}"


def show(job, page):
    job.command("report", job.run).finish()
    page.goto((job.run / "report.html").as_uri())


def write_ledger(job, lines):
    (job.run / "shards.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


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


def tile(page, label):
    """Its figure, and what it says that this covers."""
    return page.locator(".tile", has=page.get_by_text(label, exact=True)).locator("b, span").all_inner_texts()


def cells(page, rows):
    return [row.locator("td").all_text_contents() for row in page.locator(rows).all()]


def token_rows(page):
    """The tokens of each row of the sources, which must add up to the last."""
    rows = {row[0]: int(row[3].replace(",", "")) for row in cells(page, "#sources :is(tbody, tfoot) tr")}
    total = rows.pop("all steps")
    assert sum(rows.values()) == total and tile(page, "Tokens")[0] == f"{total:,}"
    return rows


def place_of(page, chart, step, last_step):
    """Where a step is on the screen, with all steps shown."""
    page.locator(f"#{chart}").scroll_into_view_if_needed()
    plot = page.locator(f"#{chart} .grid").last.bounding_box()
    return plot["x"] + plot["width"] * step / last_step, page.locator(f"#{chart} svg").bounding_box()["y"] + 40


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
    at, losses = drawn(page, "heldOut", ".held-out")
    assert at == pytest.approx([0, 20, 40, 60, 80, 84], abs=1e-6)
    assert losses == pytest.approx([line["loss"] for line in scores])
    assert drawn(page, "loss", ".boundaries")[0] == pytest.approx(range(4, 85, 4), abs=0.1)
    assert drawn(page, "loss", ".flags")[0] == pytest.approx([80], abs=0.1)
    books = [shard["loss"] for shard in job.ledger if shard.get("source") == "books"]
    assert drawn(page, "shards", ".bars")[1] == pytest.approx(books, abs=0.1)

    expect(page.locator("#flagged td")).to_contain_text([MARKUP, CLOSING, "81–84", "far above"])
    expect(page.locator("#quarantined td")).to_contain_text([f"bad {MARKUP}", "<b>2</b>"])
    expect(page.locator("#sources td")).to_contain_text(["books", "20", "320", "7,040", CLOSING])
    expect(page.locator("#heldOut .legend")).to_contain_text("<i>news")
    chart = page.locator("#shards svg")
    chart.hover(position={"x": chart.bounding_box()["width"] - 30, "y": 50})
    expect(page.locator("#readout div")).to_contain_text([MARKUP, f"from {CLOSING}"])
    assert page.locator("img, i, u, td b").count() == 0 and page.title() == "<u>run · mlm-pretrain"

    highest = sorted((shard for shard in job.ledger if "loss" in shard), key=lambda shard: -shard["loss"])[:10]
    assert [(row[0], row[3]) for row in cells(page, "#highest tbody tr")] == [
        (shard["name"], f"{shard['loss']:.4f}") for shard in highest
    ]
    assert tile(page, "Training loss") == [f"{sum(curves['loss'][-9:]) / 9:.4f}", "over steps 76–84"]
    assert tile(page, "Held out: <i>news")[1] == f"at step 84, from {scores[0]['loss']:.4f} at step 0"
    assert tile(page, "Shards trained") == ["21", "each to its end"]
    assert token_rows(page) == {"books": 7040, CLOSING: 352}
    keys = page.locator("#shards .key").evaluate_all(
        "all => all.map(key => getComputedStyle(key, '::before').backgroundColor)"
    )
    marks = "all => all.map(path => getComputedStyle(path)[path.matches('.flags') ? 'fill' : 'stroke'])"
    assert keys == page.locator("#shards :is(.flags, .bars)").evaluate_all(marks) and len(set(keys)) == 3

    page.locator("#flagged").get_by_role("button", name="81–84").click()
    assert min(drawn(page, "lr", ".line")[0]) == pytest.approx(60, abs=1.1)
    page.get_by_role("button", name="Show all steps").click()
    assert len(drawn(page, "lr", ".line")[0]) == 84

    # The same page by keyboard, and on a phone: a run to look at costs more than looking does.
    assert_keys_read_and_zoom(page, steps)
    assert_a_finger_reads_and_zooms(page, steps)


def assert_keys_read_and_zoom(page, steps):
    page.reload()
    readout, reset = page.get_by_role("status"), page.get_by_role("button", name="Show all steps")
    page.keyboard.press("Tab")
    expect(readout).to_contain_text("<i>news, step 84: ")
    for key, step in (("Tab", 84), ("ArrowLeft", 83), ("Home", 1), ("ArrowRight", 2), ("PageDown", 11), ("+", 11)):
        page.keyboard.press(key)
        expect(readout).to_contain_text(f"step {step}: {steps[step - 1]['loss']:.4g}")
    assert max(drawn(page, "lr", ".line")[0]) == pytest.approx(42, abs=1.1)
    page.keyboard.press("Escape")
    expect(reset).to_be_hidden()
    page.keyboard.press("Tab")
    page.keyboard.press("End")
    expect(readout).to_contain_text(f"{MARKUP} (flagged)")
    expect(readout).to_be_in_viewport(ratio=1)


def assert_a_finger_reads_and_zooms(page, steps):
    device, readout = page.context.new_cdp_session(page), page.get_by_role("status")
    device.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    page.set_viewport_size({"width": 390, "height": 760})
    page.reload()

    def touch(first, *later):
        for kind, places in (("Start", [first]), *(("Move", [place]) for place in later), ("End", [])):
            points = [{"x": x, "y": y} for x, y in places]
            device.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})

    touch(place_of(page, "gradNorm", 84, 84))
    expect(readout).to_contain_text("84: ")
    mean = float(readout.inner_text().split(": ")[1].split()[0])
    assert mean == pytest.approx((steps[82]["grad_norm"] + steps[83]["grad_norm"]) / 2, rel=1e-3)
    touch(place_of(page, "shards", 83, 84))
    expect(readout).to_contain_text(MARKUP)
    expect(readout).to_be_in_viewport(ratio=1)

    page.locator("summary").click()
    expect(readout).to_be_empty()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for table in ("flagged", "quarantined"):
        assert page.locator(f"#{table} td").last.bounding_box()["width"] > 300

    touch(*(place_of(page, "lr", step, 84) for step in (20, 30, 40, 50)))
    expect(page.get_by_role("button", name="Show all steps")).to_be_in_viewport()
    shown = drawn(page, "lr", ".line")[0]
    assert (shown[0], shown[-1]) == (pytest.approx(20, abs=1.1), pytest.approx(50, abs=1.1))


@pytest.mark.slow
def test_a_long_run_stays_small_and_keeps_a_spike_of_one_step_and_of_one_shard(job, page):
    lengthen(job, 60_000, 2, spike_at=37_777)
    ledger = job.ledger
    ledger[10_000]["loss"] = 17.0
    write_ledger(job, ledger)
    show(job, page)
    assert (job.run / "report.html").stat().st_size < 1_000_000 and page.locator("*").count() < 1000
    step, loss = max(zip(*drawn(page, "loss", ".band"), strict=True), key=lambda corner: corner[1])
    assert (step, loss) == (pytest.approx(37_777, abs=150), pytest.approx(19))
    assert drawn(page, "waiting", ".line")[1] == pytest.approx([25] * len(drawn(page, "waiting", ".line")[1]))
    assert max(drawn(page, "shards", ".bars")[1]) == pytest.approx(17, abs=0.2)
    assert cells(page, "#highest tbody tr")[0][::2] == [ledger[10_000]["name"], "20,001–20,002"]
    assert tile(page, "Shards trained")[0].startswith("30,00") and tile(page, "Tokens")[0] == "300,000,000"
    page.mouse.move(*place_of(page, "shards", 20_050, 60_000))
    expect(page.locator("#readout div").first).to_have_text(ledger[10_000]["name"])

    page.mouse.move(*place_of(page, "loss", 36_000, 60_000))
    page.mouse.down()
    page.mouse.move(*place_of(page, "loss", 39_000, 60_000))
    page.mouse.up()
    step, loss = max(zip(*drawn(page, "loss", ".band"), strict=True), key=lambda corner: corner[1])
    assert (step, loss) == (pytest.approx(37_777, abs=12), pytest.approx(19))

    page.locator("#loss svg").dblclick()
    expect(page.get_by_role("button", name="Show all steps")).to_be_hidden()

    write_ledger(job, ledger[:-300] + [shard | {"flagged": "it is odd."} for shard in ledger[-300:]])
    show(job, page)
    assert drawn(page, "loss", ".flags") == ([], [])  # So many would cover the curve.
    expect(page.locator("#flagged h2")).to_contain_text("the newest 200 of 300")
    page.locator("#flagged").get_by_role("button", name="59,989–59,990").click()  # Neither a highest nor a lowest.
    expect(page.locator("#readout div").first).to_have_text(f"{ledger[-6]['name']} (flagged)")


@pytest.mark.slow
def test_a_run_from_before_its_first_step_to_a_crash(job, page, tmp_path):
    (held,) = fill(tmp_path, [5])
    job.settings |= {"eval_data": f"news={held}", "checkpoint_every_steps": 3}
    job.train()
    show(job, page)
    expect(page.get_by_role("heading", name="There is no step yet")).to_be_visible()
    assert page.locator("svg, .list").count() == 0 and tile(page, "Step")[0] == "0"

    write_shard(job.spool / "only", [always(7)] * 40, source="books")
    job.train(faults.poison_steps({2, 5}), faults.die_in_step(6), status=-signal.SIGKILL)
    show(job, page)
    assert tile(page, "Step") == ["5", "of 1,000"] and page.locator("#state").inner_text() == "crashed"
    assert tile(page, "Held out: news")[1] == "at step 0, its only score"
    assert tile(page, "Training loss") == [f"{job.metrics[3]['loss']:.4f}", "at step 4"]
    assert tile(page, "Shards trained")[0] == "1" and token_rows(page) == {"books": 5 * 88}
    assert drawn(page, "loss", ".line")[0] == pytest.approx([1, 3, 4])
    assert cells(page, "#skipped tbody tr") == [[step, "not finite", "only"] for step in "52"]

    job.train(max_steps=6)
    show(job, page)
    assert tile(page, "Shards trained") == ["1", "0 whole, 1 in part"] and token_rows(page) == {"books": 6 * 88}
    assert cells(page, "#highest tbody tr")[0][:3] == ["only in part", "books", "1–6"]

    page.set_viewport_size({"width": 1, "height": 1})
    page.reload()
    assert page.locator("#loss .line").first.get_attribute("d").count("L") >= 3


@pytest.mark.slow
def test_a_flagged_shard_of_a_short_run_can_be_zoomed_to_and_odd_lines_cost_nothing(job, page):
    for number in range(6):
        write_shard(job.spool / f"usual {number}", [always(7)] * 16)
    job.train(lr=0.05)
    write_shard(job.spool / os.fsdecode(b"caf\xe9"), [always(50)] * 40, files=[*"abcd"], more_files=2)
    job.train(lr=0.05)
    show(job, page)
    expect(page.locator("#flagged td").nth(1)).to_have_text("from a, b, c and 3 more")
    clean = page.locator("#data").text_content()
    page.locator("#flagged").get_by_role("button", name="25–34").click()
    assert min(drawn(page, "lr", ".line")[0]) > 10
    expect(page.get_by_role("status")).to_contain_text("caf? (flagged)")
    expect(page.locator("#shards")).to_be_in_viewport()

    for name in ("metrics.jsonl", "shards.jsonl"):
        first, rest = (job.run / name).read_bytes().split(b"\n", 1)
        (job.run / name).write_bytes(first + b"\r\n\n" + b"\0" * 40 + b"\n" + rest + first[:30])
    show(job, page)
    assert page.locator("#data").text_content() == clean


@pytest.mark.slow
def test_replay_junk_and_rewinds_are_shown(processes, page, tmp_path):
    job = reader(processes, tmp_path / "job", continual=True, checkpoint_every_steps=2, keep_checkpoints=9)
    feed(job, "first", count=64)
    job.train()
    reached = len(job.metrics)
    feed(job, "dump", junk("base64"))
    feed(job, "second", count=32, first=64)
    job.train()
    furthest = len(job.metrics)
    job.command("rewind", job.run, "--to", reached).finish()
    feed(job, "third", count=32, first=96)
    job.train()
    show(job, page)

    expect(page.locator("header + p")).to_have_text(status_of(job)["verdict"]["text"])
    shares = [100 * step["replayed"] / (step["replayed"] + step["samples"]) for step in job.metrics]
    assert max(shares) == 50 and drawn(page, "replay", ".line")[1] == pytest.approx(shares, abs=0.01)
    replayed = sum(step["replayed_tokens"] for step in job.metrics)
    assert token_rows(page)["replayed, or from the anchor"] == replayed and len(token_rows(page)) == 2
    (line,) = (line for line in job.ledger if line["name"] == "dump")
    assert cells(page, "#screened tbody tr") == [["dump", f"{line['samples']:,}", str(reached), line["reason"]]]
    assert [row[1:3] for row in cells(page, "#rewinds tbody tr")] == [[str(reached), str(furthest)]]
    page.mouse.move(*place_of(page, "events", reached, len(job.metrics)))
    expect(page.locator("#readout div")).to_have_text(
        [f"1 rewind to step {reached}", f"1 screened shard after step {reached}"]
    )


def test_all_the_shards_that_a_step_mixes_are_named(job, page):
    for number in range(MIXED_SHARDS):
        write_shard(job.spool / f"mixed {number}", [always(7)] * 40)
    job.train(continual=True, screen=False, replay=0, max_steps=12)
    show(job, page)
    for chart in ("shards", "loss"):
        page.mouse.move(*place_of(page, chart, 11, 12))
        expect(page.locator("#readout div", has_text="mixed ")).to_have_count(MIXED_SHARDS)


def test_where_it_is_written(job, tmp_path):
    assert "is not a run folder" in job.command("report", job.spool).finish(2).log
    job.train()
    job.command("report", job.run, "--to", tmp_path / "new/folder/r.html").finish()
    assert (tmp_path / "new/folder/r.html").read_text().lstrip().startswith("<!doctype html>")
    assert "Is a directory" in job.command("report", job.run, "--to", tmp_path).finish(2).log
    assert not (job.run / "report.html").exists()
