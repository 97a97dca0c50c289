"""An objective is one file: added/toy.py has pooled vectors, a projection, and a score where higher is better."""

import json
import os
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from mlm_pretrain import objectives
from mlm_pretrain.reports.card import model_card
from mlm_pretrain.reports.curves import held_out
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.stream.repeats import MOST_PASSES
from mlm_pretrain.text.records import StoredRecord
from tests import faults
from tests.distributed.launching import start_ranks
from tests.models.samples import make_learner, save_peer, train
from tests.objectives.crops import two_crops
from tests.shards import CLS, SEP, VOCABULARY, write_shard
from tests.stream.runs import continual, pretrain, whole_state
from tests.support import read_lines
from tests.training.test_meta import META, Watcher

ADDED = str(Path(__file__).with_name("added"))


def add_toy():
    """As if its file lay in mlm_pretrain/objectives/."""
    objectives.__path__.append(ADDED)


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(objectives, "__path__", [*objectives.__path__, ADDED])


def texts(first, count):
    """Each repeats a few words of its own, so its parts can be matched."""
    for rng in map(random.Random, range(first, first + count)):
        yield {"input_ids": [CLS, *rng.choices(rng.sample(range(5, VOCABULARY), 3), k=rng.randint(12, 20)), SEP]}


def examples(count):
    rng = np.random.default_rng(0)
    return [two_crops(StoredRecord(np.array(text["input_ids"]), None, None), rng) for text in texts(0, count)]


def toy_job(processes, folder, records, **settings):
    job = continual(processes, folder, **{"batch_size": 4, "lr": 0.003, "eval_every_steps": 8} | settings)
    job.settings |= {"objective": "toy", "eval_data": write_shard(folder / "held/texts", list(texts(-100, 100))).parent}
    write_shard(job.spool / "train", list(texts(1, records)))
    return pretrain(job)


def reference_loss(peer, extras, records):
    """With transformers' encoder, all the crops as one padded batch, and nothing but autograd."""
    crops = [torch.from_numpy(crop) for record in records for crop in np.split(record.ids, record.splits)]
    ids = torch.nn.utils.rnn.pad_sequence(crops, batch_first=True)
    mask = (ids != 0)[..., None]
    pooled = (peer.bert(ids, attention_mask=mask[..., 0]).last_hidden_state * mask).sum(1) / mask.sum(1)
    vectors = F.normalize(pooled @ extras["projection.weight"].T + extras["projection.bias"])
    logits = (extras["scale.0"] * vectors @ vectors.T).fill_diagonal_(-torch.inf)
    return F.cross_entropy(logits, torch.arange(len(crops)).view(-1, 2).flip(1).flatten())


@pytest.mark.parametrize(
    "split", [{"batch_size": 6}, {"batch_size": 1, "grad_accum": 6}, {"batch_size": 6, "micro_batch_tokens": 50}]
)
@pytest.mark.parametrize("path", ["tuned", "bert4torch"])
def test_any_split_gives_the_gradient_of_one_batch(tmp_path, toy, split, path):
    peer, records = save_peer(tmp_path), examples(6)
    learner = make_learner(tmp_path, objective="toy", dropout=0.0, recipe="stock", **split)
    if path == "bert4torch":
        learner.model.network.encoderLayer[0].register_forward_hook(lambda *_: None)
        learner.check_hooks()
    extras = {name: p.detach().clone().requires_grad_() for name, p in learner.objective.extras.named_parameters()}
    (expected := reference_loss(peer, extras, records)).backward()

    assert train(learner, records, lr=0).loss == pytest.approx(expected.item(), rel=1e-5)
    assert path in learner.forward_name
    names = learner.model.architecture.weight_names(learner.model.network)
    theirs = {ours: p for ours, name in names.items() for peers, p in peer.named_parameters() if peers == name}
    theirs |= {f"extras.{name}": parameter for name, parameter in extras.items()}
    compared = [name for name, parameter in theirs.items() if parameter.grad is not None]
    assert len(compared) == len(list(peer.bert.parameters())) + 3
    for name in compared:
        torch.testing.assert_close(learner.objective.parameters()[name].grad, theirs[name].grad, rtol=1e-3, atol=1e-5)


def test_both_passes_over_a_micro_batch_have_the_same_dropout(tmp_path, toy):
    save_peer(tmp_path)
    learner, seen = make_learner(tmp_path, objective="toy", dropout=0.3, batch_size=2, grad_accum=2), []
    learner.objective.extras["projection"].register_forward_hook(lambda *call: seen.append(call[2].detach()))
    train(learner, examples(4))
    assert len(seen) == 3 and seen[1].equal(seen[2]), "the first keeps its graph, and has no second pass"


def test_a_step_never_waits_for_the_device(tmp_path, toy):
    save_peer(tmp_path)
    learner = make_learner(tmp_path, META, objective="toy", precision="bf16", batch_size=2, grad_accum=2)
    prepared = learner.prepare(examples(4), 0)
    with Watcher() as watcher:
        learner.accumulate(prepared)
    assert "_flash_attention_backward" in watcher.operations


def lack_room_in_the_forward_pass():
    """For more than two crops, and so before this rank has its vectors."""
    toy = objectives.objective_class("toy")
    embed = toy.embed

    def cramped(self, forward, batch):
        return torch.empty(1 << 55) if self.extras.training and len(batch.labels) > 2 else embed(self, forward, batch)

    toy.embed = cramped


def add_toy_and_cramp_rank_1():
    add_toy()
    if os.environ["RANK"] == "1":
        lack_room_in_the_forward_pass()


def test_two_ranks_have_the_gradient_of_one_even_if_one_runs_out_of_memory(processes, tmp_path):
    """The last step has one record, and so leaves a rank without any."""
    one, two = (toy_job(processes, tmp_path / name, 17, replay=0, dropout=0.0, lr=0.0) for name in ("one", "two"))
    one.train(add_toy)
    first, _ = (rank.finish() for rank in start_ranks(two, 2, add_toy_and_cramp_rank_1, exit_when_idle=0))
    assert "rank 1 ran out of memory" in first.log and [line["samples"] for line in two.metrics] == [16, 1]
    for key in ("loss", "grad_norm", "found"):
        assert [line[key] for line in two.metrics] == pytest.approx([line[key] for line in one.metrics], rel=1e-4)
    moments = [load_file(job.run / "latest/trainer/optimizer.safetensors") for job in (one, two)]
    assert moments[0]["extras.scale.0/exp_avg"].item()
    torch.testing.assert_close(*moments, rtol=1e-3, atol=1e-7)


def test_it_trains_repeats_resumes_exactly_and_is_judged_by_its_score(processes, tmp_path):
    calm, killed = (toy_job(processes, tmp_path / name, 200, checkpoint_every_steps=10) for name in ("calm", "killed"))
    calm.train(add_toy)
    killed.train(add_toy, faults.die_in_step(35), status=-9)
    killed.train(add_toy, faults.worker_process_after(0))
    assert whole_state(killed) == whole_state(calm)

    recall = {line["step"]: line["score"] for line in read_lines(calm.run / "eval.jsonl")}
    best, last = max(recall, key=recall.get), max(recall)
    assert recall[best] > recall[0] + 0.15 and (calm.run / "best").resolve().name == f"step-{best}"
    repeated = sum(line["replayed"] for line in calm.metrics if not line["samples"])
    assert 200 < repeated < 200 * MOST_PASSES / 2, "it repeats until the score levels off"
    assert calm.metrics[-1]["loss"] < calm.metrics[0]["loss"]

    saved, first = (load_file(calm.run / name / "model.safetensors") for name in ("latest", "first"))
    extras = load_file(calm.run / "latest/trainer/objective.safetensors")
    assert saved.keys() == first.keys() and extras["scale.0"].item() != 8

    status = json.loads(calm.command("status", calm.run, "--json").finish().out)
    change = f"Held-out recall went from {recall[0]:.3f} at step 0 to {recall[last]:.3f} at step {last}"
    assert status["verdict"]["text"].startswith(f"Better than its start. {change}")
    assert status["held_out"]["held"]["score"] == recall[last]
    assert dict(held_out(RunFolder(calm.run), last)[0]["scores"]) == pytest.approx(recall)
    calm.command("report", calm.run).finish()
    assert f"recall {recall[last]:.4f}" in (calm.run / "report.html").read_text()
    assert f"## Held-out recall\n\nBetter than its start. {change}" in model_card(
        RunFolder(calm.run), last, "toy", calm.run / "latest"
    )


def spoil_projection_from_step(number):
    def wrapper(at, learner, take):
        result = take()
        if at >= number:  # Every text then has the same vector.
            learner.objective.extras["projection"].weight.data.zero_()
        return result

    faults._around_steps(wrapper)


def test_a_fall_of_the_score_is_a_divergence(processes, tmp_path):
    job = toy_job(processes, tmp_path, 400, checkpoint_every_steps=10)
    log = job.train(add_toy, partial(spoil_projection_from_step, 25), status=2).log
    assert "its recall on records that it knew fell from" in log and "Going back to step" in log
    assert max(job.checkpoints) < 25


def test_an_unknown_objective_is_refused(job):
    assert (
        "--objective must be 'causal' or 'distillation' or 'embedding' or 'mlm' or 'sampled_distillation' or "
        "'sampled_mlm', not 'base'" in job.train(objective="base", status=2).log
    )
