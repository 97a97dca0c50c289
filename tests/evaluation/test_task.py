"""`train --task`: the user's labelled file steers the run."""

import json
import os
import random
import re
import signal
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from mlm_pretrain.evaluation.evaluator import Evaluator
from mlm_pretrain.run.checkpoints import find_damage
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.linear_probe import probe
from tests import faults
from tests.shards import write_shard
from tests.stream.runs import whole_state
from tests.support import Processes, read_lines
from tests.topics import records, spelled, texts, topics_job, write_task


def steered(processes, folder, **settings):
    folder.mkdir(exist_ok=True)
    return topics_job(processes, folder, **{"task": write_task(folder / "labels.jsonl"), "mask_rate": 0.3} | settings)


def on_task(job):
    return {line["step"]: line for line in read_lines(job.run / "eval.jsonl") if line["name"] == "your task"}


@torch.no_grad()
def score_in_transformers(folder, task):
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = random.Random(0).sample(read_lines(task), 80)  # The order decides the folds.
    states = model(**tokenizer([row["text"] for row in rows], return_tensors="pt")).last_hidden_state
    examples = [Example(0, (row["text"],), (row["label"],)) for row in rows]
    return 100 * probe("class", examples, states.mean(1).double().numpy()).score


def test_it_decides_best_the_rest_and_the_verdict_and_resumes_exactly(processes, tmp_path):
    calm, killed = (steered(processes, tmp_path / name, checkpoint_every_steps=10) for name in ("calm", "killed"))
    for job in (calm, killed):
        write_shard(job.spool / ".held-out/set", records(20, seed=5))
    calm.train()
    killed.train(faults.die_in_step(45), status=-9)
    killed.train()
    assert whole_state(killed) == whole_state(calm) and on_task(killed) == on_task(calm)

    scores = {step: line["score"] for step, line in on_task(calm).items()}
    first, last = scores[0], scores[max(scores)]
    assert last > first + 30 and (calm.run / "best").resolve().name == f"step-{max(scores, key=scores.get)}"
    assert sum(not line["samples"] for line in calm.metrics) > 16 and max(scores) == len(calm.metrics)
    assert last == pytest.approx(score_in_transformers(calm.run / "latest", calm.settings["task"]), abs=0.01)

    lead = f"On your task, {first:.1f} to {last:.1f}."
    status = json.loads(calm.command("status", calm.run, "--json").finish().out)
    assert status["verdict"]["kind"] == "better" and status["verdict"]["text"].startswith(lead)
    assert all(part in status["verdict"]["text"] for part in ("linear probe's", "chosen by it", "`finetune`"))
    assert len(status["held_out"]) == 2, "the loss is still scored"
    assert f"a linear probe's accuracy {last:.1f}" in calm.command("status", calm.run).finish().out.splitlines()[1]
    calm.command("report", calm.run).finish()
    assert f"<strong>{lead} </strong>" in (calm.run / "report.html").read_text()
    calm.command("export", calm.run, "--to", tmp_path / "model").finish()
    assert f"# model\n\n{lead}" in (tmp_path / "model/README.md").read_text()


def forget_words_from_step(number):
    """The words of all topics but the first trade their embeddings, which a loss on that one topic does not see."""

    def wrapper(at, learner, take):
        result = take()
        if at == number:
            for weights in (learner.ema_weights(), torch.no_grad()):
                with weights:
                    table = learner.model.network.embeddings.word_embeddings.weight.data
                    table[19:] = table[19:][torch.randperm(len(table) - 19, generator=torch.manual_seed(0))]
        return result

    faults._around_steps(wrapper)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    processes = Processes(tmp_path_factory.mktemp("logs"))
    job = steered(processes, tmp_path_factory.mktemp("trained"))
    job.train()
    processes.end_all()
    return job.run / "latest"


@pytest.mark.parametrize(
    "ending",
    [{"max_steps": 6}, {"replay": 0}, {"continual": False, "max_steps": 6}, {"max_tokens": 2000}],
    ids=["last step", "no repeats", "no average", "budget"],
)
def test_a_run_never_ends_clearly_worse_than_its_first_model(processes, tmp_path, trained, ending):
    job = steered(processes, tmp_path, lr=1e-4, topics=1, **ending)
    job.settings["model"] = trained
    log = job.train(partial(forget_words_from_step, 3)).log
    lines = read_lines(job.run / "eval.jsonl")
    first, spoilt, last = lines[0], lines[-2], lines[-1]
    assert spoilt["step"] == last["step"] == len(job.metrics) and spoilt["score"] < first["score"] - 20
    assert last["score"] >= first["score"] - first["noise"] and "from the first model" in log
    assert score_in_transformers(job.run / "latest", job.settings["task"]) >= first["score"] - first["noise"]
    assert find_damage(job.run / "latest") is None


def test_a_kill_after_the_last_checkpoint_does_not_leave_a_worse_model(processes, tmp_path, trained):
    job = steered(processes, tmp_path, lr=1e-4, topics=1, max_steps=6)
    job.settings["model"] = trained
    job.train(partial(forget_words_from_step, 3), die_before_mending, status=-9)
    first = on_task(job)[0]["score"]
    assert score_in_transformers(job.run / "latest", job.settings["task"]) < first - 20
    job.train()
    assert score_in_transformers(job.run / "latest", job.settings["task"]) > first - on_task(job)[0]["noise"]


def die_before_mending():
    Evaluator.mend = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("held_out", ["spool/.held-out/set", "given/set"])
def test_a_task_may_come_and_go_when_a_run_is_at_rest(processes, tmp_path, held_out):
    job = steered(processes, tmp_path, count=24)
    task, shard = job.settings.pop("task"), write_shard(tmp_path / held_out, records(20, seed=5))
    job.settings["eval_data"] = shard if "given" in held_out else None

    def verdict(**changes):
        assert "has changed" not in job.train(**changes).log
        return json.loads(job.command("status", job.run, "--json").finish().out)["verdict"]["text"]

    without, with_task = verdict(), verdict(task=task)
    first, last = (score_in_transformers(job.run / name, task) for name in ("first", "latest"))
    assert with_task.startswith(f"On your task, {first:.1f} to {last:.1f}.")
    change = re.search(r"Held-out loss went from .*?%\)", without)[0]
    assert change in verdict(task="none")


def conll():
    sentences = ([(f"w{n}", "B-X" if n < 40 else "O") for n in ids] + [("end", "O")] for _, ids in texts(40))
    return "\n".join("".join(f"{word} {tag}\n" for word, tag in sentence) for sentence in sentences)


FORMS = {
    "tags.txt": (conll(), {}, "entity F1"),
    "pairs.tsv": (
        "sentence1\tsentence2\tlabel\n"
        + "".join(f"{spelled(a)}\t{spelled(a[:2])} w9\t{t % 2}\n" for t, a in texts(40)),
        {},
        "accuracy",
    ),
    "several.csv": (
        "text;tags\n" + "".join(f"{spelled(ids)};a{topic % 2}+b{topic % 3}\n" for topic, ids in texts(40)),
        {"label_separator": "+"},
        "micro F1",
    ),
    "named.csv": (
        "ask,note,kind,team\n" + "".join(f"{spelled(a)},{spelled(a[::-1])},k{t},t{t % 2}\n" for t, a in texts(40)),
        {"task_text_field": "ask", "label_field": "team"},
        "accuracy",
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_it_takes_what_finetune_takes(processes, tmp_path, objective, name):
    content, flags, metric = FORMS[name]
    (tmp_path / name).write_text(content)
    job = topics_job(processes, tmp_path, 8, objective=objective, task=tmp_path / name, max_steps=1, **flags)
    job.train()
    assert {(line["metric"], line["labels"]) for line in on_task(job).values()} == {(metric, 40)}
    assert np.isfinite([line["score"] for line in on_task(job).values()]).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FORMS["named.csv"][0], "--task-text-field"),
        ("text,label\nw5 w6,a\nw7 w8,b\nw9 w6,a\nw9 w9,b\n", "has 4 examples. Give at least 10"),
        ("text,label\n" + "".join(f"слово {n} ещё одно,{'ab'[n % 2]}\n" for n in range(20)), "a model of its language"),
    ],
)
def test_a_file_that_cannot_steer_is_refused_before_any_shard_is_taken(processes, tmp_path, content, message):
    (tmp_path / "labels.csv").write_text(content)
    job = topics_job(processes, tmp_path, 8, task=tmp_path / "labels.csv")
    assert message in job.train(status=2).log and (job.spool / "train.json").exists()
