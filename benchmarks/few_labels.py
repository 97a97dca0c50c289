"""From a few labels and unlabelled text to a small model: `finetune --unlabelled`, and SetFit beside it.

DATA is as for tasks.py. A case that is in the results already is not measured again.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

from contest import flags, print_table
from tasks import CASES, SMALL, TEACHER, run, write_few, write_text

from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.finetuning.fitting import Fitted
from mlm_pretrain.tasks.task import read_task

TEACHERS = {
    "banking77": TEACHER,
    "clinc150": TEACHER,
    "hwu64": TEACHER,
    "ncbi-disease": "distilbert/distilbert-base-uncased",
}
NAMES = [*TEACHERS, "hwu64/alone", "banking77/setfit"]


def files_of(name, data, work):
    train, test = (next((data / "tasks" / name).glob(f"{part}.*")) for part in ("train", "test"))
    task = read_task(TaskSettings(train=train, test=test))
    (folder := work / name).mkdir(parents=True, exist_ok=True)
    return task, {
        "train": write_few(task, folder),
        "test": test,
        "unlabelled": write_text(CASES[name], task, data, folder / "text.jsonl"),
    }


def beside_setfit(task, files, options):
    """Both answer the test texts in batches, one after the other, with the same threads."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    rows = [{"text": one.texts[0], "label": one.labels[0]} for one in task.test]
    (test := options.work / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [options.setfit_python, Path(__file__).with_name("setfit_peer.py"), TEACHER, files["train"], test]
    theirs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    folder = options.work / "banking77/model"
    ours = Fitted(AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder))
    began = time.perf_counter()
    right = sum(its.labels == [*one.labels] for one, its in zip(task.test, ours.answers(task.test), strict=True))
    return {
        "setfit": theirs,
        "ours": {"accuracy": right / len(rows), "texts_a_second": len(rows) / (time.perf_counter() - began)},
    }


def measure(case, options):
    name, _, variant = case.partition("/")
    task, files = files_of(name, options.data, options.work)
    if variant == "setfit":
        return beside_setfit(task, files, options)
    teacher, began = {} if variant else {"teacher": TEACHERS[name]}, time.monotonic()
    words = flags(**files, **teacher, seeds=options.seeds, save=options.work / case / "model")
    return json.loads(run("finetune", SMALL, *words, "--json")) | {"seconds": time.monotonic() - began}


def row(result):
    by_role = {model["role"]: f"{100 * model['mean']:.1f}" for model in result["models"]}
    last = result["models"][-1]
    figures = [by_role.get(role, "") for role in ("alone", "teacher", "result")]
    return [result["case"], *figures, f"{100 * last['difference']:+.1f}", f"{100 * (last['noise'] or 0):.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", metavar="DATA", help="without it, the results are only shown")
    parser.add_argument("--cases", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--setfit-python", default="python", help="of an environment that has setfit")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    parser.add_argument("--work", type=Path, default=Path("runs/few-labels"))
    options = parser.parse_args()

    def results():
        lines = options.results.read_text().splitlines() if options.results.exists() else []
        return {one["case"]: one for one in map(json.loads, lines)}

    for case in options.cases if options.data else ():
        if case not in results():
            line = json.dumps({"case": case, **measure(case, options)})
            with options.results.open("a") as file:
                print(line, file=file)
    header = ["Task", "Labels alone", "Teacher", "Result", "Gain", "Noise"]
    print_table(header, [row(one) for one in results().values() if "models" in one])
    for one in (one for one in results().values() if "setfit" in one):
        print()
        rows = [
            [who, f"{100 * one[who]['accuracy']:.1f}", f"{one[who]['texts_a_second']:,.0f}"]
            for who in ("setfit", "ours")
        ]
        print_table(["", "Accuracy", "Texts a second"], rows)


if __name__ == "__main__":
    main()
