"""Which shards --screen stops, and what it costs.

Each real text goes through the producer, and so does each kind of junk, which is made from the first text or from
nothing. It exits 1 if a real shard is stopped, or less than 95% of the junk.
"""

import argparse
import base64
import random
import re
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path

from contest import ALL_OF_IT, flags, print_table, run_ours, run_python

from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.stream.screen import judge_shard
from mlm_pretrain.text.tokenizer import Tokenizer

CHARACTERS, SHARDS = 400_000, 3  # of each kind


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="real text that the vocabulary can write, prose first")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--other", help="a tokenizer with a vocabulary that is no larger")
    parser.add_argument("--not-ascii", nargs="+", type=Path, help="text to decode wrongly")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cost", action="store_true", help="measure the time instead, on an idle machine")
    options = parser.parse_args()
    if not options.cost and not (options.other and options.not_ascii):
        parser.error("give --other and --not-ascii, or --cost")
    return options


def junk(prose, not_ascii, rng):
    """Each kind's name and text."""

    def lines(make):
        return "\n".join(make() for _ in range(CHARACTERS // 20))

    def shuffled(line):
        words = line.split() if line.isascii() or line.count(" ") > len(line) / 12 else list(line)
        return " ".join(rng.sample(words, len(words)))

    stock = rng.sample([line[:80] for line in prose.splitlines() if len(line) > 30], 12)
    yield "base64", base64.encodebytes(rng.randbytes(CHARACTERS)).decode()
    yield "base64 of text", base64.encodebytes(prose.encode()).decode()
    yield "hex dump", lines(lambda: rng.randbytes(16).hex(" "))
    yield "identifiers", lines(lambda: str(uuid.UUID(bytes=rng.randbytes(16))))
    yield "table of numbers", lines(lambda: ", ".join(f"{rng.gauss(0, 50):.3f}" for _ in range(8)))
    yield "counting", " ".join(map(str, range(start := rng.randrange(10**6), start + CHARACTERS // 4)))
    yield "one line repeated", lines(lambda: stock[0])
    yield "boilerplate", lines(lambda: rng.choice(stock))
    yield "shuffled words", "\n".join(map(shuffled, prose.splitlines()))
    for path in not_ascii:
        for written, read in (("utf-8", "cp1252"), ("gb18030", "latin-1"), ("gb18030", "utf-8"), ("utf-8", "gbk")):
            text = path.read_text()[:CHARACTERS].encode(written).decode(read, "replace")
            yield f"{path.stem} in {written} read as {read}", text


def produce(text, folder, tokenizer, max_length):
    """Shards of 32,000 tokens at most. One of the default size is judged on twice as many."""
    folder.mkdir()
    (folder / "text.txt").write_text(re.sub("[\0-\x08\x0e-\x1f]", "", text[:CHARACTERS]))
    options = flags(tokenizer=tokenizer, max_length=max_length, shard_records=32_000 // max_length, max_ready=999)
    options += ALL_OF_IT
    run_python("-m", "producer", folder / "text.txt", *flags(spool=folder, encoding="utf-8", workers=1), *options)
    return [Shard(stem) for stem in find_stems(folder)[:SHARDS]]


def cases(options, folder):
    """Each kind's name, whether it is junk, and its shards."""
    prose = options.texts[0].read_text()
    texts = [(path.stem, False, path.read_text(), options.tokenizer) for path in options.texts]
    made = junk(prose, options.not_ascii, random.Random(options.seed))
    texts += [(name, True, text, options.tokenizer) for name, text in made]
    texts += [("another tokenizer's ids", True, prose, options.other)]
    for name, is_junk, text, tokenizer in texts:
        yield name, is_junk, produce(text, folder / name, tokenizer, options.max_length)


def verdicts(options, folder):
    tokenizer, rows, stopped = Tokenizer.load(options.tokenizer), [], {False: [], True: []}
    for name, is_junk, shards in cases(options, folder):
        reasons = [judge_shard(shard, tokenizer) for shard in shards]
        stopped[is_junk] += map(bool, reasons)
        why = next((reason.partition(": ")[2].partition(". ")[0] for reason in reasons if reason), "")
        rows.append([name, "junk" if is_junk else "real", f"{sum(map(bool, reasons))} of {len(shards)}", why])
    print_table(["Text", "", "Stopped", "Why"], rows)
    real, other = (f"{sum(found)} of {len(found)}" for found in stopped.values())
    print(f"\nStopped: {other} junk shards, and {real} real ones.")
    return not any(stopped[False]) and statistics.mean(stopped[True]) >= 0.95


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
