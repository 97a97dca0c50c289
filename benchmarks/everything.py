"""Run all of the product on one device, with nothing to download, and print one table, for `./run.sh test --gpu`."""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from contest import print_table
from train_speed import VOCABULARY, write_tokenizer

ROOT, OURS = Path(__file__).resolve().parents[1], ("-m", "mlm_pretrain")
SECONDS, TOPICS, STEPS = 600, 8, 40


def write_data(folder):
    """Texts on a few topics, each of which has its own words."""
    rng, width = random.Random(0), (VOCABULARY - 5) // TOPICS

    def text(topic):
        return " ".join(
            f"w{5 + topic % TOPICS * width + int(60 * rng.random() ** 2)}" for _ in range(rng.randint(6, 90))
        )

    write_tokenizer(folder, VOCABULARY)
    (folder / "texts.txt").write_text("".join(f"{text(n)}\n\n" for n in range(4000)))
    (folder / "pairs.csv").write_text("query,passage\n" + "".join(f"{text(n)},{text(n)}\n" for n in range(1000)))
    (folder / "labels.csv").write_text("text,label\n" + "".join(f"{text(n)},topic {n % TOPICS}\n" for n in range(80)))


class Checks:
    def __init__(self, folder, device):
        self.folder, self.device, self.end = folder, f"--device={device}", time.monotonic() + SECONDS
        self.rows, self.threads = {}, ThreadPoolExecutor(max(1, os.cpu_count() // 2))

    def start(self, name, needs, work, *arguments):
        """Beside others, once the rows that it `needs` are done. `work` returns what to say of it."""
        self.rows[name] = self.threads.submit(self.check, [self.rows[other] for other in needs], work, *arguments)

    def check(self, before, work, *arguments):
        wait(before)
        began = time.monotonic()
        try:
            outcome, said = "ok", work(*arguments)
        except subprocess.CalledProcessError as error:
            print(error.stdout, error.stderr, file=sys.stderr)
            outcome, said = "FAILED", (error.stderr.strip() or error.stdout.strip()).rpartition("\n")[2][:100]
        except (subprocess.TimeoutExpired, OSError) as error:
            outcome, said = "FAILED", "the time is up" if isinstance(error, subprocess.TimeoutExpired) else error
        return [outcome, f"{time.monotonic() - began:.0f}", said]

    def run(self, *words, cwd=None):
        options = {"capture_output": True, "text": True, "check": True, "timeout": max(1, self.end - time.monotonic())}
        return subprocess.run([sys.executable, *words], cwd=cwd or self.folder, **options).stdout

    def last_line(self, *words):
        return self.run(*words, cwd=ROOT).strip().rpartition("\n")[2][:100]

    def train(self, out, *words):
        self.run(
            *OURS, "train", *words, f"--out={out}", f"--max-steps={STEPS}", "--no-screen", "--no-clean", self.device
        )
        steps = [json.loads(line) for line in (self.folder / out / "metrics.jsonl").read_text().splitlines()]
        return f"loss {steps[0]['loss']:.2f} to {steps[-1]['loss']:.2f}"

    def finetune(self):
        words = (
            "--train=labels.csv",
            "--unlabelled=texts.txt",
            "--teacher=text/latest",
            "--max-minutes=0.2",
            "--seeds=1",
        )
        found = json.loads(
            self.run(*OURS, "finetune", "mlm/latest", *words, "--epochs=10", "--save=saved", "--json", self.device)
        )
        return ", ".join(f"{model['role']} {model['mean']:.0%}" for model in found["models"])

    def serve(self, model, route, body):
        command = [sys.executable, *OURS, "serve", model, "--port=0", self.device]
        with subprocess.Popen(command, cwd=self.folder, stderr=subprocess.PIPE, text=True) as server:
            try:
                if not (
                    address := next(filter(None, (re.search(r"http://\S+", line) for line in server.stderr)), None)
                ):
                    raise OSError("the server did not start")
                with urllib.request.urlopen(address[0] + route, json.dumps(body).encode(), timeout=60) as answer:
                    return f"{len(answer.read()):,} bytes"
            finally:
                server.terminate()

    def speed(self, *words):
        printed = self.run(ROOT / "benchmarks/train_speed.py", "--rounds=1", self.device, *words)
        return (
            "; ".join(f"{who} {speed}" for who, speed in re.findall(r"^\| (\w+) \| ([\d,]+)", printed, re.M))
            + " tokens a second"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu leaves out what needs a GPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        one, new = Checks(Path(folder), options.device), ("texts.txt", "--model=tiny", "--tokenizer=.")
        if options.device == "cuda":
            workers = f"--numprocesses={min(8, max(2, os.cpu_count() // 2))}"
            one.start("the GPU tests", [], one.last_line, "-m", "pytest", "-q", "-m", "gpu", "tests/gpu", workers)
            one.start("demo", [], one.last_line, *OURS, "demo")
        runs = {
            "mlm": ([], *new),
            "causal": ([], *new, "--objective=causal"),
            "sampled_mlm": (["mlm"], "texts.txt", "--model=mlm"),
            "text": (["mlm"], "texts.txt", "--model=mlm", "--objective=embedding"),
            "pairs": (["text"], "pairs.csv", "--model=text"),
            "distillation": (["text"], "texts.txt", "--model=mlm", "--teacher=text"),
        }
        for name, (needs, *words) in runs.items():
            one.start(f"train: {name}", [f"train: {other}" for other in needs], one.train, name, *words)
        one.start("finetune", ["train: text"], one.finetune)
        servers = {
            "masks": ("train: mlm", "mlm", "/fill-mask", {"inputs": "w5 [MASK]"}),
            "causal": ("train: causal", "causal", "/generate", {"inputs": "w5", "tokens_to_generate": 8}),
            "vectors": ("train: text", "text", "/v1/embeddings", {"input": "w5"}),
            "classes": ("finetune", "saved", "/classify", {"inputs": "w5"}),
        }
        for name, (needs, *request) in servers.items():
            one.start(f"serve: {name}", [needs], one.serve, *request)
        if options.device == "cuda":
            one.start("BERT-base", one.rows, one.speed, "--peers", "expert")
            one.start("BERT-base, --compile", one.rows, one.speed, "--compile", "--peers")
        rows = [[name, *row.result()] for name, row in one.rows.items()]
    print_table(["", "", "Seconds", ""], rows)
    return any(outcome != "ok" for _, outcome, *_ in rows)


if __name__ == "__main__":
    sys.exit(main())
