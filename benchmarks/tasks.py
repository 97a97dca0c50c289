"""The whole promise: continue a model on a domain's text with the default settings, and fine-tune it on a task there.

It runs the README's commands, so the only choices are the model and the files. TEXT has a document on each line, and
any that holds a test text is left out. Without it, the task's training texts serve.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from contest import flags

from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.finetuning.task import read_task

FEW_OF_A_CLASS, FEW_SENTENCES = 10, 300


def run(*words):
    return subprocess.run([sys.executable, "-m", *map(str, words)], stdout=subprocess.PIPE, check=True).stdout


def without_test_text(documents, task):
    """A short test text, such as a heading, is in many documents by chance, so only its copies go."""

    def bare(text):
        return re.sub(r"\W+", "", text.lower())

    tested = {bare("".join(example.texts)) for example in task.test}
    long = [text for text in tested if len(text.encode()) >= 30]
    return [one for one in documents if (text := bare(one)) not in tested and not any(map(text.__contains__, long))]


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


def measure(arguments, folder):
    task = read_task(TaskSettings(train=arguments.train, test=arguments.test))
    given = arguments.text.read_text().splitlines() if arguments.text else [" ".join(one.texts) for one in task.train]
    documents = without_test_text(given, task)
    (text := folder / "text.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in documents))

    run("mlm_pretrain", "train", text, *flags(out=(out := folder / "run"), model=arguments.model, seed=arguments.seed))
    status = json.loads(run("mlm_pretrain", "status", out, "--json"))
    facts = {"task": arguments.train.absolute().parent.name, "seed": arguments.seed, "steps": status["step"]}
    facts |= {
        "documents": len(documents),
        "left_out": len(given) - len(documents),
        "verdict": status["verdict"]["text"],
    }
    for labels in arguments.labels:
        train = write_few(task, folder) if labels == "few" else arguments.train
        found = json.loads(
            run("mlm_pretrain", "finetune", out, *flags(train=train, test=arguments.test, seeds=5), "--json")
        )
        for model, name in zip(found["models"], ("before", "after"), strict=True):
            model["model"] = name
        yield facts | found


def print_table(results):
    print("| Task | Examples | Pretraining seed | Before | After | Difference | Noise | |\n" + "|---" * 8 + "|")
    for result in results:
        after = result["models"][1]
        cells = [result["task"], f"{result['train_examples']:,}", result["seed"]]
        cells += [f"{100 * one['mean']:.1f} ± {100 * one['spread']:.1f}" for one in result["models"]]
        cells += [f"{100 * after['difference']:+.1f}", f"{100 * after['noise']:.1f}", after["verdict"]]
        print("|", " | ".join(map(str, cells)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", metavar="TEXT")
    parser.add_argument("--train", type=Path)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--labels", nargs="+", choices=["few", "all"], default=["few", "all"])
    parser.add_argument("--seed", type=int, default=0, help="of the pretraining")
    parser.add_argument("--results", type=Path, required=True, help="JSONL to add to, or without --train, to show")
    arguments = parser.parse_args()
    if arguments.train:
        with tempfile.TemporaryDirectory() as folder:
            for result in measure(arguments, Path(folder)):
                with arguments.results.open("a") as file:
                    print(json.dumps(result), file=file)
    print_table(map(json.loads, arguments.results.read_text().splitlines()))


if __name__ == "__main__":
    main()
