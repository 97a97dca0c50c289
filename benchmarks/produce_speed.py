"""How fast the producer is, beside the libraries that it calls and beside the stock producer's way of working.

    python benchmarks/produce_speed.py [--chinese FILE...] [--english FILE...]

Each line of a file is a document, and the lines repeat until the corpus has --tokens. The producer is timed as a
whole program, start-up included. The baselines are timed after their start-up. Run it on an idle machine with two
cores or more. It exits 1 if a target is missed.
"""

import argparse
import dbm.dumb
import itertools
import json
import logging
import math
import os
import random
import resource
import shelve
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import jieba
import rjieba
from bert4torch.tokenizers import Tokenizer as StockTokenizer

from mlm_pretrain.text.tokenizer import Tokenizer

TOKENIZERS = {"chinese": "google-bert/bert-base-chinese", "english": "google/bert_uncased_L-2_H-128_A-2"}
TARGETS = {"producer / libraries alone": 0.7, "producer / stock way": 7.0, "two workers / one": 1.7}
STOCK_SHARE = 20  # The stock way is so slow that it gets one document in twenty.
LENGTH = 512


def default_text(language):
    """Python's own manual, or sentences of Chinese words drawn by their frequency in jieba's dictionary."""
    if language == "english":
        return [" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")]
    entries = [line.decode().split() for line in jieba.get_dict_file()]
    words = iter(random.Random(0).choices([e[0] for e in entries], [int(e[1]) for e in entries], k=240_000))
    return ["".join("".join(itertools.islice(words, 10)) + mark for mark in "，。，，。。") for _ in range(4000)]


def libraries_alone(texts, backend, chinese):
    """Tokens per CPU-second of the tokenizer, and for Chinese of the word segmenter too."""
    started, tokens = time.process_time(), 0
    for start in range(0, len(texts), 100):
        batch = texts[start : start + 100]
        tokens += sum(len(encoding.ids) for encoding in backend.encode_batch(batch, add_special_tokens=False))
        for text in batch if chinese else ():
            rjieba.cut(text)
    return tokens / (time.process_time() - started)


def stock_way(texts, tokenizer, vocab_size, stem):
    """Tokens per CPU-second of jieba, then bert4torch's tokenizer word by word, then shelve."""
    rng, started, tokens, ids, labels = random.Random(0), time.process_time(), 0, [], []
    mask_id = tokenizer.token_to_id("[MASK]")
    with shelve.Shelf(dbm.dumb.open(str(stem), "n")) as shelf:
        for word in (word for text in texts for word in jieba.lcut(text)):
            word_ids = tokenizer.tokens_to_ids(tokenizer.tokenize(word)[1:-1])
            tokens += len(word_ids)
            if len(ids) + len(word_ids) > LENGTH:
                padding = [0] * (LENGTH - len(ids))
                shelf[str(len(shelf))] = {"input_ids": ids + padding, "masked_lm_labels": labels + padding}
                ids, labels = [], []
            if rng.random() < 0.15:
                ids += [rng.choices([mask_id, one, rng.randrange(vocab_size)], [8, 1, 1])[0] for one in word_ids]
                labels += word_ids
            else:
                ids += word_ids
                labels += [0] * len(word_ids)
    return tokens / (time.process_time() - started)


def producer(corpus, tokenizer_folder, workers):
    """Tokens per CPU-second, and per second."""
    with tempfile.TemporaryDirectory() as spool:
        command = [sys.executable, "-m", "producer", corpus, "--spool", spool, "--tokenizer", tokenizer_folder]
        command += ["--no-clean", "--held-out=0", "--document", "line", "--workers", str(workers), "--json"]
        cpu, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
        tokens = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["tokens"]
        seconds = time.perf_counter() - started
        return tokens / (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu), tokens / seconds


def measure(language, paths, tokens, rounds, folder):
    """The median of each rate, and of each ratio within a round."""
    tokenizer = Tokenizer.load(TOKENIZERS[language], lowercase=True)
    for name, data in tokenizer.files().items():
        (folder / name).write_bytes(data)
    stock = StockTokenizer(str(folder / "vocab.txt"), do_lower_case=True)
    lines = [line for path in paths for line in path.read_text("utf-8").splitlines()] or default_text(language)
    texts = [line.strip() for line in lines if line.strip()]
    texts *= math.ceil(tokens / sum(map(len, tokenizer.plain.encode_batch(texts))))
    (folder / "corpus.txt").write_text("\n".join(texts), "utf-8")

    results = []
    for _ in range(rounds):
        alone = libraries_alone(texts[: len(texts) // 2], tokenizer.plain, language == "chinese")
        per_cpu, one = producer(folder / "corpus.txt", folder, workers=1)
        _, two = producer(folder / "corpus.txt", folder, workers=2)
        old = stock_way(
            random.Random(0).sample(texts, len(texts) // STOCK_SHARE), stock, tokenizer.vocab_size, folder / "stock"
        )
        results.append(
            {
                "libraries alone, tokens per CPU-second": alone,
                "stock way, tokens per CPU-second": old,
                "producer, tokens per CPU-second": per_cpu,
                "one worker, tokens per second": one,
                "two workers, tokens per second": two,
                **dict(zip(TARGETS, (per_cpu / alone, per_cpu / old, two / one), strict=True)),
            }
        )
    return {key: statistics.median(result[key] for result in results) for key in results[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for language in TOKENIZERS:
        parser.add_argument(f"--{language}", nargs="+", type=Path, default=[], metavar="FILE", help="UTF-8 text")
    parser.add_argument("--tokens", type=int, default=6_000_000, help="the size of each corpus")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    jieba.setLogLevel(logging.WARNING)
    jieba.initialize()
    missed = False
    for language in TOKENIZERS:
        with tempfile.TemporaryDirectory() as folder:
            result = measure(language, getattr(arguments, language), arguments.tokens, arguments.rounds, Path(folder))
        print(f"{language} ({TOKENIZERS[language]})")
        for key, value in result.items():
            met = value >= TARGETS.get(key, 0)
            verdict = f"{value:10.2f}  target {TARGETS.get(key)}: {'met' if met else 'MISSED'}"
            print(f"  {key:40}{verdict if key in TARGETS else f'{value:10,.0f}'}", flush=True)
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
