"""A short text is trained as a task will see it: with its own first token, positions and attention."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mlm_pretrain.models.batch import Layout
from mlm_pretrain.models.families.bert import TunedBert
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.models.tuned.attention import padded_attention
from mlm_pretrain.run.progress import BufferExtent
from mlm_pretrain.stream.replay_buffer import ReplayBuffer
from mlm_pretrain.text.records import PlainRecord, StoredRecord
from tests.models.samples import make_learner, make_records, save_peer, train
from tests.shards import CLS, MASK, SEP, write_shard
from tests.topics import records, topics_job

IDS = [CLS, 7, MASK, 9, SEP, 10, 11, SEP, MASK, 13, 14, MASK, SEP, 20, MASK, SEP]
LABELS = [0, 0, 8, 0, 0, 0, 0, 0, 12, 0, 0, 15, 0, 0, 21, 0]
STARTS = [5, 8]  # The second text has no label, and the last two are parts of long documents.


def loss_in_transformers(peer, starts, first):
    total = 0
    for start, end in pairwise([1, *starts, len(IDS)]):
        logits = peer(torch.tensor([[first, *IDS[start:end]]])).logits[0]
        total += F.cross_entropy(logits, torch.tensor([0, *LABELS[start:end]]), ignore_index=0, reduction="sum")
    return total / np.count_nonzero(LABELS)


@pytest.mark.parametrize("family", ["bert", "roberta", "albert"])
@pytest.mark.parametrize("starts", [STARTS, []], ids=["ours", "stock"])
def test_loss_and_gradient_are_those_of_transformers_on_each_sequence(tmp_path, family, starts):
    peer, first = save_peer(tmp_path, family), 0
    learner = make_learner(tmp_path, objective="mlm", dropout=0.0, recipe="stock", batch_size=2, grad_accum=1)
    stored = StoredRecord(np.array([first, *IDS[1:]]), np.array(LABELS), None, np.array(starts) if starts else None)
    example = learner.objective.example_maker()(stored, np.random.default_rng(0))
    (expected := loss_in_transformers(peer, starts, first)).backward()

    result = train(learner, [example, example], lr=0)
    norm = torch.nn.utils.get_total_norm([p.grad for p in peer.parameters() if p.grad is not None])
    assert (result.loss, result.grad_norm) == pytest.approx((expected.item(), norm.item()), rel=1e-4)


@pytest.mark.parametrize("path", ["albert", "bert4torch", "padded attention"])
def test_a_long_document_does_not_have_the_short_texts_padded_to_its_length(tmp_path, monkeypatch, path):
    peer, padded = save_peer(tmp_path, "albert" if path == "albert" else "bert"), []
    model, examples = load_model(tmp_path), make_records([3, 4, 40, *[3] * 12, 9])
    is_tuned = path == "padded attention"
    forward = (
        TunedBert(model.network, torch.float32, padded_attention)
        if is_tuned
        else model.architecture.reference(model.network)
    )
    pad = Layout.pad
    monkeypatch.setattr(Layout, "pad", lambda layout, rows: padded.append(layout.grid.numel()) or pad(layout, rows))
    expected = [peer(torch.from_numpy(one.ids)[None]).logits[0, one.labelled] for one in examples]
    torch.testing.assert_close(forward(model.batch(examples)), torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert max(padded) == 40


def test_eval_scores_the_same_sequences(job, tmp_path):
    peer = save_peer(tmp_path / "peer")
    shard = write_shard(
        tmp_path / "held/set", [{"input_ids": IDS, "masked_lm_labels": LABELS, "sequence_starts": STARTS}]
    )
    found = json.loads(job.command("eval", tmp_path / "peer", "--data", shard, "--json").finish().out)
    assert found["loss"] == pytest.approx(loss_in_transformers(peer, STARTS, CLS).item(), rel=1e-5)


def test_the_replay_buffer_keeps_where_sequences_start(tmp_path):
    buffer, rng = ReplayBuffer(tmp_path, BufferExtent()), np.random.default_rng(0)
    offered = PlainRecord(np.array(IDS), np.arange(len(IDS)) % 2, np.array(STARTS))
    buffer.offer([offered], rng)
    assert [one.tolist() for one in buffer.draw(1, rng)[0][:3]] == [one.tolist() for one in offered[:3]]


def test_new_and_replayed_texts_each_get_a_first_token(processes, tmp_path):
    job = topics_job(processes, tmp_path, 40)
    job.train()
    assert sum(line["replayed"] for line in job.metrics) > 10
    assert all(line["tokens"] == 24 * (line["samples"] + line["replayed"]) for line in job.metrics)


@pytest.mark.parametrize("starts", [[1], [6, 6], [11, 6], [21], [-1], ["6"]])
def test_starts_that_are_no_places_of_texts_are_refused(job, starts):
    write_shard(job.spool / "train", [records(1)[0] | {"sequence_starts": starts}])
    assert "has sequence_starts that are not" in job.command("inspect", job.spool).finish(2).out
