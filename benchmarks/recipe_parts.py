"""What each part of `--recipe fast` is worth: the held-out loss at equal steps, with one thing changed at a time."""

import argparse
import sys
import tempfile
from pathlib import Path

from contest import print_table, spread
from corpus import Corpus

from mlm_pretrain.config.families import SIZES
from mlm_pretrain.config.recipes import RECIPES, resolve
from mlm_pretrain.config.train import TrainConfig


def changes(model, steps):
    """The flags of each run, besides `--recipe fast`."""
    config = TrainConfig(spool=Path(), out=Path(), model=model, recipe="fast", continual=False, max_steps=steps)
    fast = resolve(config, pretrained=False, width=SIZES[model][1]) if model in SIZES else resolve(config, True)
    but_muon = {key: getattr(fast, key) for key in ("schedule", "warmup_steps", "mask_rate")}
    but_muon |= {"recipe": "default", "dropout": RECIPES["fast"].dropout}
    return {
        "none": {},
        "half-rate": {"lr": fast.lr / 2},
        "double-rate": {"lr": fast.lr * 2},
        "adamw": but_muon | {"lr": fast.lr},
        "adamw-half-rate": but_muon | {"lr": fast.lr / 2},
        "masking-15": {"mask_rate": 0.15},
        "masking-45": {"mask_rate": 0.45},
        "dropout": {"dropout": 0.1},
        "linear-decay": {"schedule": "linear"},
        "default-recipe": {"recipe": "default"},
    }


def parse_arguments():
    names = list(changes("tiny", 1))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="the corpus")
    parser.add_argument("--model", default="tiny", help="a size to train from scratch, or a BERT to continue")
    parser.add_argument("--vocabulary", type=int, default=4096, help="of the tokenizer that is trained for a size")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--changes", nargs="+", choices=names, default=names)
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def main():
    options, rows = parse_arguments(), []
    with tempfile.TemporaryDirectory() as temporary:
        tokenizer = None if options.model in SIZES else options.model
        corpus = Corpus(Path(temporary), options.texts, options.steps, options.vocabulary, tokenizer)
        for name in options.changes:
            plan = {"recipe": "fast", "max_steps": options.steps} | changes(options.model, options.steps)[name]
            losses = [corpus.train(options.model, seed=s, device=options.device, **plan)[1] for s in options.seeds]
            rows.append([name, spread(losses, 3) if len(losses) > 1 else f"{losses[0]:.3f}"])
            print(*rows[-1], file=sys.stderr)
    print_table(["Change", "Held-out loss"], rows)


if __name__ == "__main__":
    main()
