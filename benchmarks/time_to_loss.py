"""How soon each recipe reaches the held-out loss that the stock script ends with. Run it on an idle machine.

`tiny` is trained from scratch on 32 records of length 128 a step. The stock script takes 700 steps. Our trainer is run
once for each of several lengths, so that every point is a finished run, its rate decayed and its checkpoint written.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from contest import print_table, run_peer, spread, write_peer_config
from corpus import BATCH, LENGTH, Corpus

from mlm_pretrain.text.tokenizer import Tokenizer

STOCK_STEPS, STOCK_WARMUP = 700, 35
METHOD = ("device", "precision", "vocabulary")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", type=Path, help="the corpus; with none, only report on --results")
    parser.add_argument("--name", default="corpus", help="what the report calls it")
    parser.add_argument("--vocabulary", type=int, default=4096, help="of the tokenizer that is trained on the corpus")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--fast-steps", nargs="+", type=int, default=[25, 50, 100, 200])
    parser.add_argument("--default-steps", nargs="+", type=int, default=[60, 120, 240])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of every contestant")
    parser.add_argument("--results", type=Path, help="a JSONL file to add to; the report covers all of it")
    return parser.parse_args()


def stock_curve(corpus, seed, options):
    """[step, seconds since the process started, held-out loss] every 100 steps. Evaluating is not counted."""
    vocabulary = Tokenizer.load(corpus.tokenizer).vocab_size
    config = write_peer_config(corpus.folder / "peer.json", "tiny", vocabulary, LENGTH)
    data = {"shards": corpus.spool("whole-word"), "held_out": corpus.held_out, "batch_size": BATCH}
    plan = {"steps": STOCK_STEPS, "warmup_steps": STOCK_WARMUP, "seed": seed}
    run = run_peer("stock", config=config, device=options.device, precision=options.precision, **data, **plan)
    clock = run.seconds - sum(step["seconds"] + step.get("eval_seconds", 0) for step in run.steps)
    curve = []
    for step in run.steps:
        clock += step["seconds"]
        if "held_out_loss" in step:
            curve.append([step["step"], clock, step["held_out_loss"]])
    return curve


def our_point(corpus, recipe, steps, seed, options):
    """[steps, seconds of the whole command, held-out loss]."""
    plan = {"recipe": recipe, "max_steps": steps, "seed": seed}
    return [steps, *corpus.train("tiny", device=options.device, precision=options.precision, **plan)]


def measure(options, method):
    with tempfile.TemporaryDirectory() as temporary:
        most_steps = max(STOCK_STEPS, *options.fast_steps, *options.default_steps)
        corpus = Corpus(Path(temporary), options.texts, most_steps, vocabulary=options.vocabulary)
        for seed in options.seeds:
            curves = {"stock": stock_curve(corpus, seed, options)}
            for recipe, lengths in (("fast", options.fast_steps), ("default", options.default_steps)):
                curves[recipe] = [our_point(corpus, recipe, steps, seed, options) for steps in sorted(lengths)]
            yield {"format_version": 1, "corpus": options.name, "seed": seed, "method": method, "curves": curves}


def summarize(result):
    """The first fast run that is as good as the stock script, and the first default run that took as long."""
    curves = result["curves"]
    _, stock_seconds, target = curves["stock"][-1]
    row = [result["corpus"], result["seed"], f"{target:.3f} in {stock_seconds:.0f} s"]
    reached = next((point for point in curves["fast"] if point[2] <= target), None)
    if reached is None:
        return [*row, "not reached", "", ""]
    rival = next((point for point in curves["default"] if point[1] >= reached[1]), None)
    fast, default = (f"{p[2]:.3f} in {p[1]:.1f} s ({p[0]} steps)" if p else "not run as long" for p in (reached, rival))
    return [*row, fast, f"{stock_seconds / reached[1]:.1f}×", default]


def over_seeds(results):
    """For each corpus and recipe, the points of all seeds by their step."""
    points = {}
    for result in results:
        for recipe, curve in result["curves"].items():
            for step, *point in curve:
                points.setdefault(result["corpus"], {}).setdefault(recipe, {}).setdefault(step, []).append(point)
    return points


def report(results):
    header = ["Corpus", "Seed", "Stock, 700 steps", "Fast", "Sooner by", "Default, for at least as long"]
    print_table(header, [summarize(result) for result in results])
    print()
    rows = [
        [corpus, recipe, step, spread([seconds for seconds, _ in points], 1), spread([loss for _, loss in points], 3)]
        for corpus, recipes in over_seeds(results).items()
        for recipe, curve in recipes.items()
        for step, points in sorted(curve.items())
    ]
    print_table(["Corpus", "Recipe", "Steps", "Seconds", "Held-out loss"], rows)


def main():
    options = parse_arguments()
    stored = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    results = [json.loads(line) for line in stored]
    if not results and not options.texts:
        sys.exit("There is nothing to report. Name the text files of a corpus.")
    method = {key: getattr(options, key) for key in METHOD}
    if options.texts and any(result.get("method") != method for result in results):
        sys.exit(f"{options.results} was measured with another {' or '.join(METHOD)}. Name a new file.")
    for result in measure(options, method) if options.texts else ():
        results.append(result)
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(result), file=file)
    report(results)


if __name__ == "__main__":
    main()
