"""--grad-accum auto: small steps while a run is short, and full ones once it is long."""

import itertools
import json
import signal

import pytest

from mlm_pretrain.config.recipes import resolve
from mlm_pretrain.config.train import OptimizingSettings
from tests import faults
from tests.distributed.launching import train_ranks
from tests.shards import fill
from tests.stream.runs import continual, whole_state


def sizes(job):
    return [line["samples"] + line["replayed"] for line in job.metrics]


def test_a_step_has_a_250th_of_the_records_so_far_within_its_bounds():
    growing, fixed = OptimizingSettings(batch_size=3), OptimizingSettings(grad_accum=16, batch_size=3)
    assert [growing.step_size_at(n) for n in (0, 2249, 2250, 10_000, 28_000, 10**12)] == [8, 8, 9, 40, 112, 112]
    assert {fixed.step_size_at(n) for n in (0, 10_000, 10**12)} == {48}


@pytest.mark.parametrize(("width", "peak"), [(768, 1e-4), (128, 6e-4)])
def test_a_rate_that_is_left_open_follows_the_width(width, peak):
    settings = resolve(OptimizingSettings(), pretrained=True, width=width)
    assert (settings.schedule, settings.lr) == ("growing", pytest.approx(peak))
    assert resolve(OptimizingSettings(lr=0.5), pretrained=True, width=width).schedule == "constant"


def test_the_growing_rate_follows_the_records_that_each_step_really_has(processes, tmp_path):
    job = continual(processes, tmp_path, schedule="growing", batch_size=14, warmup_steps=0)
    for first, size in ((0, 56 + 28 + 1), (100, 28 + 7)):
        fill(job.spool, [size], labelled=False, first=first)
        job.train()
    assert sizes(job) == [56, 56, 2, 56, 14]
    assert [line["lr"] for line in job.metrics] == pytest.approx([0.01 * (size / 112) ** 0.5 for size in sizes(job)])


def test_until_it_grows_it_is_a_run_of_small_steps(processes, tmp_path):
    growing, small = (continual(processes, tmp_path / str(n), grad_accum=n) for n in ("auto", 4))
    for job in (growing, small):
        fill(job.spool, [30], labelled=False)
        job.train()
    assert growing.history() == small.history() and sizes(growing) == [8] * 6 + [4]


@pytest.mark.slow
def test_it_grows_the_same_through_a_kill_and_on_two_ranks(processes, tmp_path):
    options = {"grad_accum": "auto", "batch_size": 16, "dropout": 0, "max_steps": 330, "lr": 0.001}
    calm, killed, shared = (continual(processes, tmp_path / name, **options) for name in "abc")
    for job in (calm, killed, shared):
        fill(job.spool, [1600], labelled=False)
    calm.train()
    positions = itertools.accumulate(sizes(calm)[:-1], initial=0)
    assert sizes(calm) == [max(8, position // 250) for position in positions] and sizes(calm)[-1] == 10
    killed.train(faults.die_in_step(300), checkpoint_every_steps=290, status=-signal.SIGKILL)
    killed.train()
    assert whole_state(killed) == whole_state(calm)
    train_ranks(shared, 2)
    assert [s["grad_norm"] for s in shared.metrics] == pytest.approx([s["grad_norm"] for s in calm.metrics], rel=0.01)


def test_a_resume_keeps_it_growing(processes, tmp_path):
    job = continual(processes, tmp_path, grad_accum="auto", lr=None)
    fill(job.spool, [30], labelled=False)
    job.train(max_steps=2)
    assert "--batch-size alone" in job.train(batch_size=28, grad_accum=4, status=2).log
    job.train(max_steps=3, batch_size=28, lr=json.loads((job.run / "settings.json").read_text())["lr"] / 2)
    assert job.metrics[2]["lr"] == pytest.approx(job.metrics[1]["lr"] / 2) and sizes(job) == [8] * 3


@pytest.mark.parametrize(("batch_size", "cut"), [(2, "2 × 3"), (3, "3 × 2"), (7, "2 × 3")])
def test_a_run_with_a_fixed_step_keeps_it(processes, tmp_path, batch_size, cut):
    job = continual(processes, tmp_path, grad_accum=3)
    fill(job.spool, [30], labelled=False)
    job.train(max_steps=2)
    assert f"keeps its step of {cut} records" in job.train(max_steps=4, grad_accum="auto", batch_size=batch_size).log
    assert sizes(job) == [6] * 4


@pytest.mark.parametrize(
    ("layers", "width", "lr"), [(1, 16, 6e-3), (2, 128, 5.9e-3), (6, 768, 3.3e-4), (12, 768, 1.6e-4)]
)
def test_only_a_masked_model_that_the_default_recipe_continues_has_its_rates(layers, width, lr):
    adapting = resolve(OptimizingSettings(), True, width, layers)
    assert (adapting.lr, adapting.mask_rate) == (lr, 0.3)
    for settings, pretrained in (
        ({}, False),
        ({"continual": False}, True),
        ({"recipe": "stock"}, True),
        ({"recipe": "fast"}, True),
    ):
        given = OptimizingSettings(**settings)
        assert resolve(given, pretrained, width, layers) == resolve(given, pretrained, width)
