"""Domains that come in turn through both programs' defaults, against the same text shuffled for as many steps.

Each domain is the start of a file, and is produced when the trainer has come to rest. The baseline is a run of a set
length, whose rate decays. Both are scored on the files' ends. It exits 1 if a target is missed.
"""

import argparse
import logging
import math
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from contest import excerpt, flags, print_table, run_python, score

from mlm_pretrain import TrainConfig, train
from mlm_pretrain.run.checkpoints import read_progress
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.spool.reader import Shard

LENGTH, STEP, MOST_ABOVE_SHUFFLED = 64, 32, 0.02


def produce(options, texts, spool, **more):
    more |= {} if options.held_out else {"held_out": 0}
    run_python("-m", "producer", *texts, *flags(spool=spool, model=options.model, max_length=LENGTH, **more))


def fit(options, folder, seed, **more):
    settings = {"model": options.model, "lr": options.lr, "batch_size": STEP, "grad_accum": 1, "max_length": LENGTH}
    settings["mask_rate"] = 0.15  # as the producer's, so that new and replayed records are masked alike
    return train(
        TrainConfig(spool=folder / "spool", out=folder / "run", seed=seed, exit_when_idle=0, **settings, **more)
    )


def in_turn(options, texts, folder, seed):
    for text in texts:
        produce(options, [text], folder / "spool", seed=seed)
        latest = fit(options, folder, seed)
    return latest


def shuffled(options, texts, folder, seed, steps):
    """Each pass is one shard of all the text, which the trainer shuffles and masks anew."""
    produce(options, texts, folder / "once", seed=seed, mask="none", shard_records=10**6)
    (stem,) = find_stems(folder / "once")
    (folder / "spool").mkdir()
    for number in range(math.ceil(steps * STEP / len(Shard(stem)))):
        for path in stem.parent.glob(f"{stem.name}.*"):
            shutil.copy(path, folder / f"spool/pass-{number}{path.suffix}")
    return fit(options, folder, seed, continual=False, max_steps=steps)


def measure(options, scratch):
    """The steps of each seed, and each way's losses by seed and domain."""
    texts = [excerpt(path, scratch / "texts" / path.name, options.kilobytes) for path in options.domains]
    unseen = [excerpt(path, scratch / "unseen" / path.name, -40) for path in options.domains]
    steps, losses = [], {"Before": [score(options.model, unseen, LENGTH)], "Shuffled": [], "In turn": []}
    for seed in options.seeds:
        latest = in_turn(options, texts, scratch / f"in-turn-{seed}", seed)
        steps.append(read_progress(latest).step)
        baseline = shuffled(options, texts, scratch / f"shuffled-{seed}", seed, steps[-1])
        for way, model in (("In turn", latest), ("Shuffled", baseline)):
            losses[way].append(score(model, unseen, LENGTH))
    return steps, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("domains", nargs="+", type=Path, help="a text file each")
    parser.add_argument("--kilobytes", type=int, default=300, help="of each, to train on")
    parser.add_argument("--held-out", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        steps, losses = measure(options, Path(scratch))

    means = {way: list(map(statistics.fmean, zip(*runs, strict=True))) for way, runs in losses.items()}
    rows = [[way, *(f"{loss:.3f}" for loss in (*each, statistics.fmean(each)))] for way, each in means.items()]
    print_table(["", *(path.stem for path in options.domains), "Mean"], rows)
    gap = sum(means["In turn"]) / sum(means["Shuffled"]) - 1
    gaps = [f"{sum(a) / sum(b) - 1:+.1%}" for a, b in zip(losses["In turn"], losses["Shuffled"], strict=True)]
    print(f"\nIn turn is {gap:+.1%} against shuffled. By seed: {', '.join(gaps)}, after {steps} steps.")
    if gap > MOST_ABOVE_SHUFFLED or any(a >= b for a, b in zip(means["In turn"], means["Before"], strict=True)):
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
