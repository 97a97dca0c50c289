"""The sampled softmax, against the exact one."""

import json

import pytest
import torch
import torch.nn.functional as F

from mlm_pretrain.models.tuned.loss import sampled_cross_entropy_
from mlm_pretrain.startup import _objective_for
from tests import faults
from tests.models.samples import make_learner, make_records, save_peer, settings, start, write_vocabulary
from tests.shards import write_shard
from tests.stream.runs import continual, whole_state
from tests.topics import records
from tests.training.test_meta import META, Watcher

LARGE = 9000


def test_the_mean_of_many_draws_is_the_exact_loss_and_gradient():
    """The tokens' chances fall as those of words do, so the rare ones together count for much."""
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(16, LARGE), torch.randn(200, 16, requires_grad=True)
    head.bias.data = -torch.arange(1.0, LARGE + 1).log()
    head.weight.data *= 2
    labels = torch.multinomial(head(hidden).softmax(1), 1)[:, 0]
    (exact := F.cross_entropy(head(hidden), labels, reduction="none")).sum().backward()
    expected = [exact.detach(), hidden.grad, head.weight.grad, head.bias.grad]
    head.zero_grad()

    draws = [
        sampled_cross_entropy_(hidden, head, (head.weight, head.bias), labels, torch.ones(200, 1)) for _ in range(200)
    ]
    found = [
        *(torch.stack(own).mean(0) for own in zip(*draws, strict=True)),
        head.weight.grad / 200,
        head.bias.grad / 200,
    ]
    assert not torch.equal(draws[0][0], draws[1][0])
    assert max((ours - theirs).norm() / theirs.norm() for ours, theirs in zip(found, expected, strict=True)) < 0.02


def large_model(folder):
    save_peer(folder, vocab_size=LARGE)
    return write_vocabulary(folder, size=LARGE)


def test_a_step_never_waits_for_the_device(tmp_path):
    learner = make_learner(large_model(tmp_path), META, objective="sampled_mlm", precision="bf16", batch_size=4)
    prepared = learner.prepare(make_records([20, 9, 14, 24]), 0)
    with Watcher() as watcher:
        learner.accumulate(prepared)
    assert "topk" in watcher.operations


@pytest.mark.slow
def test_it_is_the_default_for_a_large_head_resumes_exactly_and_is_scored_exactly(processes, tmp_path):
    held_out, model = write_shard(tmp_path / "held/set", records(30, seed=5)), large_model(tmp_path / "model")
    calm, killed, exact = jobs = [
        continual(processes, tmp_path / name, max_steps=20, eval_data=held_out) for name in "abc"
    ]
    for job in jobs:
        job.settings |= {"model": model, "checkpoint_every_steps": 5}
        write_shard(job.spool / "train", records(120))
    calm.train()
    killed.train(faults.die_in_step(12), status=-9)
    killed.train()
    exact.train(objective="mlm")
    assert whole_state(killed) == whole_state(calm)
    assert [json.loads((job.run / "settings.json").read_text())["objective"] for job in jobs] == ["sampled_mlm"] * 2 + [
        "mlm"
    ]
    estimates, losses = ([line["loss"] for line in job.metrics[:3]] for job in (calm, exact))
    assert estimates != losses and estimates == pytest.approx(losses, rel=0.03)
    logged = json.loads((calm.run / "eval.jsonl").read_text().splitlines()[-1])
    assert (
        json.loads(calm.command("eval", calm.run, "--data", held_out, "--json").finish().out)["loss"] == logged["loss"]
    )


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ({}, "sampled_distillation"),
        ({"continual": False}, "distillation"),
        ({"objective": "distillation"}, "distillation"),
    ],
)
def test_with_a_teacher_the_same_runs_sample(tmp_path, given, chosen):
    config = settings(folder := large_model(tmp_path), **{"teacher": "any", "continual": True} | given)
    assert _objective_for(config, start(folder)) == chosen
