"""Train embedding models with the default settings, and score them on queries that they never saw.

DATA has retrieval/NAME in BEIR's layout, and tasks/banking77/train.csv and test.csv. A case that is in the results
already is not measured again, and one that was cut short goes on from its run in --work.
"""

import argparse
import json
import random
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from contest import flags, print_table
from tasks import run, without_test_text

from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.hardware.device import tune
from mlm_pretrain.models.embedder import Embedder
from mlm_pretrain.models.forward_choice import choose_scoring_forward
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.tasks import ranking
from mlm_pretrain.tasks.retrieval import read_retrieval
from mlm_pretrain.tasks.task import read_task
from mlm_pretrain.text.crops import Role

MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
CASES = [
    *(f"{model}/{name}" for model in ("MiniLM", "e5") for name in ("cranfield", "pubmedqa", "banking77")),
    *("MiniLM/pairs", "multilingual/stard"),
]
PAIRS = 400


def banking(data):
    return read_task(TaskSettings(**{part: data / f"tasks/banking77/{part}.csv" for part in ("train", "test")}))


def training_text(name, seed, data, folder):
    """A folder in BEIR's layout is given as it is, since `train` leaves its queries out."""
    if name not in ("banking77", "pairs"):
        return data / "retrieval" / name
    task, rng, by_intent = banking(data), random.Random(seed), defaultdict(list)
    unseen = set(without_test_text([one.texts[0] for one in task.train], task))
    for one in task.train:
        by_intent[one.labels] += [text for text in one.texts if text in unseen]
    rows = [{"text": text} for texts in by_intent.values() for text in texts]
    if name == "pairs":
        pairs = (rng.sample(texts, 2) for texts in ([*by_intent.values()] * PAIRS)[:PAIRS])
        rows = [{"anchor": first, "positive": second} for first, second in pairs]
    if not (path := folder / "text.jsonl").exists():
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def by_query(model, name, data):
    """In percent: nDCG@10, or on banking77 the average precision with which a test text finds its intent's others."""
    embedder = Embedder(load_model(model))
    tune(device := torch.device("cpu"))
    forward = choose_scoring_forward(embedder.model, device)

    def vectors(texts, role):
        return embedder.embed(forward, embedder.examples(texts, role)).numpy()

    if name not in ("banking77", "pairs"):
        test = read_retrieval(data / "retrieval" / name)
        queries, documents = vectors(test.queries, Role.QUESTION), vectors(test.documents, Role.ANSWER)
        return ranking.measure(test, lambda some: queries[some] @ documents.T)[:, 0]
    test = banking(data).test
    own, intents = vectors([one.texts[0] for one in test], Role.QUESTION), np.array([one.labels[0] for one in test])
    hits = intents[np.argsort(9 * np.eye(len(own)) - own @ own.T)[:, :-1]] == intents[:, None]
    return 100 * (hits * hits.cumsum(1) / np.arange(1, len(own))).sum(1) / hits.sum(1)


def measure(case, seed, data, work):
    model, name = case.split("/")
    (folder := work / case / str(seed)).mkdir(parents=True, exist_ok=True)
    began, out = time.monotonic(), folder / "run"
    run("train", training_text(name, seed, data, folder), *flags(model=MODELS[model], out=out, seed=seed))
    seconds, first = time.monotonic() - began, folder.with_name("first.npy")
    if not first.exists():
        np.save(first, by_query(MODELS[model], name, data))
    scores = Scores([json.loads(line) for line in (out / "eval.jsonl").read_text().splitlines()])
    before, after = np.load(first), np.load(first) if scores.blend == (1, 0) else by_query(out, name, data)
    figures = {"before": before.mean(), "after": after.mean(), "noise": 2 * (after - before).std() / len(after) ** 0.5}
    own = {"own_before": -scores.at_start, "own_after": -scores.overall[steps := max(scores.overall)]}
    return {"case": case, "seed": seed, **figures, **own, "steps": steps, "blend": scores.blend, "seconds": seconds}


def row(case, results):
    before, after, noise = (fmean(one[key] for one in results) for key in ("before", "after", "noise"))
    gains = ", ".join(f"{one['after'] - one['before']:+.1f}" for one in results)
    return [*case.split("/"), f"{before:.1f}", f"{after:.1f}", gains, f"{noise:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", metavar="DATA", help="without it, the results are only shown")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    parser.add_argument("--work", type=Path, default=Path("runs/retrieval"))
    options = parser.parse_args()

    def results(case):
        lines = options.results.read_text().splitlines() if options.results.exists() else []
        return {one["seed"]: one for one in map(json.loads, lines) if one["case"] == case}

    for seed in options.seeds if options.data else ():
        for case in options.cases:
            if seed not in results(case):
                line = json.dumps(measure(case, seed, options.data, options.work))
                with options.results.open("a") as file:
                    print(line, file=file)
    rows = [row(case, [one for _, one in sorted(found.items())]) for case in CASES if (found := results(case))]
    print_table(["Model", "Data", "Before", "After", "Gain by seed", "Noise"], rows)


if __name__ == "__main__":
    main()
