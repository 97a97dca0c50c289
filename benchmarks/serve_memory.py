"""The resident memory of `mlm-pretrain chat` after one answer, with and without -l. For Linux."""

import argparse
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
QUESTION = "The capital of France is"


class Memory(NamedTuple):
    resident: float  # MiB
    peak: float
    answer: str


def measure(model: str, low_memory: bool, tokens: int = 32) -> Memory:
    command = [sys.executable, "-m", "mlm_pretrain", "chat", "-p", model, "--device=cpu", *["-l"] * low_memory]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*command, f"--tokens-to-generate={tokens}"], text=True, **pipes) as chat:
        # The refusal of a second, overlong line shows that the answer is over, while the process is still there.
        print(QUESTION, "a " * 9000, sep="\n", file=chat.stdin, flush=True)
        log = next((line for line in chat.stderr if line.startswith("error:")), "it crashed")
        if "Shorten it" not in log:
            raise SystemExit(f"{model}: {log}")
        status = Path(f"/proc/{chat.pid}/status").read_text()
        answer, _ = chat.communicate()
    resident, peak = (int(re.search(rf"{key}:\s+(\d+)", status)[1]) / 1024 for key in ("VmRSS", "VmHWM"))
    return Memory(resident, peak, answer.strip())


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for model in MODELS:
        full, small = measure(model, low_memory=False), measure(model, low_memory=True)
        print(model)
        for name in ("resident", "peak"):
            before, after = getattr(full, name), getattr(small, name)
            print(f"  {name:<9}{before:6.0f} MiB, with -l {after:4.0f} MiB: {1 - after / before:.1%} less")
        print(f"  answer   {full.answer!r}\n  with -l  {small.answer!r}")


if __name__ == "__main__":
    main()
