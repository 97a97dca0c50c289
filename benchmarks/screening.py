"""Which shards --screen stops.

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
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from contest import ALL_OF_IT, flags, print_table
from junk import CHARACTERS, SET_ASIDE, kinds

from mlm_pretrain.guards.junk_screen import JunkScreen
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.cli import main as run_producer

SHARDS = 3  # of each kind


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="real text that the vocabulary can write, English first")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--other", required=True, help="a tokenizer with a vocabulary that is no larger")
    parser.add_argument("--chinese", required=True, type=Path, help="text to make junk of")
    parser.add_argument("--russian", required=True, type=Path, help="text to make junk of")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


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
        reasons = [JunkScreen(tokenizer)(one) for one in produce(text, folder / name, producers, options.max_length)]
        stopped[group] += map(bool, reasons)
        why = next((reason.partition(": ")[2].partition(". ")[0] for reason in reasons if reason), "")
        rows.append([name, group, f"{sum(map(bool, reasons))} of {len(reasons)}", why])
    print_table(["Text", "", "Stopped", "Why"], rows)
    print("\nShards stopped:", "; ".join(f"{group}, {sum(found)} of {len(found)}" for group, found in stopped.items()))
    return not any(stopped["real"]) and statistics.mean(stopped["common"]) >= 0.95


def main():
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        if not verdicts(options, Path(scratch)):
            sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
