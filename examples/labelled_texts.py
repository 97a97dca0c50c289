"""What the two classifiers share: their command line, and their data."""

import argparse
import sys
from pathlib import Path

import torch


def read_arguments(description):
    """The flags, with `classes`, and with `train` and `valid` as lists of (text, number of its class)."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a checkpoint such as RUN/latest or RUN/best, or an exported folder")
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=3e-5)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--max-length", type=int, default=128, help="texts are cut to this many tokens")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", type=Path, help="a folder for the classifier")
    task = parser.parse_args()
    if not (task.model / "config.json").is_file():
        parser.error(f"{task.model} is not a model folder. Give RUN/latest, or what `mlm-pretrain export` wrote.")
    task.model = task.model.resolve()  # `latest` moves on while the trainer runs.

    train, valid = _read(task.train), _read(task.valid)
    task.classes = sorted({label for label, _ in train + valid})
    task.train, task.valid = ([(text, task.classes.index(label)) for label, text in rows] for rows in (train, valid))
    return task


def _read(path):
    with path.open(encoding="utf-8-sig") as file:
        rows = [line.rstrip("\n").split("\t", 1) for line in file if line.strip()]
    if not rows or any(len(row) != 2 for row in rows):
        sys.exit(f"error: each line of {path} must be a label, a tab and a text.")
    return rows
