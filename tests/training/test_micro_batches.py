"""--micro-batch-tokens changes what is on the device at once, and never the step."""

import itertools

import numpy as np
import pytest
import torch

from mlm_pretrain.config.train import OptimizingSettings
from mlm_pretrain.training.micro_batches import MicroBatchPlan
from tests import faults
from tests.distributed.launching import train_ranks
from tests.models.samples import gradient_error, make_learner, make_records, run_peer, save_peer, train
from tests.shards import fill
from tests.trainers import Job

RECORDS = make_records(np.random.default_rng(0).integers(3, 41, 28))


def sizes(prepared):
    return [micro.batch.token_layout.lengths for micro in prepared.batches]


def assert_is_the_whole_step(outcome, learner, peer):
    expected = run_peer(peer, RECORDS).loss
    expected.backward()
    assert outcome.loss == pytest.approx(expected.item(), rel=1e-5)
    assert gradient_error(learner.model, peer) < 1e-4


@pytest.mark.parametrize("tokens", [1, 35, 200, 10_000])
def test_any_number_of_tokens_gives_the_gradient_of_the_whole_step(tmp_path, tokens):
    peer = save_peer(tmp_path)
    learner = make_learner(tmp_path, recipe="stock", dropout=0.0, grad_accum=4, micro_batch_tokens=tokens)
    parts = sizes(learner.prepare(RECORDS, 0))
    assert all(sum(part) <= tokens or len(part) == 1 for part in parts)
    assert all(sum(part) + following[0] > tokens for part, following in itertools.pairwise(parts))
    assert_is_the_whole_step(train(learner, RECORDS), learner, peer)


@pytest.mark.parametrize(
    ("device", "model_size", "length", "given", "parts"),
    [
        ("cuda", 12 * 768, 512, {}, [28]),
        ("cpu", 12 * 768, 512, {}, [7] * 4),
        ("cpu", 2 * 128, 512, {}, [8, 8, 8, 4]),
        ("cpu", 2 * 128, 256, {}, [17, 11]),
        ("cpu", 2 * 128, 512, {"grad_accum": 4}, [7] * 4),
        ("cpu", 2 * 128, 512, {"batch_size": 2}, [2] * 14),
    ],
)
def test_auto_takes_the_whole_step_on_a_gpu_and_on_a_cpu_more_than_the_batch_size_only_where_that_is_little(
    device, model_size, length, given, parts
):
    plan = MicroBatchPlan.first(OptimizingSettings(**given), "auto", torch.device(device), model_size)
    assert list(map(len, plan.split(make_records([length] * 28)))) == parts


@pytest.mark.parametrize("seed", range(5))
def test_halving_makes_two_parts_of_one(seed):
    rng = np.random.default_rng(seed)
    for count in range(2, 20):
        lengths = rng.integers(1, 41, count).tolist()
        assert len(MicroBatchPlan(adapts=True).halved(lengths).split(make_records(lengths))) == 2


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_running_out_of_memory_halves_the_cut_and_repeats_the_step(tmp_path, when):
    peer = save_peer(tmp_path)
    learner = make_learner(tmp_path, recipe="stock", dropout=0.0, batch_size=28, micro_batch_tokens="auto")
    tried = []

    def allocate(rows):
        tried.append(len(rows))
        torch.empty(2**58 if len(rows) > 200 else 0)

    def on_embedded(module, inputs, rows):
        rows.register_hook(allocate) if when == "backward" else allocate(rows)

    learner.model.network.embeddings.layerNorm.register_forward_hook(on_embedded)
    ahead = learner.prepare(RECORDS, 28)
    assert_is_the_whole_step(train(learner, RECORDS), learner, peer)
    assert tried[0] == sum(len(record.ids) for record in RECORDS) and len(tried) == 2 + 4

    tried.clear()
    assert learner.step(ahead, 1e-3).finite and max(tried) <= 200


def test_when_one_rank_runs_out_after_it_has_sent_gradients_all_repeat_the_step(processes, tmp_path):
    options = {"dropout": 0, "batch_size": 8, "grad_accum": 1, "micro_batch_tokens": "auto"}
    alone, shared = (Job(processes, tmp_path / name, **options) for name in ("alone", "shared"))
    for job in (alone, shared):
        fill(job.spool, [24])
    alone.train()
    assert "rank 1 ran out of memory" in train_ranks(shared, 2, faults.room_for_tokens(50), only=1)[0].log
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in shared.metrics] == pytest.approx([line[key] for line in alone.metrics], rel=1e-4)
