"""What it costs `mlm-pretrain serve` to refuse six prompts at once, each just under the limit of a body. For Linux.

The server's CPU time and the rise of its peak memory are read from the system, and compared with six of the longest
ordinary prompts that it takes. A small request is sent just after the six. Exits 1 at 2 CPU-s or 200 MB.
"""

import argparse
import http.client
import json
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil
from serve_overhead import server

from mlm_pretrain.config.serving import MAX_BODY_BYTES

MODELS = ["google-bert/bert-base-chinese", "distilbert/distilgpt2"]
AT_ONCE, TARGET_SECONDS, TARGET_MB = 6, 2, 200
ROOM = MAX_BODY_BYTES - 100


def repeated(unit: str, size: int = ROOM) -> str:
    return unit * (size // len(unit.encode()))


TOO_LONG = {
    "English": repeated("the cat sat on a mat. "),
    "Chinese": repeated("巴黎是法国的首都。"),
    "a token a byte": repeated("a."),
    "spaces, then that": repeated(" ", ROOM - 20_000) + repeated("a.", 20_000),
    "spaces, then a little": repeated(" ", ROOM - 1200) + repeated("a.", 1200),  # It is over only at its very end.
}


class Cost(NamedTuple):
    seconds: float  # of CPU
    megabytes: float
    wait: float  # the small request's seconds


def send(port: int, method: str, route: str, body: object = None) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(
        method, route, json.dumps(body, ensure_ascii=False).encode(), {"Authorization": "Bearer benchmark"}
    )
    return connection


def receive(connection: http.client.HTTPConnection) -> str:
    with closing(connection):
        return connection.getresponse().read().decode()


def cost(pid: int, ask: Callable[[str], http.client.HTTPConnection], text: str, expected: str) -> Cost:
    def memory(key: str) -> float:
        return int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6

    def seconds() -> float:
        return sum(psutil.Process(pid).cpu_times()[:2])

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # The peak starts again from here.
    resident, used = memory("VmRSS"), seconds()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        connections = list(pool.map(ask, [text] * AT_ONCE))
    start = time.perf_counter()
    receive(ask("the"))
    wait = time.perf_counter() - start
    for answer in map(receive, connections):
        if expected not in answer:
            raise SystemExit(f"expected {expected}, but got {answer[:200]}")
    return Cost(seconds() - used, memory("VmHWM") - resident, wait)


def measure(model: str, text: str | None) -> Cost:
    """In a new server, which has no freed memory to use again. None is the longest valid prompt."""
    with server(model) as (pid, port):
        health = json.loads(receive(send(port, "GET", "/health")))
        masked = health["kind"] == "masked"

        def ask(text: str) -> http.client.HTTPConnection:
            if masked:
                return send(port, "POST", "/fill-mask", {"inputs": "[MASK]" + text})
            return send(port, "PUT", "/yuan", {"ques_list": [{"ques": text}], "tokens_to_generate": 1})

        receive(ask("the"))
        if text is None:
            return cost(pid, ask, " the" * (health["context"] - 3), '"score"' if masked else '"success"')
        return cost(pid, ask, text, "Shorten it")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    missed = False
    for model in parser.parse_args().models:
        print(model)
        valid = measure(model, None)
        print(f"  {'longest valid':<23}{valid.seconds:6.2f} CPU-s {valid.megabytes:5.0f} MB")
        for name, text in TOO_LONG.items():
            refused = measure(model, text)
            print(
                f"  {name:<23}{refused.seconds:6.2f} CPU-s {refused.megabytes:5.0f} MB, "
                f"{refused.seconds / valid.seconds:.2f} of the valid ones' time; "
                f"a small request took {refused.wait:.2f} s",
                flush=True,
            )
            missed |= refused.seconds >= TARGET_SECONDS or refused.megabytes >= TARGET_MB
    sys.exit(missed)


if __name__ == "__main__":
    main()
