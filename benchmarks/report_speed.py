"""How long `status` and `report` take on a long run. The run is a real one's lines, repeated. Use an idle machine."""

import argparse
import itertools
import json
import shutil
import tempfile
from pathlib import Path

from contest import print_table, run_python, spread

STEPS, REPEATS = 125_000, 3


def lines_of(path):
    return itertools.cycle(json.loads(line) for line in path.read_text().splitlines())


def write_long_run(real, folder, steps_a_shard):
    shutil.copy(real / "settings.json", folder)
    steps = (
        line | {"step": step} for step, line in zip(range(1, STEPS + 1), lines_of(real / "metrics.jsonl"), strict=False)
    )
    ends = zip(range(steps_a_shard, STEPS + 1, steps_a_shard), lines_of(real / "shards.jsonl"), strict=False)
    shards = (line | {"first_step": last - steps_a_shard + 1, "last_step": last} for last, line in ends)
    for name, lines in (("metrics.jsonl", steps), ("shards.jsonl", shards)):
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder with at least one trained shard")
    real, rows = parser.parse_args().run, []
    for steps_a_shard in (89, 1):  # The default shard and step, and the worst case.
        with tempfile.TemporaryDirectory() as temporary:
            write_long_run(real, folder := Path(temporary), steps_a_shard)
            times = [
                spread([run_python("-m", "mlm_pretrain", command, folder).seconds for _ in range(REPEATS)], 2)
                for command in ("status", "report")
            ]
            rows.append([f"{STEPS // steps_a_shard:,}", *times, f"{(folder / 'report.html').stat().st_size / 1e6:.1f}"])
    print_table([f"Shards in {STEPS:,} steps", "status, s", "report, s", "Report, MB"], rows)


if __name__ == "__main__":
    main()
