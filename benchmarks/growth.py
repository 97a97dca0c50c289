"""What a long history and a long queue cost. It makes up the old run itself. Use an idle machine.

To measure another version, give its checkout as --code: the product is only ever run as a command.
"""

import argparse
import dbm.dumb
import hashlib
import json
import os
import random
import shelve
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from contest import flags, print_table, spread

VOCABULARY, LENGTH, RECORDS = 200, 32, 4  # A shard is one step of a tiny model, so that no cost has a place to hide.
WARM, TIMED = 20, 200  # shards
SETS = 8  # held out
FLAGGED, QUARANTINED, SKIPPED = 200, 1000, 2000  # one in so many


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # the peak that was resident


class Bench:
    def __init__(self, folder, code):
        self.folder, self._code, self._rng = folder, code, random.Random(0)
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(5, VOCABULARY))]
        (folder / "vocab.txt").write_text("\n".join(words) + "\n")
        shape = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 64}
        config = {"model_type": "bert", "vocab_size": VOCABULARY, "max_position_embeddings": LENGTH, **shape}
        (folder / "config.json").write_text(json.dumps(config))
        self.fill(folder / "held", 1)

    def fill(self, spool, shards):
        """Each has its own content, as the trainer looks that up among all that it has trained."""
        spool.mkdir(parents=True, exist_ok=True)
        for _ in range(shards):
            stem = spool / f"train_{self._rng.getrandbits(64):016x}"
            with shelve.Shelf(dbm.dumb.open(str(stem), "n")) as shelf:
                for key in map(str, range(RECORDS)):
                    shelf[key] = {"input_ids": [2, *self._rng.choices(range(5, VOCABULARY), k=LENGTH - 2), 3]}
            stem.with_suffix(".json").write_text(json.dumps({"samples_num": RECORDS, "source": "texts"}))

    def command(self, *words):
        environment = os.environ | {"PYTHONPATH": str(self._code), "OMP_NUM_THREADS": "1"}
        with tempfile.TemporaryFile("w+") as log:
            began, command = time.perf_counter(), [sys.executable, "-P", "-m", "mlm_pretrain", *map(str, words)]
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
            if process.returncode:
                log.seek(0)
                sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
        return Usage(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)

    def train(self, name, steps, waiting):
        """So many more steps, with the spool topped up first. The time is that of a shard, once it is warm."""
        spool, run = self.folder / name / "spool", self.folder / name / "run"
        self.fill(spool, waiting - len(list(spool.glob("*.json"))))
        os.sync()
        done = last_lines(run / "metrics.jsonl", 1)[0]["step"] if run.exists() else 0
        options = flags(spool=spool, out=run, model=self.folder / "config.json", max_length=LENGTH, device="cpu")
        options += flags(batch_size=RECORDS, grad_accum=1, schedule="constant", warmup_steps=1, lr=1e-4)
        options += flags(max_steps=done + steps, max_tokens=10**15, eval_data=self.folder / "held")
        usage, timed = self.command("train", "--no-continual", *options), last_lines(run / "metrics.jsonl", TIMED + 1)
        return usage, (timed[-1]["time"] - timed[0]["time"]) / TIMED


def last_lines(path, count):
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1000 * count))
        return [json.loads(line) for line in file.readlines()[-count:]]


def make_old(run, steps, eval_every):
    """Go on from a run's one real step with lines like it, a shard to a step, and move its checkpoint to the last."""
    (step,), (shard,) = (last_lines(run / name, 1) for name in ("metrics.jsonl", "shards.jsonl"))
    (score,), rng = last_lines(run / "eval.jsonl", 1), random.Random(0)
    step_text, shard_text = (
        template(step, "step", "loss"),
        template(shard, "name", "claim", "loss", "flagged", "sha256"),
    )
    shard_text = shard_text.replace('_step": 1,', '_step": %(claim)s,')
    names = [f"set-{number}" for number in range(SETS - 1)]
    with (run / "metrics.jsonl").open("a") as metrics, (run / "shards.jsonl").open("a") as ledger:
        for number in range(2, steps + 1):
            loss = step["loss"] + 1 / (1 + number / 5000) + rng.uniform(-0.1, 0.1) + 5 * (number % 99_991 == 0)
            line = {"step": number, "claim": number, "loss": repr(loss), "name": f'"train_{number:016x}"'}
            line |= {"sha256": f'"{rng.getrandbits(256):064x}"', "flagged": "null"}
            if number % FLAGGED == 0:
                line["flagged"] = '"its loss is far above that of the shards before it. Is it noise, or another text?"'
            if number % SKIPPED == 1:
                metrics.write(json.dumps(step | {"step": number, "loss": None, "skipped": ["train"]}) + "\n")
            else:
                metrics.write(step_text % line)
            if number % QUARANTINED == 0:
                bad = {"name": f"bad_{number}", "claim": number, "outcome": "quarantined", "id": f"{number:016x}"}
                ledger.write(json.dumps(bad | {"samples": RECORDS, "reason": "it is junk.", "stem": "bad"}) + "\n")
            ledger.write(shard_text % line)
    with (run / "eval.jsonl").open("a") as file:
        for number in range(eval_every, steps + 1, eval_every):
            for name in (score["name"], *names):
                other = {"name": name, "digest": name, "decides": False} if name in names else {}
                loss = score["loss"] - number / steps + rng.uniform(-0.01, 0.01)
                file.write(json.dumps(score | other | {"step": number, "loss": loss}) + "\n")

    folder = (run / "checkpoints/step-1").rename(run / f"checkpoints/step-{steps}")
    state, sums = folder / "trainer/state.json", folder / "trainer/SHA256SUMS"
    before = hashlib.sha256(state.read_bytes()).hexdigest()
    position = {"step": steps, "records": steps * RECORDS, "claim": steps + 1}
    state.write_text(json.dumps(json.loads(state.read_text()) | position))
    sums.write_text(sums.read_text().replace(before, hashlib.sha256(state.read_bytes()).hexdigest()))


def template(line, *keys):
    text = json.dumps(line | {key: f"%({key})s" for key in keys}) + "\n"
    return text.replace('"%(', "%(").replace(')s"', ")s")


def history(bench, steps, eval_every, rounds):
    def status():
        return [bench.command("status", run, "--json") for _ in range(3)]

    run = bench.folder / "old/run"
    bench.train("old", 1, 1)
    shutil.copytree(run, bench.folder / "new/run", symlinks=True)
    make_old(run, steps, eval_every)
    rows = [["status, before any trainer has seen the run", status()]]
    rows.append(["The trainer's first start on it, for one step", [bench.train("old", 1, 1)[0]]])
    rows.append(["status", status()])
    trained = {"new": [], "old": []}
    for name in [*trained] * rounds:
        trained[name].append(bench.train(name, WARM + TIMED, WARM + TIMED + 10))
    compare(f"With {steps:,} steps and shards", {f"{name} run": trained[name] for name in ("old", "new")}, rows)


def backlog(bench, waiting, rounds):
    trained = {waiting: [], waiting // 10: []}
    for size in [*trained] * rounds:
        # Half of the timed shards are claimed with more than that waiting, and half with fewer.
        trained[size].append(bench.train(f"queue-{size}", WARM + TIMED, size + WARM + TIMED // 2))
    compare("With shards waiting", {f"queue of {size:,}": runs for size, runs in trained.items()})


def compare(title, trained, rows=()):
    """`trained` has the runs of the long case, and then those of the short one."""
    rows = [*rows, *([f"The trainer on the {name}", [usage for usage, _ in runs]] for name, runs in trained.items())]
    figures = [[name, *map(spread, zip(*usages, strict=True), (2, 2, 0))] for name, usages in rows]
    print_table([title, "Seconds", "CPU seconds", "Peak MB"], figures)
    (long, short), times = trained, [[seconds for _, seconds in runs] for runs in trained.values()]
    first, second = (spread([1000 * seconds for seconds in one], 1) for one in times)
    ratio = statistics.median(times[0]) / statistics.median(times[1])
    print(f"\nMilliseconds a shard: {first} with the {long}, {second} with the {short}: {ratio:.2f}×\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["history", "backlog"], help="history, backlog, or both")
    parser.add_argument("--code", type=Path, default=Path(__file__).parents[1], help="the checkout to measure")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--eval-every", type=int, default=625, help="steps between the old run's evaluations")
    parser.add_argument("--waiting", type=int, default=5000, help="compared with a tenth as many")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), given.code.resolve())
        if "history" in given.parts:
            history(bench, given.steps, given.eval_every, given.rounds)
        if "backlog" in given.parts:
            backlog(bench, given.waiting, given.rounds)


if __name__ == "__main__":
    main()
