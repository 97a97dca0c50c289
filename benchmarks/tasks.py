"""The whole promise: continue a model on a domain's text with the default settings, and fine-tune it on a task there.

DATA has tasks/NAME/train.* and test.*, and the texts that CASES names, with a document on each line. A case that is
in the results already is not measured again, and one that was cut short goes on from its runs in --work.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from contest import flags, print_table, probe_score

from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.tasks.task import read_task

SMALL, TEACHER = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
FEW_OF_A_CLASS, FEW_SENTENCES = 10, 300


class Case(NamedTuple):
    task: str
    text: str | None = None  # Without one, the task's training texts serve.
    labels: tuple[str, ...] = ("few",)
    teachers: tuple[str | None, ...] = (None,)
    model: str = SMALL
    seeds: int = 5  # of fine-tuning
    text_bytes: int | None = None
    limits: tuple[str, ...] = ()  # A larger model would take many hours to come to rest on a CPU.


CASES = {
    "banking77": Case("banking77", labels=("few", "all"), teachers=(None, TEACHER)),
    "clinc150": Case("clinc150", teachers=(None, TEACHER)),
    "hwu64": Case("hwu64", teachers=(None, TEACHER)),
    "chemprot": Case("chemprot"),
    "ncbi-disease": Case("ncbi-disease", "corpora/biomedical.txt", ("few", "all")),
    "distilbert": Case(
        "banking77", model="distilbert/distilbert-base-uncased", seeds=1, limits=("--max-tokens=600000",)
    ),
    "chinese": Case(
        "csl-category",
        "corpora/zh-abstracts.txt",
        model="google-bert/bert-base-chinese",
        seeds=1,
        text_bytes=100_000,
        limits=("--max-tokens=200000",),
    ),
}


def run(*words):
    command = [sys.executable, "-m", "mlm_pretrain", *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def without_test_text(documents, task):
    """A short test text, such as a heading, is in many documents by chance, so only its copies go."""

    def bare(text):
        return re.sub(r"\W+", "", text.lower())

    tested = {bare("".join(example.texts)) for example in task.test}
    long = [text for text in tested if len(text.encode()) >= 30]
    return [one for one in documents if (text := bare(one)) not in tested and not any(map(text.__contains__, long))]


def write_text(case, task, data, path):
    if case.text:
        given = (data / case.text).read_bytes()[: case.text_bytes].decode(errors="ignore").splitlines()
    else:
        given = [" ".join(one.texts) for one in task.train]
    if not path.exists():
        path.write_text("".join(json.dumps({"text": one}) + "\n" for one in without_test_text(given, task)))
    return path


def write_few(task, folder):
    examples = random.Random(0).sample(task.train, len(task.train))
    if task.kind == "tags":
        sentences = (
            zip((one.texts[0][start:end] for start, end in one.words), one.labels, strict=True)
            for one in examples[:FEW_SENTENCES]
        )
        (path := folder / "few.conll").write_text("\n".join("".join(f"{w}\t{t}\n" for w, t in s) for s in sentences))
        return path
    classes = defaultdict(list)
    for one in examples:
        classes[one.labels[0]].append({"text": one.texts[0], "label": one.labels[0]})
    rows = (json.dumps(row) + "\n" for rows in classes.values() for row in rows[:FEW_OF_A_CLASS])
    (path := folder / "few.jsonl").write_text("".join(rows))
    return path


def pretrain(case, teacher, seed, text):
    """The run's folder, and what to say of it."""
    out = text.with_name(f"{'taught' if teacher else 'plain'}-{seed}")
    run(
        "train",
        text,
        *flags(out=out, model=case.model, seed=seed),
        *case.limits,
        *["--teacher", teacher] * bool(teacher),
    )
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    passes = sum(step["samples"] + step["replayed"] for step in steps) / sum(step["samples"] for step in steps)
    return out / "latest", {"teacher": teacher, "steps": len(steps), "passes": round(passes, 1)}


def measure(name, labels, seed, data, work):
    case = CASES[name]
    train, test = (next((data / "tasks" / case.task).glob(f"{part}.*")) for part in ("train", "test"))
    task = read_task(TaskSettings(train=train, test=test))
    (folder := work / name).mkdir(parents=True, exist_ok=True)
    text, train = (
        write_text(case, task, data, folder / "text.jsonl"),
        write_few(task, folder) if labels == "few" else train,
    )
    runs = [pretrain(case, teacher, seed, text) for teacher in (case.teachers if labels == "few" else [None])]
    models = [(case.model, {}), *runs]
    found = json.loads(
        run(
            "finetune",
            *dict(models),
            *flags(train=train, test=test, seeds=case.seeds, mistakes=folder / "mistakes.txt"),
            "--json",
        )
    )
    for line, (model, facts) in zip(found["models"], models, strict=True):
        line |= {"model": case.model, "probe": probe_score(model, train), **facts}
    return {"case": name, "task": case.task, "labels": labels, "seed": seed, **found}


def rows(result):
    before, *continued = result["models"]
    for after in continued:
        cells = [result["task"], after["model"].split("/")[-1] + " with a teacher" * bool(after["teacher"])]
        cells += [f"{result['train_examples']:,}", result["seed"], after["passes"]]
        cells += [*(f"{100 * one['mean']:.1f}" for one in (before, after)), f"{100 * after['difference']:+.1f}"]
        noise = "" if after["noise"] is None else f"{100 * after['noise']:.1f}"
        yield [*cells, noise, f"{before['probe']:.1f} to {after['probe']:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", metavar="DATA", help="without it, the results are only shown")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--labels", nargs="+", choices=["few", "all"], default=["few", "all"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the pretraining")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    parser.add_argument("--work", type=Path, default=Path("runs/tasks"))
    options = parser.parse_args()

    def results():
        lines = options.results.read_text().splitlines() if options.results.exists() else []
        return {(one["case"], one["labels"], one["seed"]): one for one in map(json.loads, lines)}

    wanted = [(name, labels, seed) for seed in options.seeds for name in options.cases for labels in CASES[name].labels]
    for key in wanted if options.data else ():
        if key[1] in options.labels and key not in results():
            line = json.dumps(measure(*key, options.data, options.work))
            with options.results.open("a") as file:
                print(line, file=file)
    header = ["Task", "Model", "Examples", "Seed", "Passes", "Before", "After", "Difference", "Noise", "Probe"]
    print_table(header, [row for _, result in sorted(results().items()) for row in rows(result)])


if __name__ == "__main__":
    main()
