"""How soon `--watch` publishes a new file in a large tree, and what it costs while idle. Use an idle machine."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

FILES, QUIET_SECONDS, ROUNDS = 20_000, 1.0, 5


def wait_for_shard(spool: Path, before: int) -> None:
    while len(list(spool.glob("train*.json"))) == before:
        time.sleep(0.02)


def main(folder: Path) -> None:
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"0123456789", "word"]))
    for number in range(FILES):
        (path := folder / f"texts/{number % 100}/{number}.txt").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(" ".join(str(number)) + " word\n")
    words = ["texts", "--spool=spool", "--tokenizer=.", "--passes=4", "--watch", f"--quiet-seconds={QUIET_SECONDS}"]
    words += ["--no-clean", "--held-out=0"]
    delays, spool = [], folder / "spool"
    with psutil.Popen([sys.executable, "-m", "producer", *words], cwd=folder, stderr=subprocess.DEVNULL) as process:
        wait_for_shard(spool, 0)
        while process.cpu_percent(interval=3) > 30:
            pass
        idle = process.cpu_percent(interval=20)
        for number in range(ROUNDS):
            shards = len(list(spool.glob("train*.json")))
            (folder / f"texts/{number}/new.txt").write_text("word " * (number + 1) + "\n")
            began = time.perf_counter()
            wait_for_shard(spool, shards)
            delays.append(time.perf_counter() - began - QUIET_SECONDS)
            time.sleep(6)
        process.terminate()
    print(
        f"Among {FILES:,} files, a new one is in a shard {statistics.median(delays):.2f} s after going quiet, ", end=""
    )
    print(f"and at most {max(delays):.2f} s. Idle: {idle:.1f}% of a core.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
