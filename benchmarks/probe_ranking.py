"""Whether the linear probe of `train --task` ranks models, such as a run's checkpoints, as `finetune` does."""

import argparse
import json
from pathlib import Path

from contest import flags, print_table, probe_score
from scipy.stats import spearmanr
from tasks import run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    options = parser.parse_args()
    found = json.loads(run("finetune", *options.models, *flags(train=options.train, test=options.test), "--json"))
    tuned = [100 * model["mean"] for model in found["models"]]
    probed = [probe_score(model, options.train) for model in options.models]
    rows = zip(options.models, *([f"{score:.1f}" for score in column] for column in (probed, tuned)), strict=True)
    print_table(["Model", "Probe", "Fine-tuned"], rows)
    print(f"\nSpearman's correlation is {spearmanr(probed, tuned).statistic:.2f}.")
    print(f"The probe's choice is {max(tuned) - tuned[probed.index(max(probed))]:.1f} below the best when fine-tuned.")


if __name__ == "__main__":
    main()
