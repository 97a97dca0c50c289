"""What `mlm-pretrain train texts/ --model MODEL` makes of a corpus, with no other setting.

It trains on the start of the file. The first model, `best` and `latest` are then scored on the file's end, which
neither training nor the decision to rest has seen.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from contest import excerpt, flags, print_table, run_python, score


def measure(text, kilobytes, model, seed):
    with tempfile.TemporaryDirectory() as scratch:
        run, unseen = Path(scratch, "run"), excerpt(text, Path(scratch, "unseen.txt"), -60)
        texts = excerpt(text, Path(scratch, "texts/a.txt"), kilobytes).parent
        seconds = run_python("-m", "mlm_pretrain", "train", texts, *flags(model=model, out=run, seed=seed)).seconds
        steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        passes = sum(step["samples"] + step["replayed"] for step in steps) / sum(step["samples"] for step in steps)
        losses = [score(run / name, [unseen])[0] for name in ("first", "best", "latest")]
        return [len(steps), passes, seconds, *losses]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--kilobytes", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    rows = []
    for kilobytes in options.kilobytes:
        runs = [measure(options.text, kilobytes, options.model, seed) for seed in range(options.seeds)]
        means = list(map(statistics.fmean, zip(*runs, strict=True)))
        worst = max(latest / best - 1 for *_, best, latest in runs)
        rows.append([kilobytes, *(f"{x:.0f}" for x in means[:3]), *(f"{x:.3f}" for x in means[3:]), f"{worst:+.1%}"])
    print_table(["kB", "Steps", "Passes", "Seconds", "First", "best", "latest", "latest over best, at most"], rows)


if __name__ == "__main__":
    main()
