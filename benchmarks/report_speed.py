"""The time, memory and file size of `report` on a made-up run of a million steps, with a shard a step."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from contest import print_table, run_python, spread

SETS, EVAL_EVERY_STEPS, SPIKE = 8, 625, 19.0
TARGETS = {"Seconds": 10, "Peak memory, MB": 300, "File, MB": 3}

# A child's peak starts at its parent's, and this process has imported torch. So a small one comes between.
MEASURING = """
import json, os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps({"seconds": time.perf_counter() - started, "peak": peak}))
sys.exit(os.waitstatus_to_exitcode(status))
"""
# The least that any reader of these files could do in plain Python.
PARSING = "import json, sys\nfor path in sys.argv[1:]:\n    for line in open(path): json.loads(line)"


def usual_loss(step):
    return 2 + 5 / (1 + step / 5000)


def history(steps, spike_at):
    """Each journal's name and a line for it, as a --continual run writes them. One step in 5,000 meets each guard."""
    rng, digests = random.Random(0), [f"{number:016x}" for number in range(SETS)]
    for step in range(1, steps + 1):
        name, seconds = f"train_{step:08d}_0a1b2c", round(rng.uniform(0.9, 1.1), 6)
        loss = SPIKE if step == spike_at else usual_loss(step) + rng.gauss(0, 0.05)
        line = {"step": step, "loss": loss, "lr": 1e-4, "grad_norm": rng.lognormvariate(0, 0.2), "samples": 56}
        line |= {"tokens": 57_344, "labels": 8600, "replayed": 56, "replayed_tokens": 28_672}
        line |= {"tokens_per_second": round(57_344 / seconds, 1), "seconds": seconds, "wait_seconds": 0.000123}
        skipped = {"loss": None, "skipped": [name]} if step % 5000 == 1000 and step != spike_at else {}
        yield "metrics", line | {"time": 1.8e9 + step} | skipped

        flagged = "its loss is far above that of the shards before it." if step % 5000 == 2000 else None
        line = {"name": name, "claim": step, "outcome": "trained", "samples": 56, "tokens": 28_672, "labels": 4300}
        line |= {"loss": loss, "flagged": flagged, "lost": 0, "first_step": step, "last_step": step}
        yield "shards", line | {"source": f"texts/part-{step % 12}", "sha256": f"{rng.getrandbits(256):064x}"}
        if step % 5000 == 3000:
            line = {"name": f"junk_{step}", "claim": step, "outcome": "quarantined", "id": f"{step:016x}"}
            yield "shards", line | {"samples": 56, "reason": "its words come in no order.", "screened": True}
        for number, digest in enumerate(digests if step % EVAL_EVERY_STEPS == 0 else ()):
            line = {
                "step": step,
                "name": f"set-{number + 1}",
                "loss": usual_loss(step) + number / 10 + rng.random() / 99,
            }
            line |= {"perplexity": 9.0, "accuracy": 0.5, "labels": 9000, "digest": digest, "decides": True}
            yield "eval", line | {"among": digests, "from_spool": True}


def write_run(folder, steps, spike_at):
    settings = {"format_version": 2, "run_id": "0", "model": "base", "spool": str(folder / "spool"), "continual": True}
    (folder / "settings.json").write_text(json.dumps(settings))
    journals = {name: (folder / f"{name}.jsonl").open("w") for name in ("metrics", "shards", "eval")}
    for name, line in history(steps, spike_at):
        journals[name].write(json.dumps(line) + "\n")
    for file in journals.values():
        file.close()


def measure(*arguments):
    return run_python("-c", MEASURING, *arguments).steps[-1]


def shows_spike(page, spike_at):
    """Whether the page's data has the one step's loss, at its place, and the shard's by name."""
    data = json.loads(page.read_text().partition('type="application/json">')[2].partition("</script>")[0])
    (run,) = data["runs"]
    highest = run["curves"]["loss"].get("high") or run["curves"]["loss"]["mean"]
    shards = [shard[-1] for shard in data["shards"] if shard[2] == SPIKE]
    return highest[(spike_at - 1) // run["size"]] == SPIKE and shards == [f"train_{spike_at:08d}_0a1b2c"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        write_run(folder := Path(temporary), options.steps, spike_at := options.steps * 7 // 9)
        journals, page = list(folder.glob("*.jsonl")), folder / "report.html"
        runs = [measure("-m", "mlm_pretrain", "report", folder) for _ in range(options.repeats)]
        parsing = measure("-c", PARSING, *journals)["seconds"]
        seconds = [run["seconds"] for run in runs]
        figures = seconds, [run["peak"] / 1e6 for run in runs], [page.stat().st_size / 1e6]
        rows = [
            [name, spread(values, 1), target, "met" if max(values) <= target else "MISSED"]
            for (name, target), values in zip(TARGETS.items(), figures, strict=True)
        ]
        print_table([f"{options.steps:,} steps and shards", "report", "Target", ""], rows)
        size = sum(path.stat().st_size for path in journals) / 1e6
        print(f"\nA spike of one step and one shard is {'kept' if shows_spike(page, spike_at) else 'LOST'}.")
        print(f"json.loads alone takes {parsing:.1f} s on these {size:,.0f} MB: {parsing / max(seconds):.1f}× as long.")


if __name__ == "__main__":
    main()
