"""Causal runs of the real commands."""

import json
import math
import re

import pytest
import torch

from mlm_pretrain.config.parsing import parse
from mlm_pretrain.config.produce import ProduceConfig
from mlm_pretrain.config.train import TrainConfig
from mlm_pretrain.models.configs import of_size
from mlm_pretrain.text.records import CausalRecord
from tests import faults
from tests.causal.samples import EOS, POSITIONS, assert_both_libraries_load, backend, run_peer, save_peer
from tests.producer.shards import jsonl, read_records
from tests.serving.servers import serving
from tests.shards import fill, record, write_shard
from tests.support import PRODUCER, ROOT, read_lines
from tests.text.samples import documents
from tests.trainers import Job


@pytest.fixture
def causal(processes, tmp_path):
    return Job(processes, tmp_path / "job", objective="causal")


@pytest.mark.slow
def test_from_text_to_an_exported_model(job, processes, tmp_path):
    save_peer(model := tmp_path / "llama", "llama")
    for name, count in (("train", 60), ("held", 8)):
        (tmp_path / f"{name}.jsonl").write_text(jsonl(documents(count, seed=count)))
    produce = [*PRODUCER, "--tokenizer", model, "--max-length", POSITIONS, "--held-out", 0]
    processes.run(*produce, tmp_path / "train.jsonl", "--spool", job.spool)
    records = read_records(job.spool)
    tokens = sum(len(one["input_ids"]) for one in records)
    for more in ([], ["--model", model]):
        report = json.loads(job.command("inspect", job.spool, "--json", *more).finish().out)
        assert (report["tokens"], report["labels"]) == (tokens, tokens - len(records))
    assert "mask" not in job.command("inspect", job.spool).finish().out

    job.train(model=model, max_length=POSITIONS, eval_data=tmp_path / "held.jsonl")
    assert [sum(line[key] for line in job.metrics) for key in ("tokens", "labels")] == [tokens, tokens - len(records)]
    first, *_, last = read_lines(job.run / "eval.jsonl")
    assert last["perplexity"] < first["perplexity"] / 2

    job.command("export", job.run, "--to", tmp_path / "export").finish()
    peer = assert_both_libraries_load(tmp_path / "export", torch.tensor([[0, EOS, 5]]))
    assert "AutoModelForCausalLM" in (tmp_path / "export/README.md").read_text()
    processes.run(*produce, tmp_path / "held.jsonl", "--spool", tmp_path / "held")
    held = [CausalRecord.of(torch.tensor(one["input_ids"]).numpy()) for one in read_records(tmp_path / "held")]
    scores = json.loads(job.command("eval", job.run, "--data", tmp_path / "held", "--json").finish().out)
    assert scores["perplexity"] == last["perplexity"] == pytest.approx(math.exp(run_peer(peer, held).loss.item()), 1e-4)

    assert json.loads(job.command("status", job.run, "--json").finish().out)["step"] == len(job.metrics)
    job.command("report", job.run, "--to", tmp_path / "report.html").finish()
    assert "causal model" in job.command("fill-mask", job.run, "a [MASK]").finish(2).log
    with serving(job.run, tokens_to_generate=5) as client:
        assert (client.health()["kind"], client.health()["step"]) == ("causal", len(job.metrics))
        prompt = backend().encode("Bada kilo").ids
        expected = peer.generate(torch.tensor([prompt]), max_new_tokens=5)[0, len(prompt) :].tolist()
        assert client.ask("Bada kilo", do_sample=False).strip() == backend().decode(expected).strip()


def test_nothing_is_stripped_from_a_record(causal):
    """0 is this tokenizer's pad id, and 1 is what `inspect` takes for one without a model."""
    stem = write_shard(causal.spool / "train", [{"input_ids": [7, end, end]} for end in (0, 1)], objective="causal")
    assert json.loads(causal.command("inspect", stem, "--json").finish().out)["tokens"] == 6
    causal.train()
    assert [(line["tokens"], line["labels"]) for line in causal.metrics] == [(6, 4)]


def test_a_shard_for_the_other_objective_is_quarantined(processes, tmp_path, objective):
    job, other = Job(processes, tmp_path, objective=objective), {"mlm": "causal", "causal": "mlm"}[objective]
    for name in (objective, other):
        write_shard(job.spool / name, [record(1, labelled=False)], objective=name)
    job.train()
    assert {line["name"]: line["outcome"] for line in job.ledger} == {objective: "trained", other: "quarantined"}
    assert f"--objective {objective}" in (job.spool / f"quarantine/{other}.reason.txt").read_text()


def test_a_stock_shard_is_masked_though_its_manifest_does_not_say_so(causal):
    (stem,) = fill(causal.spool, [4])
    causal.train()
    assert "has masked_lm_labels" in (causal.spool / f"quarantine/{stem.name}.reason.txt").read_text()


def test_a_run_keeps_its_objective(job):
    job.settings |= {"model": "tiny", "tokenizer": job.model.parent}
    fill(job.spool, [8], labelled=False)
    job.command("train", *job.flags(max_steps=1), "--objective=causal").finish()
    assert (
        "--objective causal, and cannot resume with mlm"
        in job.command("train", *job.flags(), "--objective=mlm").finish(2).log
    )
    job.train()
    assert json.loads((job.run / "latest/config.json").read_text())["model_type"] == "gpt2" and len(job.metrics) == 2


def test_samples_go_to_the_log_and_change_nothing(processes, tmp_path):
    calm, job = (Job(processes, tmp_path / name, objective="causal") for name in ("calm", "job"))
    for one in (calm, job):
        fill(one.spool, [28], labelled=False)
    calm.train()
    flags = [*job.flags(exit_when_idle=0, sample_every_steps=3), "--sample-prompt=w9 w10", "--sample-prompt=w77"]
    log = job.command("train", *flags, before=[faults.without_package("transformers")]).finish().log
    found = re.findall(r"step (\d+) continues '(.*)' with '(.*)'", log)
    assert [line[:2] for line in found] == [(step, prompt) for step in "36" for prompt in ("w9 w10", "w77")]
    assert all(re.match(r" (w\d+|\[[A-Z]+\])", line[2]) for line in found)
    assert job.history() == calm.history()


def test_a_prompt_that_cannot_be_continued_is_refused_at_the_start(causal, processes, tmp_path):
    assert "has 24 tokens" in causal.train(sample_prompt="w9 " * 24, status=2).log
    assert "needs a causal model" in Job(processes, tmp_path / "masked").train(sample_prompt="w9", status=2).log


def test_the_classic_run_is_as_described():
    words = ["--config", str(ROOT / "examples/classic-gpt2.toml")]
    train, produce = parse(TrainConfig, words, "", "train"), parse(ProduceConfig, words, "", "produce")
    shape = of_size(train.model, 50_257, "gpt2")
    assert (shape.num_hidden_layers, shape.num_attention_heads, shape.hidden_size) == (12, 12, 768)
    assert (train.objective, train.max_length) == (produce.objective, produce.max_length) == ("causal", 1024)
    assert (train.dropout, train.batch_size, train.grad_accum, train.recipe, train.lr) == (0, 8, 5, "default", 1e-4)
    assert (train.schedule, train.warmup_steps, train.max_steps) == ("cosine-restarts", 0, 150_000)
    assert (train.restart_steps, train.restart_multiplier, train.restart_floor) == (1000, 2, 5e-7)
    assert (train.sample_every_steps, train.checkpoint_every_steps) == (100, 500) and train.sample_prompt
    assert [source.inputs[0].suffix for source in produce.sources] == [".jsonl"] * 5
