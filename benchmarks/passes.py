"""How many passes over a small corpus pay, with each replay share: what the shipped pretrain.toml was chosen by.

One run serves every number of passes. Its rate is constant and its checkpoints are averages, so it can be scored
after one pass, fed one more, scored again, and so on. Words after `--` go to the trainer.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from contest import flags, run_python

SHIPPED = Path(__file__).resolve().parent.parent / "pretrain.toml"


def curve(arguments, replay, seed, more):
    """The step and the held-out loss before the run, and after each number of passes."""
    with tempfile.TemporaryDirectory() as scratch:
        both = {"config": SHIPPED, "spool": f"{scratch}/spool", "seed": seed, "max_length": arguments.max_length}
        training = {"out": f"{scratch}/run", "model": arguments.model, "replay": replay, "exit_when_idle": 0}
        training |= {"eval_data": arguments.held_out, "eval_every_steps": 10**6}
        for passes in arguments.passes:
            producing = flags(**both, tokenizer=arguments.model, passes=passes, held_out=0, workers=1)
            run_python("-m", "producer", arguments.text, *producing)
            run_python("-m", "mlm_pretrain", "train", *flags(**both, **training), *more)
            lines = [json.loads(line) for line in Path(scratch, "run/eval.jsonl").read_text().splitlines()]
            print(f"replay {replay}, seed {seed}, {passes} passes: {lines[-1]}", file=sys.stderr, flush=True)
        return [(line["step"], line["loss"]) for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("held_out", type=Path, help="more text of the same kind")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--passes", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--replay", type=float, nargs="+", default=[0.25, 0.5])
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--seeds", type=int, default=3)
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:cut])

    print("| Replay | Before |", " | ".join(map(str, arguments.passes)), "|")
    print("|---" * (2 + len(arguments.passes)) + "|")
    for replay in arguments.replay:
        curves = [curve(arguments, replay, seed, sys.argv[cut + 1 :]) for seed in range(arguments.seeds)]
        points = [(runs[0][0], [loss for _, loss in runs]) for runs in zip(*curves, strict=True)]
        cells = [f"{statistics.fmean(v):.3f} ± {(max(v) - min(v)) / 2:.3f} ({step})" for step, v in points]
        print(f"| {replay} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
