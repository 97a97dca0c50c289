"""The time that users wait for: whole commands, start-up and all, beside their peers. Run it on an idle machine.

DATA is as for tasks.py. Short texts are banking77's, and long ones WikiText-2's paragraphs, joined.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from contest import flags, print_table, run_python, score
from tasks import CASES, SMALL, write_few, write_text

from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.tasks.task import read_task

PEERS = Path(__file__).with_name("command_peers.py")


def train(text, out, *extra):
    """A step's seconds include any evaluation or checkpoint before it, so the median pace stands for the steps."""
    began = time.time()
    run = run_python("-m", "mlm_pretrain", "train", text, *flags(model=SMALL, out=out), *extra)
    run.steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    first = run.steps[0]
    run.start_up = first["time"] - first["seconds"] - began
    pace = statistics.median(step["seconds"] / step["tokens"] for step in run.steps)
    run.in_steps = pace * sum(step["tokens"] for step in run.steps)
    return run


def against_the_loop(files, work, options):
    paragraphs = (options.data / "corpora/wikitext2-valid.txt").read_text().splitlines()
    documents = (" ".join(paragraphs[start : start + 40]) for start in range(0, len(paragraphs), 40))
    (long := work / "long.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in documents))
    rows = []
    for name, text in (("short", files["text"]), ("long", long)):
        limits = flags(max_tokens=options.tokens, precision=options.precision)
        runs = {
            "the loop": run_python(
                PEERS, "loop", SMALL, text, work / f"{name}-loop", options.tokens, options.precision
            ),
            "--objective mlm": train(text, work / f"{name}-mlm", "--objective=mlm", *limits),
            "the default": train(text, work / f"{name}-default", *limits),
        }
        speeds = {who: sum(step["tokens"] for step in run.steps) / run.seconds for who, run in runs.items()}
        for who, run in runs.items():
            ratio = speeds[who] / speeds["the loop"]
            rows.append(
                [
                    name,
                    who,
                    f"{speeds[who]:,.0f}",
                    f"{ratio:.2f}×",
                    f"{run.seconds:.0f}",
                    f"{run.peak_bytes / 1e6:,.0f}",
                ]
            )
    print_table(["Texts", "", "Tokens a second", "Of the loop's", "Seconds", "Peak MB"], rows)


def until_it_rests(files, work, options):
    """The one command, with the source in --before and with this one."""
    here, runs = Path.cwd(), {}
    for name, source in (("before", options.before), ("now", Path(__file__).resolve().parents[1])):
        os.chdir(source)
        os.environ["PYTHONPATH"] = str(source)
        runs[name] = train(files["text"], work / name)
    os.chdir(here)
    models = [work / name / "latest" for name in runs]
    words = "finetune", *models, *flags(train=files["train"], test=files["test"], seeds=5, mistakes=work / "mistakes")
    found = json.loads(run_python("-m", "mlm_pretrain", *words, "--json", as_lines=False).steps)["models"]
    rows = [
        [
            *(
                name,
                f"{run.seconds:.0f}",
                f"{run.start_up:.0f}",
                f"{run.in_steps:.0f}",
                len(run.steps),
                f"{run.peak_bytes / 1e6:,.0f}",
                f"{100 * its['mean']:.1f}",
            ),
            *(
                f"{100 * its['noise']:.1f}" if "noise" in its else "",
                f"{score(model, [options.data / 'corpora/wikitext2-test.txt'])[0]:.2f}",
            ),
        ]
        for (name, run), its, model in zip(runs.items(), found, models, strict=True)
    ]
    print_table(
        ["", "Seconds", "Of start-up", "Of steps", "Steps", "Peak MB", "Accuracy", "Noise", "Loss on general text"],
        rows,
    )


def against_the_trainer(files, work, options):
    settings = {"lr": 1e-3, "epochs": 13, "batch_size": 16}
    words = flags(train=files["train"], test=files["test"], seeds=1, mistakes=work / "mistakes", **settings)
    ours = run_python("-m", "mlm_pretrain", "finetune", SMALL, *words, "--json", as_lines=False)
    theirs = run_python(PEERS, "trainer", SMALL, files["train"], files["test"], *settings.values())
    accuracies = json.loads(ours.steps)["models"][0]["mean"], theirs.steps[-1]["accuracy"]
    rows = zip(("finetune", "Trainer"), (ours, theirs), accuracies, strict=True)
    print_table(
        ["", "Seconds", "Accuracy"], [[who, f"{run.seconds:.1f}", f"{100 * its:.1f}"] for who, run, its in rows]
    )


def main():
    contests = {one.__name__.split("_")[-1]: one for one in (against_the_loop, until_it_rests, against_the_trainer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), metavar="DATA")
    parser.add_argument(
        "--contests", nargs="+", choices=contests, default=["loop", "trainer"], help="trainer needs accelerate"
    )
    parser.add_argument(
        "--before", type=lambda path: Path(path).resolve(), help="another checkout, for the contest `rests`"
    )
    parser.add_argument("--tokens", type=int, default=2_000_000, help="that each trains, against the loop")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="against the loop")
    options = parser.parse_args()
    if "rests" in options.contests and not options.before:
        parser.error("the contest `rests` needs --before")
    train_file, test = (options.data / f"tasks/banking77/{part}.csv" for part in ("train", "test"))
    task = read_task(TaskSettings(train=train_file, test=test))
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        text = write_text(CASES["banking77"], task, options.data, work / "text.jsonl")
        for name in options.contests:
            contests[name]({"text": text, "train": write_few(task, work), "test": test}, work, options)
            print(flush=True)


if __name__ == "__main__":
    main()
