"""How well a model learns from domains that come in turn, beside the same text shuffled.

Each domain is one shard, which arrives when the one before is trained. Every way of training gets the same rate, step
size and records, and is scored on the same held-out records and masks. It exits 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from contest import print_table
from stream_runs import WAYS, Stage, run

ORDERS = ("forward", "backward")
BLENDED = "anchor blend 0.6"  # The share that the target is judged by. It was chosen on the first set of domains.
METHOD = ("model", "lr", "records", "held_out")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("domains", nargs="*", type=Path, help="a text file each; with none, only report on --results")
    parser.add_argument("--anchor", type=Path, help="general text to train on")
    parser.add_argument("--general", type=Path, help="general text from another corpus, to score")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--records", type=int, default=960, help="of each domain, to train on")
    parser.add_argument("--held-out", type=int, default=200, help="records of each text, to score")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--orders", nargs="+", choices=ORDERS, default=ORDERS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count(), help="runs at once, a thread each")
    parser.add_argument("--results", type=Path, help="a JSONL file to add to; runs that it has are not repeated")
    options = parser.parse_args()
    if options.domains and not (options.anchor and options.general):
        parser.error("domains need --anchor and --general")
    return options


def measure(options, results):
    setting = {"domains": [path.stem for path in options.domains], **{key: getattr(options, key) for key in METHOD}}
    plans = [
        {"setting": setting, "way": way, "order": order, "seed": seed}
        for seed in options.seeds
        for way in options.ways
        for order in (options.orders if WAYS[way].in_turn else [None])
    ]
    plans = [plan for plan in plans if not any(plan.items() <= result.items() for result in results)]
    pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as scratch, pool:
        stage = Stage(Path(scratch), options.domains, options.anchor, options.general, *map(setting.get, METHOD))
        yield from pool.map(partial(run, stage), plans)


def mean_losses(runs, domains):
    return [statistics.mean(losses[domain] for domain in domains) for losses in runs]


def report(results):
    """Print a table for runs with one setting, and return the targets that their means over the seeds miss."""
    setting, before = results[0]["setting"], results[0]["before"]
    domains, groups = setting["domains"], {("before", None, 0): [before]}
    for result in sorted(results, key=lambda result: (list(WAYS).index(result["way"]), result["order"] == "backward")):
        for model, losses in result["models"].items():
            groups.setdefault((f"{result['way']} {model}".strip(), result["order"], result["steps"]), []).append(losses)
    shuffled = {steps: runs for (name, _, steps), runs in groups.items() if name.startswith("shuffled")}

    rows, missed = [], []
    for (name, order, steps), runs in groups.items():
        each = {text: statistics.mean(losses[text] for losses in runs) for text in before}
        means, general = mean_losses(runs, domains), each["general"] / before["general"] - 1
        rivals = next((shuffled[near] for near in shuffled if abs(near - steps) <= 1), None)  # Step 1 has no replay.
        gap = rivals and statistics.mean(means) / statistics.mean(mean_losses(rivals, domains)) - 1
        mean = f"{statistics.mean(means):.3f} ({min(means):.3f}–{max(means):.3f})"
        figures = [*(f"{each[domain]:.3f}" for domain in domains), mean, f"{gap:+.1%}" if gap else ""]
        rows.append([name, order or "", len(runs), steps, *figures, f"{each['general']:.3f} ({general:+.1%})"])
        if name == "continual" and gap and gap > 0.02:
            missed.append(f"{name}, {order}: {gap:+.1%} against shuffled")
        if name in ("continual", BLENDED) and any(each[domain] >= before[domain] for domain in domains):
            missed.append(f"{name}, {order}: a domain is no better than before")
        if name == BLENDED and general > 0.03:
            missed.append(f"{name}, {order}: general text {general:+.1%}")

    print(f"\n{setting['model']} at a rate of {setting['lr']:g}, {setting['records']} records a domain\n")
    print_table(["Way", "Order", "Seeds", "Steps", *domains, "Mean", "Against shuffled", "General"], rows)
    return missed


def main():
    options = parse_arguments()
    stored = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    results = [json.loads(line) for line in stored]
    for result in measure(options, list(results)) if options.domains else ():
        results.append(result)
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(result), file=file)
    if not results:
        sys.exit("There is nothing to report. Name the text files of the domains.")
    settings = {json.dumps(result["setting"]): result["setting"] for result in results}.values()
    missed = [miss for setting in settings for miss in report([r for r in results if r["setting"] == setting])]
    if missed:
        sys.exit("\nMissed:\n" + "\n".join(missed))


if __name__ == "__main__":
    main()
