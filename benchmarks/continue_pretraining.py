"""Continuing a pretrained model, beside a plain transformers loop with the same wall time.

A small BERT goes on to learn Python, from the source of this interpreter's standard library. Our time runs from the
start of the producer and the trainer to the trainer's exit, evaluations and checkpoints included. The plain loop finds
its shards ready, and neither its saving nor its evaluation is counted. Run it on an idle machine.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from contest import ALL_OF_IT, flags, print_table, run_python

MODEL, LENGTH, BATCH, RATE = "google/bert_uncased_L-2_H-128_A-2", 128, 32, 1e-3
SETS = {"python": "python-held-out.txt", "general": "general.txt"}
PRODUCE = ["-m", "producer", "python.txt", *ALL_OF_IT, *flags(tokenizer=MODEL, max_length=LENGTH, shard_records=1000)]
PLAIN_LOOP = Path(__file__).resolve().with_name("plain_loop.py")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("general", type=Path, help="general English text, to see how much of it is forgotten")
    parser.add_argument("--steps", type=int, default=500, help="of our run, whose time the plain loop then gets")
    parser.add_argument("--plain-rates", nargs="+", type=float, default=[RATE, 3 * RATE])
    parser.add_argument("--out", type=Path, help="a new folder to keep everything in, such as the run's report")
    return parser.parse_args()


def write_texts(general):
    """Whole modules are held out, so that no held-out function has its neighbours in the training data."""
    library = Path(sysconfig.get_path("stdlib"))
    for name, pattern in (("python.txt", "[!gh]*.py"), (SETS["python"], "[gh]*.py")):
        Path(name).write_bytes(b"".join(path.read_bytes() for path in sorted(library.glob(pattern))))
    Path(SETS["general"]).write_bytes(general)


def train_ours(steps):
    plan = flags(max_length=LENGTH, batch_size=BATCH, grad_accum=1, lr=RATE, max_steps=steps, device="cpu")
    scoring = [f"--eval-data={name}={path}" for name, path in SETS.items()] + flags(eval_every_steps=100)
    feeding = flags(spool="spool", passes="forever", max_ready=4)
    started = time.time()
    with open("producer.log", "w") as log:
        producer = subprocess.Popen([sys.executable, *PRODUCE, *feeding], stdout=log, stderr=log)
    try:
        places = flags(model=MODEL, spool="spool", out="runs/python", exit_when_idle=60)
        run_python("-m", "mlm_pretrain", "train", "--no-continual", *places, *plan, *scoring)
        seconds = time.time() - started
    finally:
        producer.terminate()
        producer.wait()
    done = [json.loads(line) for line in Path("runs/python/metrics.jsonl").read_text().splitlines()]
    if len(done) < steps:
        sys.exit(f"The producer supplied too little:\n{Path('producer.log').read_text()}")
    return done, seconds


def train_plain(rate, seconds):
    out = f"plain-{rate:g}"
    options = flags(model=MODEL, shards="ready", out=out, batch_size=BATCH, lr=rate)
    return out, run_python(PLAIN_LOOP, *options, *flags(deadline=time.time() + seconds)).steps


def held_out_losses(model):
    """The same masks, and the same code, for every model."""
    command = [sys.executable, "-m", "mlm_pretrain", "eval", model, "--json", *flags(max_length=LENGTH, device="cpu")]
    outputs = (subprocess.run([*command, "--data", path], capture_output=True, check=True) for path in SETS.values())
    return [json.loads(output.stdout)["loss"] for output in outputs]


def row(name, seconds, steps, losses):
    return [name, f"{seconds:.0f}", len(steps), f"{sum(s['tokens'] for s in steps):,}", *(f"{x:.3f}" for x in losses)]


def compare(options):
    before = held_out_losses(MODEL)  # This also downloads the model, before any clock runs.
    run_python(*PRODUCE, *flags(spool="ready", passes=2, max_ready=1000))
    steps, seconds = train_ours(options.steps)
    run_python("-m", "mlm_pretrain", "report", "runs/python")
    ours, theirs = held_out_losses("runs/python"), []
    rows = [row("Before", 0, [], before), row(f"mlm-pretrain, rate {RATE:g}", seconds, steps, ours)]
    for rate in options.plain_rates:
        folder, steps = train_plain(rate, seconds)
        theirs.append(held_out_losses(folder))
        rows.append(row(f"Plain transformers loop, rate {rate:g}", seconds, steps, theirs[-1]))
    print_table(["", "Seconds", "Steps", "Tokens", "Loss on Python", "Loss on general text"], rows)
    return all(ours[0] < losses[0] for losses in theirs)


def main():
    options = parse_arguments()
    general = options.general.read_bytes()
    if options.out:
        options.out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(options.out or temporary):
        write_texts(general)
        if not compare(options):
            sys.exit("The plain loop ended lower on the new domain.")


if __name__ == "__main__":
    main()
