"""Which shards --screen stops, and what it costs.

Each real text goes through the producer, and so does each kind of junk in junk.py. It exits 1 if a real shard is
stopped, or less than 95% of the common junk.
"""

import argparse
import io
import random
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from contest import ALL_OF_IT, flags, print_table, run_ours, run_python
from junk import CHARACTERS, SET_ASIDE, kinds

from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.stream.screen import judge_shard
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.cli import main as run_producer

SHARDS = 3  # of each kind


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="real text that the vocabulary can write, English first")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--other", help="a tokenizer with a vocabulary that is no larger")
    parser.add_argument("--chinese", type=Path, help="text to make junk of")
    parser.add_argument("--russian", type=Path, help="text to make junk of")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cost", action="store_true", help="measure the time instead, on an idle machine")
    options = parser.parse_args()
    if not options.cost and not (options.other and options.chinese and options.russian):
        parser.error("give --other, --chinese and --russian, or --cost")
    return options


def produce(text, folder, tokenizer, max_length):
    """Shards of 32,000 tokens at most. One of the default size is judged on twice as many."""
    folder.mkdir()
    (folder / "text.txt").write_text(re.sub("[\0-\x08\x0e-\x1f]", "", text[:CHARACTERS]))
    options = flags(tokenizer=tokenizer, max_length=max_length, shard_records=32_000 // max_length, max_ready=999)
    options += [*flags(spool=folder, encoding="utf-8", workers=1), *ALL_OF_IT]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        run_producer([str(folder / "text.txt"), *options])  # It makes no shard of what it takes for binary.
    return [Shard(stem) for stem in find_stems(folder)[:SHARDS]]


def cases(options):
    """Each one's name, group, text, and the tokenizer to produce it with."""
    sources = [path.read_text()[:CHARACTERS] for path in (options.texts[0], options.chinese, options.russian)]
    common, further = kinds(*sources, random.Random(options.seed))
    for path in options.texts:
        yield path.stem, "real", path.read_text(), options.tokenizer
    yield "another tokenizer's ids", "common", sources[0], options.other
    for name, make in (common | further).items():
        group = "common" if name in common else "set aside" if name in SET_ASIDE else "further"
        yield name, group, make(), options.tokenizer


def verdicts(options, folder):
    tokenizer, rows, stopped = Tokenizer.load(options.tokenizer), [], defaultdict(list)
    for name, group, text, producers in cases(options):
        reasons = [judge_shard(one, tokenizer) for one in produce(text, folder / name, producers, options.max_length)]
        stopped[group] += map(bool, reasons)
        why = next((reason.partition(": ")[2].partition(". ")[0] for reason in reasons if reason), "")
        rows.append([name, group, f"{sum(map(bool, reasons))} of {len(reasons)}", why])
    print_table(["Text", "", "Stopped", "Why"], rows)
    print("\nShards stopped:", "; ".join(f"{group}, {sum(found)} of {len(found)}" for group, found in stopped.items()))
    return not any(stopped["real"]) and statistics.mean(stopped["common"]) >= 0.95


def cost(options, folder):
    """Screening a shard of the default size, beside training the smallest model on it."""
    passes = 1 + 30_000_000 // options.texts[0].stat().st_size
    spool = folder / "shards"
    producing = flags(spool=spool, tokenizer=options.tokenizer, passes=passes)
    run_python("-m", "producer", options.texts[0], *ALL_OF_IT, *producing)
    shard, tokenizer = max(map(Shard, find_stems(spool)), key=len), Tokenizer.load(options.tokenizer)
    tokens, began = shard.check().tokens, time.perf_counter()
    judge_shard(shard, tokenizer)
    seconds = time.perf_counter() - began
    steps = run_ours(spool, folder, model="tiny", tokenizer=options.tokenizer, grad_accum=1, max_steps=20).steps
    training = tokens / statistics.median(step["tokens_per_second"] for step in steps)
    print(f"{len(shard):,} records: {seconds:.2f} s to screen, {training:.0f} s to train: {seconds / training:.2%}")
    return seconds < 0.02 * training


def main():
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        if not (cost if options.cost else verdicts)(options, Path(scratch)):
            sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
