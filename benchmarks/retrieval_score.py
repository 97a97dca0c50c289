"""Whether the retrieval score, which needs no labels, ranks models as real judgments do.

The models lie on the line from a run's first model, at 0, through its latest, at 1, so some are harmed.
"""

import argparse
from pathlib import Path

import torch
from contest import print_table
from scipy.stats import spearmanr

from mlm_pretrain.evaluation.held_out import held_out_records
from mlm_pretrain.evaluation.retrieval import RetrievalTask
from mlm_pretrain.objectives import load_objective
from mlm_pretrain.objectives.base import ObjectiveSettings
from mlm_pretrain.objectives.scoring import evaluate, forward_on
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.tasks.ranking import MODEL
from mlm_pretrain.tasks.retrieval import read_retrieval


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("test", type=Path, help="a folder in BEIR's layout")
    parser.add_argument("--places", nargs="+", type=float, default=[-1, 0, 0.4, 1, 2.5, 4])
    options = parser.parse_args()
    run = RunFolder(options.run)
    objective, first, latest = (load_objective(one, ObjectiveSettings()) for one in (run.first, run.first, run.latest))
    forward, task = (
        forward_on(torch.device("cpu"), objective),
        RetrievalTask(read_retrieval(options.test), first.model, None),
    )
    objective.open(run, is_new=False)
    objective.begin(sample=[], dtype=torch.float32)
    held_out, rows = held_out_records(min(run.held_out.iterdir()), objective, objective.model.max_length), []
    for place in options.places:
        for name, weights in objective.parameters().items():
            weights.data = first.parameters()[name].data.lerp(latest.parameters()[name].data, place)
        real = task.compare(objective.model, forward, lambda: False)[MODEL]["nDCG@10"]
        rows.append([place, round(evaluate(objective, forward, held_out)["score"], 4), round(real, 1)])
    print_table(["Place", "Retrieval score", "nDCG@10"], rows)
    print(f"\nSpearman's correlation is {spearmanr(*[*zip(*rows, strict=True)][1:]).statistic:.2f}.")


if __name__ == "__main__":
    main()
