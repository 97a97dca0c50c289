"""--continual: a run without an end, whose every checkpoint is a finished model."""

import json

import pytest
import torch
import transformers
from bert4torch.callbacks import Callback
from safetensors.torch import load_file

import mlm_pretrain
from mlm_pretrain.config import recipes
from mlm_pretrain.config.parsing import as_flags, parse
from tests import faults
from tests.shards import fill, shard_files
from tests.stream.runs import continual, pretrain, state_json, steps_of
from tests.support import read_lines


def test_the_rate_warms_up_briefly_and_stays_and_there_is_no_last_step(job):
    fill(job.spool, [120])
    trainer = job.train(warmup_steps=None)
    assert [line["lr"] for line in job.metrics] == pytest.approx([0.01 * min(1, done / 20) for done in range(29)])
    assert "stopped at step 29" in trainer.log
    status = json.loads(job.command("status", job.run, "--json").finish().out)
    assert (status["state"], status["last_step"], status["seconds_left"]) == ("stopped", None, None)
    for words in (["status"], ["report"], ["export", "--to", job.folder / "out"]):
        assert "None" not in job.command(words[0], job.run, *words[1:]).finish().out
    card = (job.folder / "out/README.md").read_text()
    assert "| 29, with 8 records a step |" in card and "112 records came from replay" in card


@pytest.mark.parametrize(("words", "end"), [([], None), (["--max-steps=125000"], 125_000), (["--max-steps=9"], 9)])
def test_only_a_last_step_that_is_given_counts_also_on_other_ranks(words, end):
    config = parse(mlm_pretrain.TrainConfig, ["--spool=s", "--out=o", "--model=tiny", *words], "train")
    again = parse(mlm_pretrain.TrainConfig, as_flags(config.given), "train")
    assert recipes.resolve(config, pretrained=True).max_steps == again.max_steps == end


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"schedule": "linear"}, "--continual has none"),
        ({"replay": 0.95}, "no room for a new one"),
        ({"batch_size": 1, "grad_accum": 1}, "no room for a new one"),
        ({"anchor": "nowhere.txt"}, "--anchor nowhere.txt: no such file"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_any_shard_is_taken(job, changes, message):
    fill(job.spool, [8])
    assert message in job.train(status=2, **changes).log
    assert len(list(job.spool.glob("train*"))) == 4


def test_finish_takes_no_further_step_even_while_the_trainer_waits(job):
    fill(job.spool, [16])
    trainer = job.start()
    trainer.wait_for("waiting for shards")
    assert "will end" in job.command("finish", job.run).finish().out
    assert "finished at step 3" in trainer.finish().log
    assert job.checkpoints[-1] == len(job.metrics) == 3


class Weights(Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_batch_end(self, global_step, local_step, logs=None):
        self.seen.append(self.model.embeddings.layerNorm.weight.detach().clone())


def test_the_model_is_the_average_and_the_live_weights_are_the_trainers(job, tmp_path):
    fill(job.spool, [244])
    held_out, weights = fill(tmp_path, [20], first=1000)[0], Weights()
    settings = {name: value for name, value in job.settings.items() if value is not None} | {"max_steps": 60}
    config = mlm_pretrain.TrainConfig(**settings, exit_when_idle=0, eval_data=held_out, eval_every_steps=7)
    latest = mlm_pretrain.train(config, [weights])

    expected = weights.seen[0]
    for step, live in enumerate(weights.seen, 1):
        expected = expected + (live - expected) / max(1, step / 10)
    stored = transformers.AutoModelForMaskedLM.from_pretrained(latest).bert.embeddings.LayerNorm.weight
    assert len(weights.seen) == 60 and not torch.allclose(expected, weights.seen[-1], atol=1e-3)
    torch.testing.assert_close(stored, expected)
    assert torch.equal(load_file(latest / "trainer/live.safetensors")["embeddings.layerNorm.weight"], weights.seen[-1])

    losses = {line["step"]: line["loss"] for line in read_lines(job.run / "eval.jsonl")}
    for link, loss in (("latest", losses[60]), ("best", min(losses.values()))):
        scores = job.command("eval", job.run / link, "--data", held_out, "--json").finish().out
        assert json.loads(scores)["loss"] == pytest.approx(loss, abs=1e-6)


def test_evaluating_and_sampling_leave_training_as_it_is(processes, tmp_path, objective):
    plain, watched = (continual(processes, tmp_path / name, objective=objective) for name in ("plain", "watched"))
    watched.settings |= {"eval_data": fill(tmp_path, [5], labelled=False)[0], "eval_every_steps": 3}
    if objective == "causal":
        watched.settings |= {"sample_prompt": "w7", "sample_every_steps": 12}
    for job in (plain, watched):
        fill(job.spool, [100], labelled=False)
        job.train(max_steps=24)
    assert watched.history() == plain.history()


def test_it_can_be_switched_on_and_off_with_nothing_lost_or_repeated(job, noted):
    fill(job.spool, [21] * 10)
    job.settings |= {"schedule": "constant"}
    job.train(faults.note_records(noted), continual=False, max_steps=3)
    assert "replayed" not in job.metrics[-1]
    job.train(faults.note_records(noted), max_steps=18)
    assert len(state_json(job)["open"]) > 1
    job.train(faults.note_records(noted), continual=False, max_steps=1000)

    assert sorted(serial for new, _ in steps_of(job, noted) for serial in new) == list(range(210))
    assert [line["samples"] for line in job.ledger] == [21] * 10 and shard_files(job.spool) == []
    assert "replayed" not in job.metrics[-1] and not (job.run / "latest/trainer/live.safetensors").exists()


def export(job, *words, status=0):
    return job.command("export", job.run, "--to", job.folder / "out", *words).finish(status)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_blend_mixes_in_the_first_model_though_its_source_is_gone(processes, tmp_path, objective, from_the_start):
    job = pretrain(continual(processes, tmp_path / "job", objective=objective))
    first = load_file(source := job.settings["model"] / "model.safetensors")
    fill(job.spool, [40], labelled=False)
    if not from_the_start:
        job.train(continual=False, max_steps=2)
        assert "no first model" in export(job, "--blend=0.3", status=2).log
    job.train(max_steps=4)
    source.unlink()
    job.train()

    export(job, "--blend=0.3")
    last = load_file(job.run / "latest/model.safetensors")
    expected = {name: 0.7 * last[name] + 0.3 * first[name] for name in last}
    torch.testing.assert_close(load_file(job.folder / "out/model.safetensors"), expected)
    assert any(not torch.allclose(expected[name], last[name], atol=1e-3) for name in last)
    assert "30% of the base model" in (job.folder / "out/README.md").read_text()


def test_a_blend_is_refused_without_a_whole_first_model(processes, tmp_path):
    new, damaged = continual(processes, tmp_path / "new"), pretrain(continual(processes, tmp_path / "damaged"))
    for job in (new, damaged):
        fill(job.spool, [8])
        job.train()
    with (damaged.run / "first/model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"ruin")
    assert "no first model" in export(new, "--blend=0.3", status=2).log
    assert "first is damaged" in export(damaged, "--blend=0.3", status=2).log
    assert not (new.folder / "out").exists() and not (damaged.folder / "out").exists()


def test_a_folder_of_the_users_called_first_is_never_deleted(job):
    (job.run / "first").mkdir(parents=True)
    (notes := job.run / "first/notes.txt").write_text("mine")
    assert "Move what is there" in pretrain(job).train(status=2).log
    job.train(continual=False)
    assert notes.read_text() == "mine"


def test_switching_it_on_shortens_the_warm_up_and_earlier_cards_stay_true(job):
    fill(job.spool, [200])
    job.train(continual=False, warmup_steps=3125, max_steps=5)
    log = job.train(warmup_steps=None, max_steps=25).log
    assert job.metrics[-1]["lr"] == 0.01 and "holds 1 partly trained shard" in log
    export(job, "--checkpoint=5")
    assert "average" not in (job.folder / "out/README.md").read_text()
