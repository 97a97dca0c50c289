"""What `mlm-pretrain serve` adds to a bare call of transformers' `generate`, for 64 greedy tokens on the CPU.

The two take turns. The server's time is a client's, from connecting to the parsed answer. The bare call's leaves out
tokenizing and decoding. Exits 1 if the server adds 10% or more.
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch
import transformers

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPT, TOKENS, TARGET = "Once upon a time, in a small village by the sea, there lived", 64, 0.10


@contextmanager
def server(model: str) -> Iterator[tuple[int, int]]:
    """Its process id and its port."""
    command = [sys.executable, "-m", "mlm_pretrain", "serve", model, "--port=0", "--device=cpu", "--token=benchmark"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    yield process.pid, int(found[1])
                    return
            raise SystemExit(f"the server did not start: {line}")
        finally:
            process.terminate()


def ask(port: int) -> str:
    body = json.dumps({"ques_list": [{"ques": PROMPT}], "tokens_to_generate": TOKENS})
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("PUT", "/yuan", body, {"Authorization": "Bearer benchmark"})
        return json.load(connection.getresponse())["resData"]["output"][0]["ans"]


def overhead(model: str, rounds: int) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    with server(model) as (_, port):
        calls = {
            "bare": lambda: network.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, -TOKENS:],
            "served": lambda: ask(port),
        }
        # The warm-up. Equal texts also mean that both made all 64 tokens.
        if tokenizer.decode(calls["bare"](), skip_special_tokens=True) != calls["served"]():
            raise SystemExit(f"{model}: the answers differ")
        seconds = {name: [] for name in calls}
        for number in range(rounds):
            for name in sorted(calls, reverse=number % 2):
                start = time.perf_counter()
                calls[name]()
                seconds[name].append(time.perf_counter() - start)
    bare, served = (statistics.median(seconds[name]) for name in calls)
    pairs = [b / a - 1 for a, b in zip(*seconds.values(), strict=True)]
    print(
        f"{model}: bare {bare:.3f} s, served {served:.3f} s, {served / bare - 1:+.1%} "
        f"(medians of {rounds}; rounds {min(pairs):+.1%} to {max(pairs):+.1%}; {torch.get_num_threads()} threads)"
    )
    return served / bare - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.exit(max(overhead(model, arguments.rounds) for model in arguments.models) >= TARGET)


if __name__ == "__main__":
    main()
