"""What --clean finds, what it drops by mistake, and what it costs in time and memory.

    python benchmarks/cleaning.py quality TEXT...
    python benchmarks/cleaning.py cost --english FILE --chinese FILE [--datatrove PYTHON]

A TEXT is real text of one kind: a .txt with a document on each line, a folder or a glob with one in each file, or
any other file that the producer reads.

For datatrove, make an environment of its own, and name its interpreter:

    python -m venv peer && peer/bin/pip install datatrove==0.10.1 orjson regex spacy tokenizers 'xxhash<4' jieba

It exits 1 if a target is missed. Measure the cost on an idle machine with two cores or more.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

from mlm_pretrain.config.produce import ReadingSettings
from mlm_pretrain.formats import documents
from mlm_pretrain.formats.streams import Stream
from producer.sources.inputs import sources_of

TOKENIZERS = {"zh": "google-bert/bert-base-chinese", "en": "google/bert_uncased_L-2_H-128_A-2"}
SIGNATURES = {
    "en": ["\n\nSent from my iPhone", "\n-- \nJane Doe, editor of the Daily Example", " Posted by admin on {n} May"],
    "zh": ["\n来源：示例新闻网 责任编辑：王小明", "（本文转载自网络，如有侵权请联系删除）", " 发表于五月{n}日"],
}
COPIES, SHORTEST = (
    600,
    32,
)  # of each change; the bytes, without spaces, below which the manual says that none is dropped
# The producer, which then prints its own peak. That of getrusage would include this process's.
MEASURED = "import sys, producer.cli as c; status = c.main(); print(open('/proc/self/status').read()); sys.exit(status)"


def read(path):
    """Its documents, but for the long ones and for those that are another but for case and spacing."""
    (source,) = sources_of(ReadingSettings(inputs=(path,), document="line" if path.is_file() else "file"), [], False)
    texts = {}
    for file in source.files():
        with source.open(file) as opened:
            stream = Stream(opened, threading.Event())
            for section, _ in documents.read(stream, file.name, source.reading, documents.Cursor(), lambda *_: None):
                if not section.start and section.is_last:
                    texts.setdefault("".join(section.text.lower().split()), section.text)
    return list(texts.values())


def language_of(texts):
    sample = "".join(texts[:: len(texts) // 200 + 1])
    return "zh" if sum("一" <= character <= "鿿" for character in sample) > 0.2 * len(sample) else "en"


def save(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), "utf-8")


def produce(corpus, spool, language, *flags):
    """The summary, with the seconds and the peak megabytes of the main process."""
    command = [sys.executable, "-c", MEASURED, corpus, "--spool", spool, "--tokenizer", TOKENIZERS[language]]
    command += ["--lowercase", "--max-ready=9999", "--json", "--no-clean", "--held-out=0", *flags]
    started, done = time.perf_counter(), subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    cost = {"seconds": time.perf_counter() - started, "peak": int(done.stdout.split("VmHWM:")[1].split()[0]) / 1000}
    return json.loads(done.stdout.splitlines()[0]) | cost


def changes(language, rng):
    def respaced(text):
        if language == "zh":
            return "".join(character + rng.choice(["", "", "", " ", "\n"]) for character in text)
        return "".join(word + rng.choice([" ", "  ", "\t", "\n"]) for word in text.split())

    return {
        "case": lambda text: rng.choice([str.upper, str.lower, str.title])(text),
        "spacing": respaced,
        "signature": lambda text: text + rng.choice(SIGNATURES[language]).format(n=rng.randint(1, 31)),
    }


def quality(options, folder):
    """Every document that is dropped from the real text counts as a good one, though some are true near copies."""
    print("| Text | Documents | Dropped | Or cut, 5% held out | Too short | Case | Spacing | Signature | All |")
    print("|---" * 9 + "|")
    met = True
    for number, path in enumerate(options.texts):
        texts, rng, corpus = read(path), random.Random(0), folder / f"{number}"
        language, spool = language_of(texts), folder / f"{number}-spool"
        save(corpus / "real.jsonl", texts)
        dropped = sum(produce(corpus, spool, language, "--clean")["rejected"].values()) / len(texts)
        shipped = produce(corpus, folder / f"{number}-held", language, "--clean", "--held-out=0.05")
        shipped = sum(shipped["rejected"].values()) / len(texts)
        judged = [text for text in texts if len("".join(text.split()).encode()) >= SHORTEST]
        chosen, found = rng.sample(judged, min(len(judged), 3 * COPIES)), []
        for part, (name, change) in enumerate(changes(language, rng).items()):
            save(corpus / f"{name}.jsonl", copies := list(map(change, chosen[part::3])))
            rejected = produce(corpus, spool, language, "--clean")["rejected"]
            found.append((rejected.get("duplicate", 0) + rejected.get("near_duplicate", 0)) / len(copies))
        shares = [f"{share:.1%}" for share in (1 - len(judged) / len(texts), *found, statistics.mean(found))]
        print(f"| {path.name} | {len(texts):,} | {dropped:.2%} | {shipped:.2%} | {' | '.join(shares)} |", flush=True)
        met &= dropped < 0.01 and statistics.mean(found) >= 0.95
    return met


def crawl(texts, language, size):
    """That many bytes of documents as long as the real ones, a tenth of them copies.

    No small corpus can be repeated to that size, since it would all be copies. So each word (in Chinese, each
    character) is drawn from those that follow the one before it in the real text.
    """
    rng, joiner, following = random.Random(0), " " * (language == "en"), defaultdict(list)
    split = [text.split() if joiner else list(text) for text in texts]
    for words in split:
        for word, after in zip(words, words[1:] + words[:1], strict=True):
            following[word].append(after)
    made, alter = [], list(changes(language, rng).values())
    while size > 0:
        if made and rng.random() < 0.1:
            made.append(rng.choice(alter)(rng.choice(made)))
        else:
            word = (model := rng.choice(split))[0]
            made.append(joiner.join(word := rng.choice(following[word]) for _ in model))
        size -= len(made[-1].encode())
    return made


def datatrove(python, corpus, folder, language, workers):
    """Seconds for its four stages of MinHash, with its defaults. It neither filters nor tokenizes for a model."""
    script, started = Path(__file__).with_name("datatrove_minhash.py"), time.perf_counter()
    done = subprocess.run([python, script, corpus, folder, language, str(workers)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - started


def cost(options, folder):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    met = bool(options.datatrove)
    for language, path in {"en": options.english, "zh": options.chinese}.items():
        texts = crawl(read(path), language, options.megabytes * 1e6)
        for name, some in {"large": texts, "small": texts[: len(texts) // 10]}.items():
            for part in range(options.cores):  # datatrove gives each core its own files.
                save(folder / language / name / f"{part}.jsonl", some[part :: options.cores])

        def run(name, *flags, language=language):
            shutil.rmtree(folder / "spool", ignore_errors=True)
            return produce(folder / language / name, folder / "spool", language, f"--workers={options.cores}", *flags)

        rounds = [(run("large"), run("large", "--clean")) for _ in range(options.rounds)]
        ratio = statistics.median(plain["seconds"] / clean["seconds"] for plain, clean in rounds)
        (plain, large), small = rounds[-1], run("small", "--clean")
        print(f"{path.name}: {len(texts):,} documents, {options.megabytes:g} MB, {options.cores} cores")
        print(f"  plain {plain['seconds']:.1f} s, --clean {large['seconds']:.1f} s: {ratio:.2f} of the speed (0.5)")
        print(f"  peak {small['peak']:.0f} MB for a tenth, and {large['peak']:.0f} MB for all (at most a fifth more)")
        met &= ratio >= 0.5 and large["peak"] <= 1.2 * small["peak"]
        if options.datatrove:
            places = folder / language / "small", folder / language / "datatrove"
            theirs = datatrove(options.datatrove, *places, language, options.cores)
            print(f"  for the tenth, --clean {small['seconds']:.1f} s and datatrove {theirs:.1f} s", flush=True)
            met &= small["seconds"] < theirs
        else:
            print("  not compared with datatrove: give --datatrove")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    of_quality, of_cost = commands.add_parser("quality"), commands.add_parser("cost")
    of_quality.set_defaults(measure=quality)
    of_quality.add_argument("texts", nargs="+", type=Path, metavar="TEXT")
    of_cost.set_defaults(measure=cost)
    for language in ("english", "chinese"):
        of_cost.add_argument(f"--{language}", type=Path, required=True, metavar="FILE")
    of_cost.add_argument("--datatrove", metavar="PYTHON", help="an interpreter that has datatrove")
    of_cost.add_argument("--megabytes", type=float, default=50)
    of_cost.add_argument("--cores", type=int, default=2)
    of_cost.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.measure(options, Path(folder)):
            sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
